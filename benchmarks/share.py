"""The useful share of stock's steps and of each of d2dist's choices, and what `auto` picks."""

import argparse
import itertools
import logging
from typing import Any

import numpy as np
from detectron2.data import build_detection_train_loader
from detectron2.data.samplers import TrainingSampler
from tabulate import tabulate
from workloads import NARROW, SIZES_HELP, WIDE, PixelFreeMapper, as_dicts, plan, read_sizes

from d2dist.batching.baselines import bucketed_steps
from d2dist.batching.cost import Padding, useful_share
from d2dist.loader.build import LARGE_WINDOW

IMAGES = 16 * LARGE_WINDOW
USUAL = [(1, 16), (2, 8), (4, 4), (8, 2)]
RECIPES = [
    ("480-800", PixelFreeMapper(WIDE), [*USUAL, (8, 8), (64, 2)]),
    ("640-800", PixelFreeMapper(NARROW), USUAL),
    ("800", PixelFreeMapper((800,)), USUAL),
    ("DETR", PixelFreeMapper(WIDE, cropping=True), USUAL),
]


def peers(dicts: list[dict], mapper: PixelFreeMapper, ranks: int, size: int) -> dict[str, float]:
    """Stock ranks never look at each other, so one rank's batches can be dealt out to all."""
    np.random.seed(0)
    sampler = TrainingSampler(len(dicts), seed=0)
    loader = build_detection_train_loader(
        dicts, mapper=mapper, sampler=sampler, total_batch_size=size
    )
    samples = itertools.islice(itertools.chain.from_iterable(loader), IMAGES)
    stock = np.array(
        [(*each["image"].shape[1:], each["width"] / each["height"]) for each in samples]
    )
    draws = np.random.permutation(stock)
    # The eight ranges of aspect ratio that torchvision's detection recipe uses.
    groups = np.digitize(draws[:, 2], 2 ** np.linspace(-1, 1, 7))
    return {
        "stock": useful_share(stock[:, :2].reshape(-1, ranks, size, 2), Padding(32)),
        "torchvision": useful_share(bucketed_steps(draws[:, :2], groups, ranks, size), Padding(32)),
    }


def ours(dicts: list[dict], mapper: PixelFreeMapper, ranks: int, size: int) -> dict[str, str]:
    steps, found = IMAGES // (ranks * size), {}

    def share(name: str, **choice: Any) -> None:
        shapes = plan(dicts, mapper, ranks, size, steps, **choice)
        paid = Padding(32).pixels(shapes).sum(axis=2).max(axis=1).sum() * ranks
        found[name] = f"{shapes.prod(axis=-1).sum() / paid:.3f}"

    share("unsplit")
    for micro_batch_size in (2, 1):
        share(f"m={micro_batch_size}", split=micro_batch_size)
    picked = plan(dicts, mapper, ranks, size, 1, split="auto").shape[-2]
    found["auto on the CPU"] = "unsplit" if picked == size else f"m={picked}"
    share("window", window_steps=LARGE_WINDOW)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", help=SIZES_HELP)
    dicts, rows = as_dicts(read_sizes(parser.parse_args().sizes)), []
    logging.disable(logging.WARNING)
    for name, mapper, layouts in RECIPES:
        for ranks, size in layouts:
            shares = peers(dicts, mapper, ranks, size) | ours(dicts, mapper, ranks, size)
            rows.append({"short edge": name, "ranks x batch": f"{ranks} x {size}", **shares})
    print(tabulate(rows, "keys", "github", ".3f"))


if __name__ == "__main__":
    main()
