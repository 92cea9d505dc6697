"""The batch of every step, as a pure function of an order, a grouping and a seed."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from d2dist.batching import planner_thread
from d2dist.batching.grouping import Grouping, cut_batches
from d2dist.batching.order import Order, Window
from d2dist.batching.shuffle import derive, scramble

_SUBSTITUTES_AT_ONCE = 64
_STEPS_DRAWN_AT_ONCE = 64


class Draw(NamedTuple):
    """One sample in one step: its index, its seed, and its planned shape or length."""

    sample: int
    seed: int
    sort_key: list


@dataclass(frozen=True)
class Batch:
    indices: np.ndarray
    seeds: np.ndarray
    sort_keys: np.ndarray

    def __getitem__(self, part: int | slice | np.ndarray) -> "Batch":
        return Batch(self.indices[part], self.seeds[part], self.sort_keys[part])

    def draws(self) -> list[Draw]:
        return list(map(Draw, self.indices.tolist(), self.seeds.tolist(), self.sort_keys.tolist()))

    def passes(self) -> list[list[Draw]]:
        """The draws of each pass, for a batch whose arrays are (passes, images in a pass)."""
        return [self[row].draws() for row in range(len(self.indices))]


@dataclass(frozen=True)
class Planner:
    """Makes each step's batch. With `sorts` off and no window, the draws keep their order."""

    order: Order
    grouping: Grouping
    window_steps: int
    seed: int
    sorts: bool = True

    def batches(self, start_step: int = 0) -> Iterator[Batch]:
        """The sorted batches of `start_step` and all later steps. Earlier windows cost nothing."""
        return (self._as_drawn if self.window_steps == 1 else self._regrouped)(start_step)

    def _as_drawn(self, start_step: int) -> Iterator[Batch]:
        size = self.order.batch_size
        for window in self.order.windows(start_step, _STEPS_DRAWN_AT_ONCE):
            skipped = max(0, start_step - window.first_step)
            for start in range(skipped * size, len(window.indices), size):
                draws = window.indices[start : start + size], window.seeds[start : start + size]
                keys = self.grouping.sort_keys(*draws)
                batch = Batch(*draws, keys)
                yield batch[self.grouping.sort(keys, size)] if self.sorts else batch

    def _regrouped(self, start_step: int) -> Iterator[Batch]:
        windows = self.order.windows(start_step, self.window_steps)
        first = next(windows)
        steps = self._arrange(first, [self.grouping.sort_keys(first.indices, first.seeds)])
        steps = steps[max(0, start_step - first.first_step) :]
        for upcoming in windows:
            # The next window is planned during this one. Predicting shapes borrows the global
            # generators, so the early steps each do a piece, and a thread sorts in the last tenth.
            rows, total = range(len(steps.indices)), len(upcoming.indices)
            early = len(rows) - len(rows) // 10
            keys = []
            for row in rows[:early]:
                yield steps[row]
                part = slice(row * total // early, (row + 1) * total // early)
                keys.append(self.grouping.sort_keys(upcoming.indices[part], upcoming.seeds[part]))
            arranged = planner_thread.begin(self._arrange, upcoming, keys)
            yield from (steps[row] for row in rows[early:])
            steps = arranged()

    def substitutes(self, draw: Draw) -> Iterator[Draw]:
        """Random draws to take the place of one that the mapper refused, the most alike first."""
        for attempt in itertools.count():
            indices = self.order.draw(derive(draw.seed, "others", attempt), _SUBSTITUTES_AT_ONCE)
            seeds = scramble(derive(draw.seed, "their seeds", attempt), np.arange(len(indices)))
            others = Batch(indices, seeds, self.grouping.sort_keys(indices, seeds))
            distance = np.abs(others.sort_keys - np.array(draw.sort_key, float)).sum(axis=1)
            yield from others[np.argsort(distance, kind="stable")].draws()

    def _arrange(self, window: Window, pieces: list[np.ndarray]) -> Batch:
        """The window's draws, with one row for each step."""
        size, keys = self.order.batch_size, np.concatenate(pieces)
        shuffle = derive(self.seed, "steps", window.first_step)
        rows = cut_batches(self.grouping.sort(keys, size), window.indices, size, shuffle)
        return Batch(window.indices, window.seeds, keys)[rows]
