"""Stock's grouping by orientation, in a form that can start at any step.

With one pass a rank, sorting a step cannot always keep portraits and landscapes apart, and a
batch of both is padded to a square.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from d2dist.batching.baselines import stock_groups
from d2dist.batching.order import Order, Window

_STEPS_AT_ONCE = 1000  # changing this would change the batches of a resumed run


def by_orientation(sizes: np.ndarray, batch_size: int) -> np.ndarray:
    """An order of draws in which each batch has one orientation, and comes as soon as it is full.

    What is left over of both orientations makes one mixed batch, at the end.
    """
    groups, full, left = stock_groups(sizes), [], []
    for positions in (np.flatnonzero(groups == group) for group in (0, 1)):
        fitting = len(positions) - len(positions) % batch_size
        full.append(positions[:fitting].reshape(-1, batch_size))
        left.append(positions[fitting:])
    batches = np.concatenate(full)
    return np.concatenate([batches[np.argsort(batches[:, -1])].ravel(), *left])


@dataclass
class OrientedOrder:
    """The draws of `order`, regrouped so that each `group_size` in a row have one orientation."""

    order: Order
    sizes: np.ndarray  # each sample's (height, width) on disk
    group_size: int

    def __post_init__(self) -> None:
        self.batch_size, self.steps_per_epoch = self.order.batch_size, self.order.steps_per_epoch

    def windows(self, start_step: int, window_steps: int) -> Iterator[Window]:
        """Regrouped windows. `window_steps` is ignored, so the planner must not regroup them."""
        for window in self.order.windows(start_step, _STEPS_AT_ONCE):
            draws = by_orientation(self.sizes[window.indices], self.group_size)
            yield Window(window.first_step, window.indices[draws], window.seeds[draws])

    def draw(self, key: int, count: int) -> np.ndarray:
        return self.order.draw(key, count)


class OrientedSamplerOrder(OrientedOrder):
    """The same for one rank's sampler, which is replayed anyway. It gives stock's very batches."""

    def windows(self, start_step: int, window_steps: int) -> Iterator[Window]:
        step, waiting = 0, Window(0, np.empty(0, np.int64), np.empty(0, np.uint64))
        for window in self.order.windows(0, window_steps):
            indices = np.concatenate([waiting.indices, window.indices])
            seeds = np.concatenate([waiting.seeds, window.seeds])
            draws = by_orientation(self.sizes[indices], self.group_size)
            steps = int((np.bincount(stock_groups(self.sizes[indices])) // self.group_size).sum())
            full, left = np.split(draws, [steps * self.group_size])
            if step + steps > start_step:
                yield Window(step, indices[full], seeds[full])
            step, waiting = step + steps, Window(0, indices[left], seeds[left])
