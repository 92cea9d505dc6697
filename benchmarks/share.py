"""The useful share of what the real loaders give in one epoch, beside torchvision's groups."""

import argparse
import itertools
from collections.abc import Iterable

import numpy as np
from detectron2.data import build_detection_train_loader
from detectron2.data.samplers import TrainingSampler
from tabulate import tabulate
from workloads import NARROW, SIZES_HELP, WIDE, PixelFreeMapper, as_dicts, read_sizes

from d2dist import build_train_loader
from d2dist.batching.baselines import bucketed_steps
from d2dist.batching.cost import Padding, useful_share

RECIPES = [
    ("480-800", PixelFreeMapper(WIDE), 8, 2),
    ("640-800", PixelFreeMapper(NARROW), 8, 2),
    ("800", PixelFreeMapper((800,)), 8, 2),
    ("480-800", PixelFreeMapper(WIDE), 64, 2),
    ("DETR", PixelFreeMapper(WIDE, cropping=True), 8, 2),
]


def loaded_shapes(loader: Iterable, steps: int) -> np.ndarray:
    """(height, width) after the mapper and then before it, for each sample of each step."""
    batches = itertools.islice(loader, steps)
    return np.array(
        [[(*d["image"].shape[1:], d["height"], d["width"]) for d in b] for b in batches]
    )


def torchvision_groups(sizes: np.ndarray) -> np.ndarray:
    """The eight ranges of aspect ratio that torchvision's detection recipe uses."""
    return np.digitize(sizes[:, 1] / sizes[:, 0], 2 ** np.linspace(-1, 1, 7))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", help=SIZES_HELP)
    parser.add_argument("--window-steps", type=int)
    parser.add_argument("--images", type=int, help="take only this many, at random")
    args = parser.parse_args()
    dicts, rows = as_dicts(read_sizes(args.sizes)[: args.images]), []
    for name, mapper, ranks, size in RECIPES:
        steps = max(20, len(dicts) // (ranks * size))
        np.random.seed(0)
        # Stock ranks never look at each other, so one rank's batches can be dealt out to all.
        sampler = TrainingSampler(len(dicts), seed=0)
        stock = loaded_shapes(
            build_detection_train_loader(
                dicts, mapper=mapper, sampler=sampler, total_batch_size=size
            ),
            steps * ranks,
        )
        draws = np.random.permutation(stock.reshape(-1, 4))
        ratios = bucketed_steps(draws[:, :2], torchvision_groups(draws[:, 2:]), ranks, size)
        loader = build_train_loader(
            dicts,
            mapper=mapper,
            total_batch_size=ranks * size,
            seed=0,
            window_steps=args.window_steps,
        )
        planned = loaded_shapes(loader, steps)
        layouts = [each[..., :2].reshape(-1, ranks, size, 2) for each in (stock, ratios, planned)]
        limit = planned[..., :2].reshape(-1, 1, 1, 2)
        rows.append(
            [name, f"{ranks} x {size}", *(useful_share(s, Padding(32)) for s in [*layouts, limit])]
        )
    print(
        tabulate(
            rows,
            ["short edge", "ranks x batch", "stock", "torchvision", "d2dist", "limit"],
            "github",
            ".3f",
        )
    )


if __name__ == "__main__":
    main()
