"""Takes batches from a loader, and reduces them to what the tests compare."""

import itertools
import zlib

import detectron2.data.transforms as T
import numpy as np

from d2dist import build_train_loader
from tests.loader.mappers import Tint, resize, stock

MAPPER = stock(resize(), T.RandomFlip(), Tint())


def contents(dicts, steps=16, **options):
    loader = build_train_loader(
        dicts, **{"mapper": MAPPER, "total_batch_size": 6, "seed": 1} | options
    )
    return [
        [(d["image_id"], zlib.crc32(d["image"].numpy().tobytes())) for d in batch]
        for batch in take(loader, steps)
    ]


def ids(batches):
    return [image for batch in batches for image, _ in batch]


def joined(ranks):
    return [sorted(itertools.chain(*parts)) for parts in zip(*ranks, strict=True)]


def take(loader, steps):
    return list(itertools.islice(loader, steps))


def shapes(batches):
    return np.array([[sample["image"].shape[1:] for sample in batch] for batch in batches])
