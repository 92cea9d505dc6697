"""Digests of the batches that the loader and the samplers give, through public names alone."""

import hashlib
import itertools
import json
import random

import d2dist  # isort: skip
from d2dist import build_train_loader  # isort: skip  # before detectron2, as torch 2.16 needs
import detectron2.data.transforms as T
import numpy as np
import torch
from detectron2.data import samplers

SIZE = 301
DATASET = [
    {"image_id": n, "height": 20 + n * 7 % 23, "width": 20 + n * 5 % 31} for n in range(SIZE)
]


class Mapper:
    def __init__(self, *choices):
        vars(self).update(zip(("plain", "cropped"), choices, strict=False))

    def __call__(self, record):
        chosen = (
            self.cropped if hasattr(self, "cropped") and np.random.rand() <= 0.5 else self.plain
        )
        blank = np.zeros((record["height"], record["width"], 3), np.uint8)
        image, _ = T.apply_transform_gens(chosen, blank)
        draws = [random.randrange(999), np.random.randint(999), int(torch.randint(999, ()))]
        return {**record, "image": torch.zeros(3, *image.shape[:2]), "draws": draws}


def resize():
    return T.ResizeShortestEdge((16, 24, 32, 40), 66, "choice")


def picky(record):
    return Mapper([resize()])(record) if record["image_id"] % 3 else None


MAPPERS = {
    "coco": lambda: Mapper([resize(), T.RandomFlip()]),
    "range": lambda: Mapper([T.RandomFlip(), T.ResizeShortestEdge((16, 40), 66)]),
    "lsj": lambda: Mapper([T.ResizeScale(0.3, 2, 50, 50), T.FixedSizeCrop((50, 50), pad=False)]),
    "detr": lambda: Mapper([resize()], [T.RandomCrop("absolute_range", (12, 20)), resize()]),
    "opaque and picky": lambda: picky,
}
SAMPLERS = {
    "none": lambda: None,
    "ordered": lambda: samplers.TrainingSampler(SIZE, shuffle=False, seed=0),
    "repeat": lambda: samplers.RepeatFactorTrainingSampler(1 + torch.arange(SIZE) % 5 / 4, seed=0),
    "subset": lambda: samplers.RandomSubsetTrainingSampler(
        SIZE, 0.4, seed_shuffle=0, seed_subset=1
    ),
    "own": lambda: range(0, SIZE, 2),
}
CASES = [
    *({"mapper": name} for name in MAPPERS),
    *({"sampler": name} for name in list(SAMPLERS)[1:]),
    {"group_by": "length", "length": "width"},
]
LOADER_OPTIONS = [
    {"seed": 0, "window_steps": 2000},
    {"seed": 2**40, "window_steps": 8, "start_step": 70, "rank": 1, "world_size": 2},
    {"seed": 7, "window_steps": 2, "start_step": 1000, "size_divisibility": 4},
]


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def plans():
    found = {}
    for case, options in itertools.product(CASES, LOADER_OPTIONS):
        parts = {
            "mapper": MAPPERS[case.get("mapper", "coco")](),
            "sampler": SAMPLERS[case.get("sampler", "none")](),
        }
        loader = build_train_loader(DATASET, total_batch_size=4, **case | options | parts)
        found[json.dumps(case | options)] = digest(
            [
                [(each["image_id"], each["image"].shape, each["draws"]) for each in batch]
                for batch in itertools.islice(loader, 12)
            ]
        )
    lengths = [each["width"] for each in DATASET]
    for seed, window in [(0, 50), (3, 4)]:
        options = {"seed": seed, "window_batches": window}
        for sampler in (
            d2dist.LengthGroupedSampler(lengths, 4, **options),
            d2dist.DistributedLengthGroupedSampler(lengths, 4, num_replicas=3, rank=1, **options),
            d2dist.LengthGroupedTrainingSampler(lengths, 4, **options),
        ):
            indices = list(itertools.islice(sampler, 2 * SIZE))
            found[f"{type(sampler).__name__} {json.dumps(options)}"] = digest(indices)
    return found
