"""The micro-batch size that wastes the least, judged by shapes and not by time."""

from typing import NamedTuple

from d2dist.batching.estimate import Estimate
from d2dist.batching.grouping import ByShape
from d2dist.batching.micro_batches import workable_sizes

_LEAST_GAIN = 1.05  # the factor by which more passes must raise the useful share, to pay off
# What a pass costs whatever its size, in pixels. That is a small detector's figure on a CPU. A
# larger model's is lower, so the rule errs towards stock's step.
_PASS_PIXELS = 30_000


class Choice(NamedTuple):
    size: int | None  # None is unsplit
    reason: str
    is_open: bool = False  # whether a trial may take another size


def choose_size(estimate: Estimate, oriented: int) -> Choice:
    """The best micro-batch size, or None if no split is worth its cost."""
    largest, *others = workable_sizes(estimate.batch_size, estimate.ranks)
    is_even = estimate.batch_size % estimate.ranks == 0
    best = first = None if is_even else largest
    shares = {size: estimate.share(size, oriented) for size in [first, *others]}
    for size in others:
        if shares[size] > _LEAST_GAIN * shares[best]:
            best = size
    if best and isinstance(estimate.grouping, ByShape):
        saved = estimate.slowest_costs(first, oriented) - estimate.slowest_costs(best)
        if saved.mean() < _PASS_PIXELS * (estimate.passes(best) - estimate.passes(first)):
            best = first
    share = f"useful share {shares[best]:.2f}"
    if not is_even:
        return Choice(best, f"{share}; the ranks do not divide the batch")
    if best is not None:
        return Choice(best, f"{share}, against {shares[None]:.2f} unsplit")
    return Choice(None, f"{share}; smaller passes would gain next to nothing")
