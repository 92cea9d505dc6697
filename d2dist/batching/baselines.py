"""The steps that loaders without a plan would make of the same draws, for comparison."""

from collections import defaultdict

import numpy as np


def stock_groups(sizes: np.ndarray) -> np.ndarray:
    """Each image's aspect-ratio group in detectron2: 1 if it is wider than high on disk, else 0."""
    return (sizes[:, 1] > sizes[:, 0]).astype(int)


def bucketed_steps(
    shapes: np.ndarray, groups: np.ndarray, ranks: int, batch_size: int
) -> np.ndarray:
    """Shapes as (steps, ranks, batch_size, 2), when each rank emits a batch once it is full.

    Args:
        shapes, groups: one row for each draw of a shuffled stream, which is dealt to the ranks in
            turn. Any other array with a row for each draw may take the place of `shapes`.
    """
    batches: list[list[list[int]]] = [[] for _ in range(ranks)]
    waiting = defaultdict(list)
    for draw, group in enumerate(groups.tolist()):
        key = (draw % ranks, group)
        waiting[key].append(draw)
        if len(waiting[key]) == batch_size:
            batches[draw % ranks].append(waiting.pop(key))
    return shapes[np.array(list(zip(*batches, strict=False)), int).reshape(-1, ranks, batch_size)]
