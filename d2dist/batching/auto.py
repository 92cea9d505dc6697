"""`micro_batch_size=auto`: the size that wastes the least, judged by shapes and not by time."""

from typing import NamedTuple

import numpy as np

from d2dist.batching.baselines import bucketed_steps, stock_groups
from d2dist.batching.cost import real_pixels, useful_share
from d2dist.batching.grouping import ByShape, Grouping
from d2dist.batching.micro_batches import Split, workable_sizes
from d2dist.batching.order import Order
from d2dist.batching.orientation import by_orientation
from d2dist.batching.shuffle import derive, scramble

# On a GPU a pass has a fixed cost, in Python and kernel launches, that is worth about one image of
# COCO's size. This floor admits two such images but not one. It rests on others' measurements.
FEWEST_PIXELS_ON_A_GPU = 1_000_000
_LEAST_GAIN = 1.05  # the factor by which more passes must raise the useful share, to pay off
_DRAWS, _FEWEST_STEPS, _MOST_STEPS = 4096, 16, 256


class Choice(NamedTuple):
    size: int | None  # None is unsplit
    reason: str


class Estimate:
    """Useful shares on a fixed sample of steps, so that no run's seed changes the choice.

    `oriented` is how many draws in a row have one orientation while steps are not split, or 0.
    """

    def __init__(self, order: Order, grouping: Grouping, ranks: int, oriented: int) -> None:
        self.batch_size, self.ranks = order.batch_size, ranks
        self._grouping, self._oriented = grouping, oriented
        count = self.batch_size * int(
            np.clip(_DRAWS // self.batch_size, _FEWEST_STEPS, _MOST_STEPS)
        )
        self._indices = order.draw(derive(0, "auto"), count)
        seeds = scramble(derive(0, "auto seeds"), np.arange(count))
        self._keys = grouping.sort_keys(self._indices, seeds)

    def share(self, size: int | None) -> float:
        keys, grouping, paid = self._keys, self._grouping, 0.0
        if size is None and self._oriented and isinstance(grouping, ByShape):
            keys = keys[by_orientation(grouping.sizes[self._indices], self._oriented)]
        for step in keys.reshape(-1, self.batch_size, keys.shape[1]):
            step = step[grouping.sort(step, self.batch_size)]
            passes = step[Split(size, self.ranks).arrange(step, grouping)]
            paid += grouping.cost(passes).sum(axis=1).max() * self.ranks
        return float(grouping.unpadded_cost(keys) / paid) if paid > 0 else 1.0

    def stock_share(self, grouping: ByShape) -> float:
        groups = stock_groups(grouping.sizes[self._indices])
        steps = bucketed_steps(self._keys, groups, self.ranks, self.batch_size // self.ranks)
        return useful_share(steps, grouping.padding)

    def pixels_an_image(self) -> float:
        return float(real_pixels(self._keys)) / len(self._keys)


def choose_size(estimate: Estimate, smallest: float) -> Choice:
    """The best micro-batch size of at least `smallest`, or None if no split is worth its cost.

    If the ranks do not divide the batch, the largest workable size is allowed however small it is.
    """
    largest, *others = workable_sizes(estimate.batch_size, estimate.ranks)
    allowed = [size for size in others if size >= smallest]
    is_even = estimate.batch_size % estimate.ranks == 0
    best = first = None if is_even else largest
    shares = {size: estimate.share(size) for size in [first, *allowed]}
    for size in allowed:
        if shares[size] > _LEAST_GAIN * shares[best]:
            best = size
    share = f"useful share {shares[best]:.2f}"
    if not is_even:
        return Choice(best, f"{share}; the ranks do not divide the batch")
    if best is not None:
        return Choice(best, f"{share}, against {shares[None]:.2f} unsplit")
    if allowed != others:
        return Choice(None, f"{share}; passes that pad less would be too small for a GPU")
    return Choice(None, f"{share}; smaller passes would gain next to nothing")
