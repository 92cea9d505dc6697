"""What each micro-batch size makes of a fixed sample of steps, which no run's seed changes."""

import functools

import numpy as np

from d2dist.batching.baselines import bucketed_steps, stock_groups
from d2dist.batching.cost import useful_share
from d2dist.batching.grouping import ByShape, Grouping
from d2dist.batching.micro_batches import Split
from d2dist.batching.order import Order
from d2dist.batching.orientation import by_orientation
from d2dist.batching.planner import Batch
from d2dist.batching.shuffle import derive, scramble

_DRAWS, _FEWEST_STEPS, _MOST_STEPS = 4096, 16, 256


class Estimate:
    """Below, `oriented` is how many draws in a row have one orientation if unsplit, or 0."""

    def __init__(self, order: Order, grouping: Grouping, ranks: int) -> None:
        self.batch_size, self.ranks, self.grouping = order.batch_size, ranks, grouping
        steps = int(np.clip(_DRAWS // self.batch_size, _FEWEST_STEPS, _MOST_STEPS))
        indices = order.draw(derive(0, "auto"), steps * self.batch_size)
        seeds = scramble(derive(0, "auto seeds"), np.arange(len(indices)))
        self._draws = Batch(indices, seeds, grouping.sort_keys(indices, seeds))
        self._rows = functools.cache(self._arrange)

    def steps(self, size: int | None, oriented: int = 0) -> Batch:
        """The draws, as (steps, ranks, passes, images in a pass). A `size` of None is unsplit."""
        return self._draws[self._rows(size, 0 if size else oriented)]

    def passes(self, size: int | None) -> int:
        """How many each rank runs in a step."""
        return -(-self.batch_size // (size * self.ranks)) if size else 1

    def slowest_costs(self, size: int | None, oriented: int = 0) -> np.ndarray:
        """The padded pixels or lengths of each step's slowest rank."""
        return self.grouping.cost(self.steps(size, oriented).sort_keys).sum(axis=2).max(axis=1)

    def share(self, size: int | None, oriented: int = 0) -> float:
        paid = self.slowest_costs(size, oriented).sum() * self.ranks
        return float(self.grouping.unpadded_cost(self._draws.sort_keys) / paid) if paid > 0 else 1.0

    def stock_share(self, grouping: ByShape) -> float:
        groups, size = stock_groups(grouping.sizes[self._draws.indices]), self.batch_size
        steps = bucketed_steps(self._draws.sort_keys, groups, self.ranks, size // self.ranks)
        return useful_share(steps, grouping.padding)

    def _arrange(self, size: int | None, oriented: int) -> np.ndarray:
        keys, grouping = self._draws.sort_keys, self.grouping
        rows = np.arange(len(keys))
        if oriented and isinstance(grouping, ByShape):
            rows = by_orientation(grouping.sizes[self._draws.indices], oriented)
        steps = (s[grouping.sort(keys[s], len(s))] for s in rows.reshape(-1, self.batch_size))
        return np.array([s[Split(size, self.ranks).arrange(keys[s], grouping)] for s in steps])
