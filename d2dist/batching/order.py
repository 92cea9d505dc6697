"""Which samples are drawn when, before any grouping."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from d2dist.batching import planner_thread
from d2dist.batching.shuffle import derive, permute, scramble
from d2dist.errors import DataError


@dataclass(frozen=True)
class Window:
    """The draws of consecutive steps, which the planner may regroup among themselves."""

    first_step: int  # the number of the first of those steps
    indices: np.ndarray  # each draw's place in the dataset
    seeds: np.ndarray  # each draw's seed, for its augmentations


class Order(Protocol):
    batch_size: int
    steps_per_epoch: int

    def windows(self, start_step: int, window_steps: int) -> Iterator[Window]:
        """The window that holds `start_step`, and all later ones."""

    def draw(self, key: int, count: int) -> np.ndarray:
        """Indices of `count` samples that this order could draw, at random."""


class EpochOrder:
    """Endless shuffled epochs, any part of which can be computed on its own.

    Picture the samples on a ring, in one fixed random order, each as wide as its repeat factor.
    An epoch takes as many full batches as fit in one turn, and shuffles them. The next epoch
    starts where that one ended. So the few samples that did not fill a batch are neither lost
    nor doubled, and all epochs have the same number of steps.

    Args:
        size: the number of samples.
        repeat_factors: how often each sample comes in an epoch, on average.
        subset: the only indices to draw.
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        seed: int,
        *,
        shuffle: bool = True,
        repeat_factors: np.ndarray | None = None,
        subset: np.ndarray | None = None,
    ) -> None:
        self.batch_size = batch_size
        self._seed = seed
        self._shuffle = shuffle
        self._subset = subset
        self._size = size if subset is None else len(subset)
        self._ends = None  # where each sample's arc ends; None when all are 1 wide
        self._turn = float(self._size)
        if repeat_factors is not None:
            ring = self._shuffled(np.arange(self._size), self._size, "ring")
            self._ends = np.cumsum(repeat_factors[ring], dtype=np.float64)
            self._turn = float(self._ends[-1])
        self.steps_per_epoch = max(1, int(self._turn // batch_size))

    def windows(self, start_step: int, window_steps: int) -> Iterator[Window]:
        steps = self.steps_per_epoch
        # Equal windows, since a short last one would group badly.
        count = -(-steps // window_steps)
        first_epoch, step = divmod(start_step, steps)
        first_window = ((step + 1) * count - 1) // steps
        numbers = itertools.count(first_epoch * count + first_window)
        begun = (planner_thread.begin(self._window, number, count) for number in numbers)
        for window, _ in itertools.pairwise(begun):  # a thread is always computing the next one
            yield window()

    def draw(self, key: int, count: int) -> np.ndarray:
        return self._samples_at(scramble(key, np.arange(count)) / 2**64 * self._turn)

    def _window(self, number: int, count: int) -> Window:
        """The run's window `number`, given that an epoch has `count` windows."""
        epoch, window = divmod(number, count)
        steps = self.steps_per_epoch
        begin, end = window * steps // count, (window + 1) * steps // count
        positions = np.arange(begin * self.batch_size, end * self.batch_size)
        seeds = scramble(derive(self._seed, "visit", epoch), positions)
        return Window(epoch * steps + begin, self._draws(epoch, positions), seeds)

    def _draws(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        length = self.steps_per_epoch * self.batch_size
        points = epoch * length + self._shuffled(positions, length, "epoch", epoch)
        # With a random phase, an arc 1.3 wide holds a second point in 30% of the epochs.
        phase = 0.0 if self._ends is None else derive(self._seed, "phase", epoch) / 2**64
        return self._samples_at(points + phase)

    def _samples_at(self, points: np.ndarray) -> np.ndarray:
        points = points % self._turn
        arcs = points if self._ends is None else np.searchsorted(self._ends, points, side="right")
        indices = self._shuffled(arcs.astype(np.int64), self._size, "ring")
        return indices if self._subset is None else self._subset[indices]

    def _shuffled(self, positions: np.ndarray, size: int, name: str, *counters: int) -> np.ndarray:
        if not self._shuffle:
            return positions
        return permute(derive(self._seed, name, *counters), positions, size)


class SamplerOrder:
    """One rank's order as an unknown sampler gives it. Seeking has to replay its indices.

    Args:
        epoch: gives the sampler's indices for a pass. An endless sampler is asked only once.
        size: the number of samples in the dataset.
        batch_size: the number of samples that one rank takes in a step.
        steps_per_epoch: how many batches a pass of the sampler holds, if that is known.
    """

    def __init__(
        self,
        epoch: Callable[[int], Iterable[int]],
        size: int,
        batch_size: int,
        seed: int,
        *,
        rank: int,
        world_size: int,
        steps_per_epoch: int | None = None,
    ) -> None:
        self.batch_size = batch_size
        self._longest_window = max(1, size // (batch_size * world_size))
        self.steps_per_epoch = steps_per_epoch or self._longest_window
        self._epoch = epoch
        self._size = size
        self._key = derive(seed, "visit of rank", rank)

    def windows(self, start_step: int, window_steps: int) -> Iterator[Window]:
        steps = min(window_steps, self._longest_window)
        length = steps * self.batch_size
        stream = itertools.islice(self._indices(), start_step // steps * length, None)
        for number in itertools.count(start_step // steps):
            seeds = scramble(self._key, np.arange(number * length, (number + 1) * length))
            yield Window(number * steps, np.fromiter(stream, np.int64, length), seeds)

    def draw(self, key: int, count: int) -> np.ndarray:
        return (scramble(key, np.arange(count)) % np.uint64(self._size)).astype(np.int64)

    def _indices(self) -> Iterator[int]:
        for epoch in itertools.count():
            index = None
            for index in self._epoch(epoch):
                yield int(index)
            if index is None:
                raise DataError(f"The sampler gave no index in pass {epoch}. Check its size.")
