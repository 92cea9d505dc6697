"""What the benchmarks run on: image sizes, a small model, and mappers that need no pixels."""

import csv
import functools
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import detectron2.data.transforms as T
import numpy as np
import torch
from detectron2.config import LazyCall as L
from detectron2.config import LazyConfig, instantiate
from detectron2.data.datasets import load_coco_json

from d2dist import build_train_loader
from d2dist.batching.auto import choose_size

SIZES_HELP = "a COCO annotation file, or a CSV with the columns width, height and optionally count"
WIDE, NARROW = tuple(range(480, 801, 32)), tuple(range(640, 801, 32))


def demo_with_group_norm() -> Any:
    """The demo's config, without batch statistics."""
    cfg = LazyConfig.load(str(Path(__file__).parents[1] / "configs" / "demo.py"))
    for part in (cfg.model.backbone.bottom_up.stem, *cfg.model.backbone.bottom_up.stages):
        part.norm = functools.partial(torch.nn.GroupNorm, 4)
    return cfg


def read_sizes(path: str) -> np.ndarray:
    """(height, width) for each image, in a fixed random order."""
    text = Path(path).read_text("utf-8-sig")
    is_json = text.lstrip().startswith("{")
    rows = json.loads(text)["images"] if is_json else csv.DictReader(text.splitlines())
    sizes = []
    for row in rows:
        try:
            numbers = [float(row["height"]), float(row["width"]), float(row.get("count", 1))]
        except (KeyError, TypeError, ValueError):
            numbers = [0.0]
        if not all(number >= 1 and number.is_integer() for number in numbers):
            sys.exit(f"{path}: {row} is not a size in pixels. Give {SIZES_HELP}.")
        sizes += [numbers[:2]] * int(numbers[2])
    if not sizes:
        sys.exit(f"{path} holds no sizes. Give {SIZES_HELP}.")
    return np.random.default_rng(0).permutation(np.array(sizes, int))


def as_dicts(sizes: np.ndarray) -> list[dict[str, Any]]:
    return [
        {"file_name": f"{n}.jpg", "height": h, "width": w}
        for n, (h, w) in enumerate(sizes.tolist())
    ]


def resize(edges: tuple[int, ...], max_size: int = 1333) -> Any:
    """Through a LazyCall, so that its arguments are as slow to read as a config's."""
    return instantiate(
        L(T.ResizeShortestEdge)(short_edge_length=edges, max_size=max_size, sample_style="choice")
    )


def plan(
    dicts: list[dict],
    mapper: Any,
    ranks: int,
    batch_size: int,
    steps: int,
    *,
    split: int | str | None = None,
    window_steps: int | None = None,
) -> np.ndarray:
    """The shapes that d2dist's loader plans, as (steps, ranks, passes, images in a pass, 2).

    `split` is a micro-batch size, or "auto" for the one that pads least for its cost.
    """
    loader: Any = build_train_loader(
        dicts,
        mapper=mapper,
        total_batch_size=ranks * batch_size,
        seed=0,
        window_steps=window_steps,
        rank=0,
        world_size=ranks,
    )
    if isinstance(split, str):
        split = choose_size(loader.estimate, loader.oriented).size
    loader.split_into(split)
    keys = (step.sort_keys for step in itertools.islice(loader.planner.batches(), steps))
    return np.array([each[loader.split.arrange(each, loader.grouping)] for each in keys])


def photographs(annotations: str, images: str, classes: int) -> list[dict[str, Any]]:
    """A COCO file's dicts, repeated to 16,000."""
    dicts = load_coco_json(annotations, images)
    for annotation in itertools.chain(*(each["annotations"] for each in dicts)):
        annotation["category_id"] %= classes
    return list(itertools.islice(itertools.cycle(dicts), 16_000))


class PixelFreeMapper:
    """Draws what the real mapper would. With `cropping`, it is detrex's DETR mapper."""

    def __init__(self, edges: tuple[int, ...], cropping: bool = False) -> None:
        self.plain = [resize(edges), T.RandomFlip()]
        crop = [resize((400, 500, 600), sys.maxsize), T.RandomCrop("absolute_range", (384, 600))]
        self.with_crop = [T.RandomFlip(), *crop, resize(edges)] if cropping else None

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        image = np.empty((record["height"], record["width"], 0), np.uint8)
        for each in self.plain if not self.with_crop or np.random.rand() > 0.5 else self.with_crop:
            transform = each.get_transform(image)
            if isinstance(transform, T.ResizeTransform):
                image = np.empty((transform.new_h, transform.new_w, 0), np.uint8)
            else:
                image = transform.apply_image(image)
        return {**record, "image": image.transpose(2, 0, 1)}
