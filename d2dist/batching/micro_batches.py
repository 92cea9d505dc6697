"""Cuts a step into micro-batches, and deals them so that the ranks finish together."""

import heapq
from dataclasses import dataclass

import numpy as np

from d2dist.batching.grouping import Grouping
from d2dist.errors import ConfigError, require_even_split


@dataclass(frozen=True)
class Split:
    """How a step is divided among `ranks`."""

    size: int | None  # the number of images in one pass. None means one pass on each rank.
    ranks: int
    # With no `size`, each rank takes a contiguous slice of the sorted step. That suits a window,
    # and a run that release 0.1.0 saved resumes this way.
    sliced: bool = False
    # The step is not sorted, and its draws are dealt in turn, as stock deals them.
    in_order: bool = False

    def arrange(self, keys: np.ndarray, grouping: Grouping) -> np.ndarray:
        """The rows of a sorted step's `keys`, as (ranks, passes, images in a pass).

        A model may call a collective in each pass, so all ranks run equally many. A rank that is
        one micro-batch short repeats its last, as a dummy pass. The micro-batches themselves do not
        depend on the number of ranks.
        """
        size = self.size or require_even_split(len(keys), self.ranks)
        if self.sliced and self.size is None:
            return np.arange(len(keys)).reshape(-1, 1, size)
        if self.in_order and self.size is None:
            return np.arange(len(keys)).reshape(size, 1, -1).T
        if self.in_order:
            cuts = np.arange(len(keys)).reshape(-1, size)
            return cuts[deal([0.0] * len(cuts), self.ranks)]
        cuts = grouping.cuts(keys, size)
        costs = grouping.cost(keys[cuts])
        best = np.argmin(costs.sum(axis=1) if self.size else costs.max(axis=1))
        return cuts[best][deal(costs[best].tolist(), self.ranks)]


def deal(costs: list[float], ranks: int) -> np.ndarray:
    """Each rank's passes, the costliest first. Each goes to the least loaded rank with room."""
    passes = -(-len(costs) // ranks)
    waiting = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    dealt: list[list[int]] = [[] for _ in range(ranks)]
    for rank in range(len(costs) - passes * ranks, 0):  # the cheapest are the ones to repeat
        dealt[rank] = [waiting.pop()] * 2
    loads = [(sum(costs[each] for each in own), rank) for rank, own in enumerate(dealt)]
    with_room = sorted(each for each in loads if len(dealt[each[1]]) < passes)
    added = [0] * ranks
    for part in waiting:
        load, rank = heapq.heappop(with_room)
        dealt[rank].insert(added[rank], part)
        added[rank] += 1
        if len(dealt[rank]) < passes:
            heapq.heappush(with_room, (load + costs[part], rank))
    return np.array(dealt)


def is_dummy(rows: np.ndarray) -> np.ndarray:
    """Which passes repeat the one before them, given rows as (..., passes, images in a pass)."""
    return np.diff(rows[..., 0], prepend=-1) == 0


def workable_sizes(batch_size: int, ranks: int) -> list[int]:
    """The micro-batch sizes that divide a batch and leave no rank empty, the largest first."""
    return [size for size in range(batch_size // ranks, 0, -1) if batch_size % size == 0]


def unless_whole(size: int | None, batch_size: int, ranks: int) -> int | None:
    """`size`, or None, which stands for an unsplit step, if it is a rank's whole batch."""
    return None if size and size * ranks == batch_size else size


def require_workable(size: int | None, batch_size: int, ranks: int) -> None:
    """Refuse a batch with fewer images than ranks, and a `size` that is given but cannot work."""
    sizes = workable_sizes(batch_size, ranks)
    if not sizes:
        raise ConfigError(
            f"total_batch_size={batch_size} leaves some of the {ranks} ranks without an image. "
            f"Set it to {ranks} or more, or use at most {batch_size} ranks."
        )
    if size is not None and size not in sizes:
        cause = f"leaves some of the {ranks} ranks with no part of"
        raise ConfigError(
            f"micro_batch_size={size} {'does not divide' if batch_size % size else cause} a batch "
            f"of {batch_size}. These sizes work: {', '.join(map(str, sizes))}."
        )
