"""The batch of every step, as a pure function of an order, a grouping and a seed."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from d2dist.batching import background
from d2dist.batching.grouping import Grouping, cut_batches
from d2dist.batching.order import Order, Window
from d2dist.batching.shuffle import derive, scramble

_SUBSTITUTES_AT_ONCE = 64


class Visit(NamedTuple):
    """One sample in one step: where it is, its randomness, and its planned shape or length."""

    sample: int
    seed: int
    measure: list


@dataclass(frozen=True)
class Batch:
    indices: np.ndarray
    seeds: np.ndarray
    measures: np.ndarray

    def __getitem__(self, part: int | slice | np.ndarray) -> "Batch":
        return Batch(self.indices[part], self.seeds[part], self.measures[part])

    def visits(self) -> list[Visit]:
        return list(map(Visit, self.indices.tolist(), self.seeds.tolist(), self.measures.tolist()))


@dataclass(frozen=True)
class Planner:
    order: Order
    grouping: Grouping
    window_steps: int
    seed: int

    def batches(self, start_step: int = 0) -> Iterator[Batch]:
        """The batches of `start_step` and all later steps. Earlier windows cost nothing."""
        windows = self.order.windows(start_step, self.window_steps)
        first = next(windows)
        steps = self._arrange(first, [self.grouping.measure(first.indices, first.seeds)])
        steps = steps[max(0, start_step - first.first_step) :]
        for upcoming in windows:
            # The next window is planned during this one. Measuring borrows the global generators,
            # so the early steps each do a piece of it, and a thread sorts during the last tenth.
            rows = range(len(steps.indices))
            early = len(rows) - len(rows) // 10
            measures = []
            for row, piece in zip(rows[:early], _pieces(upcoming, early), strict=True):
                yield steps[row]
                measures.append(self.grouping.measure(*piece))
            arranged = background.begin(self._arrange, upcoming, measures)
            yield from (steps[row] for row in rows[early:])
            steps = arranged()

    def substitutes(self, visit: Visit) -> Iterator[Visit]:
        """Random visits to take the place of one that the mapper refused, the most alike first."""
        for attempt in itertools.count():
            indices = self.order.draw(derive(visit.seed, "others", attempt), _SUBSTITUTES_AT_ONCE)
            seeds = scramble(derive(visit.seed, "their seeds", attempt), np.arange(len(indices)))
            others = Batch(indices, seeds, self.grouping.measure(indices, seeds))
            distance = np.abs(others.measures - np.array(visit.measure, float)).sum(axis=1)
            yield from others[np.argsort(distance, kind="stable")].visits()

    def _arrange(self, window: Window, pieces: list[np.ndarray]) -> Batch:
        """The window's visits, with one row for each step."""
        size, measures = self.order.batch_size, np.concatenate(pieces)
        key = derive(self.seed, "steps", window.first_step)
        rows = cut_batches(self.grouping.sort(measures, size), window.indices, size, key)
        return Batch(window.indices, window.seeds, measures)[rows]


def _pieces(window: Window, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    total = len(window.indices)
    for number in range(count):
        part = slice(number * total // count, (number + 1) * total // count)
        yield window.indices[part], window.seeds[part]
