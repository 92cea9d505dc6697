"""Steps like a run's own, loaded aside: a trial times them, and `doctor` sizes the largest."""

import copy
import itertools
import sys
from functools import cached_property
from typing import Any

import numpy as np

from d2dist.batching.micro_batches import unless_whole
from d2dist.batching.planner import Batch, Draw
from d2dist.forking import in_a_fork
from d2dist.loader.mapping import Steps
from d2dist.loader.passes import MicroBatches
from d2dist.loader.planned import PlannedLoader


class TypicalSteps:
    """Steps from the loader's estimate, under each of `sizes`. The loader's own are left alone."""

    def __init__(self, loader: PlannedLoader, sizes: list[int]) -> None:
        self._loader, estimate = loader, loader.estimate
        splits = {size: unless_whole(size, estimate.batch_size, estimate.ranks) for size in sizes}
        self._steps = {n: estimate.steps(split, loader.oriented) for n, split in splits.items()}
        # Each pass's padded pixels, as (steps, ranks, passes).
        self._pixels = {n: loader.grouping.cost(s.sort_keys) for n, s in self._steps.items()}
        # The passes of a rank, and the padded pixels of each step's slowest one.
        self.passes = {size: estimate.passes(size) for size in sizes}
        self._slowest = {n: estimate.slowest_costs(s, loader.oriented) for n, s in splits.items()}
        self.mean_pixels = {n: float(each.mean()) or 1.0 for n, each in self._slowest.items()}
        self._loaded: dict[tuple, Any] = {}

    def typical(self, size: int, place: int, passes: int) -> tuple[Batch, float]:
        """Some of the slowest rank's passes in a step, and their pixels over those of mean ones.

        The step is the `place`th closest to the mean, under all sizes at once.
        """
        step = self._closest_first[place % len(self._closest_first)]
        rank = int(self._pixels[size][step].sum(axis=1).argmax())
        first = (self.passes[size] - passes) // 2  # they run from the largest to the smallest
        part = slice(first, first + passes)
        usual = self.mean_pixels[size] * passes / self.passes[size]
        ratio = float(self._pixels[size][step, rank, part].sum()) / usual
        return self._steps[size][step][rank][part], ratio or 1.0

    def largest(self, size: int) -> Batch:
        step, rank, one = np.unravel_index(self._pixels[size].argmax(), self._pixels[size].shape)
        return self._steps[size][int(step)][int(rank)][slice(one, one + 1)]

    def load(self, draws: Batch, timeout_s: float | None = None) -> MicroBatches:
        """The mapper runs in a fork, so that the workers inherit nothing from it."""
        loader, passes = self._loader, draws.passes()
        load = Steps(loader.load_sample, loader.planner, loader.collate_fn, sys.maxsize)
        # Sizes share their samples, unless a `collate_fn` makes one thing of a pass.
        units = passes if loader.collate_fn else [[each] for each in itertools.chain(*passes)]
        if missing := [each for each in units if _key(each) not in self._loaded]:
            found, _ = in_a_fork(lambda: load[missing], timeout_s)
            self._loaded.update(zip(map(_key, missing), found, strict=True))
        if loader.collate_fn:
            return MicroBatches([self._loaded[_key(p)] for p in passes], 1, collated=True)
        parts = [[copy.copy(self._loaded[_key([each])][0]) for each in own] for own in passes]
        return MicroBatches(parts, 1 / len(parts))

    @cached_property
    def _closest_first(self) -> list[int]:
        strays = [np.abs(each / self.mean_pixels[size] - 1) for size, each in self._slowest.items()]
        return np.argsort(np.max(strays, axis=0), kind="stable").tolist()


def _key(draws: list[Draw]) -> tuple:
    return tuple((each.sample, each.seed) for each in draws)
