"""What planning costs: the first batch, a late start, and huge datasets."""

import argparse
import itertools
import pickle
import time
import tracemalloc
from collections.abc import Callable, Iterable
from typing import Any

from detectron2.data import build_detection_train_loader
from detectron2.data.datasets import load_coco_json
from workloads import SIZES_HELP, WIDE, PixelFreeMapper, as_dicts, read_sizes

from d2dist import build_train_loader
from d2dist.batching.auto import choose_size


class Sizes:
    """A dataset of any length that takes no memory, so that only the planner's is measured."""

    def __init__(self, dicts: list[dict], length: int) -> None:
        self._dicts, self._length = dicts, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict:
        return self._dicts[index % len(self._dicts)]


def annotated(annotations: str, length: int) -> list[dict]:
    """Separate copies of a COCO file's dicts, as if the file held `length` images."""
    pickles = itertools.cycle(map(pickle.dumps, load_coco_json(annotations, "")))
    return [pickle.loads(each) for each in itertools.islice(pickles, length)]


def first_batch(build: Callable[[], Iterable]) -> float:
    start = time.perf_counter()
    next(iter(build()))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", help=SIZES_HELP)
    parser.add_argument("--annotations", help="a COCO file, to time a start with annotations too")
    args = parser.parse_args()
    dicts, mapper = as_dicts(read_sizes(args.sizes)), PixelFreeMapper(WIDE)

    def planned(dataset: Any, **options: Any) -> Any:
        loader: Any = build_train_loader(
            dataset,
            mapper=mapper,
            total_batch_size=16,
            rank=0,
            world_size=8,
            seed=0,
            **options,
        )
        loader.split_into(choose_size(loader.estimate, loader.oriented).size)
        return loader

    def race(dataset: list[dict], start_step: int = 0) -> str:
        stock = first_batch(
            lambda: build_detection_train_loader(
                dataset, mapper=mapper, total_batch_size=2, num_workers=2
            )
        )
        ours = first_batch(lambda: planned(dataset, num_workers=2, start_step=start_step))
        return f"stock {stock:.2f} s, d2dist {ours:.2f} s"

    print("first batch, 8 x 2:", race(dicts))
    print("the same, with d2dist at step 1,000,000:", race(dicts, 1_000_000))
    if args.annotations:
        print("the same, with annotations:", race(annotated(args.annotations, len(dicts))))

    held = {}
    for length in (170_000, 1_700_000, 17_000_000):
        start = time.perf_counter()
        loader = planned(Sizes(dicts, length))
        built = time.perf_counter() - start
        tracemalloc.start()  # only now, since it would slow the pass over the dataset tenfold
        next(loader.plan())
        held[length] = tracemalloc.get_traced_memory()[1] + loader.planner.grouping.sizes.nbytes
        tracemalloc.stop()
        print(f"{length:,} images: built in {built:.1f} s, peak {held[length] / 1e6:.0f} MB")
    print(f"{(held[17_000_000] - held[1_700_000]) / 15_300_000:.1f} bytes for each further image")


if __name__ == "__main__":
    main()
