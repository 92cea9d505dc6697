"""The steps that loaders without a plan would make of the same visits, for comparison."""

from collections import defaultdict

import numpy as np


def stock_groups(sizes: np.ndarray) -> np.ndarray:
    """detectron2's two groups: wider than high on disk, or not."""
    return (sizes[:, 1] > sizes[:, 0]).astype(int)


def torchvision_groups(sizes: np.ndarray) -> np.ndarray:
    """The eight ranges of aspect ratio that torchvision's detection recipe uses."""
    return np.digitize(sizes[:, 1] / sizes[:, 0], 2 ** np.linspace(-1, 1, 7))


def bucketed_steps(
    shapes: np.ndarray, groups: np.ndarray, ranks: int, batch_size: int
) -> np.ndarray:
    """Shapes as (steps, ranks, batch_size, 2), when each rank emits a batch once it is full.

    Args:
        shapes, groups: of a shuffled stream of visits, which is dealt to the ranks in turn.
    """
    batches: list[list[list[int]]] = [[] for _ in range(ranks)]
    waiting = defaultdict(list)
    for visit, group in enumerate(groups.tolist()):
        key = (visit % ranks, group)
        waiting[key].append(visit)
        if len(waiting[key]) == batch_size:
            batches[visit % ranks].append(waiting.pop(key))
    return shapes[np.array(list(zip(*batches, strict=False)), int).reshape(-1, ranks, batch_size)]
