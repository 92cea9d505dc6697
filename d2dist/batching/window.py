"""How many steps are regrouped together, when nobody has said.

A large window gives each step one shape. Where a shape gives away what its image holds, a step
then shows the model one class, or objects of one size, and that costs AP. docs/benchmarks.md has
the runs that these numbers come from.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from d2dist.batching.grouping import ByShape
from d2dist.batching.shuffle import derive, scramble

LARGE_WINDOW = 2000
SMALL_WINDOW = 8
_MOST_EXPLAINED = 0.1
_VISITS = 2000
_LEAST_VARIANCE = 0.01  # one class, or widths within 5% of each other, leave nothing to mix


class Box(NamedTuple):
    """An annotated object, with its area on disk."""

    area: float
    label: str


class WindowChoice(NamedTuple):
    steps: int
    reason: str | None = None


def choose_window(grouping: ByShape, boxes_in: Callable[[int], Sequence[Box]]) -> WindowChoice:
    """The default for a dataset and its augmentations. The run's seed has no part in it."""
    what, explained = max(explained_by_shape(grouping, boxes_in).items(), key=lambda pair: pair[1])
    if explained <= _MOST_EXPLAINED:
        return WindowChoice(LARGE_WINDOW)
    return WindowChoice(
        SMALL_WINDOW,
        f"An image's shape explains {explained:.0%} of the variance in its objects' {what}. Steps "
        f"of one shape could cost AP, so the window is {SMALL_WINDOW} steps, which mixes more and "
        f"pads more. For the least padding, set d2dist.sampler.window_steps={LARGE_WINDOW}.",
    )


def explained_by_shape(
    grouping: ByShape, boxes_in: Callable[[int], Sequence[Box]]
) -> dict[str, float]:
    """How well padded shapes predict their objects' "sizes" and "classes", as a linear fit's R²."""
    seeds = scramble(derive(0, "window"), np.arange(_VISITS))
    indices = (seeds % np.uint64(len(grouping.sizes))).astype(np.int64)
    found = [
        (visit, *box) for visit, index in enumerate(indices.tolist()) for box in boxes_in(index)
    ]
    if not found:
        return {"sizes": 0.0, "classes": 0.0}
    visits, areas, labels = map(np.array, zip(*found, strict=True))
    shapes = np.maximum(grouping.measure(indices, seeds), 1)[visits]
    padded = grouping.padding.pad(shapes)
    features = _whitened(np.log(np.c_[padded, padded.min(axis=1)]))

    # A crop counts as a zoom, since a shape does not say how it came about.
    sizes = np.log(areas * (shapes / grouping.sizes[indices[visits]]).prod(axis=1))
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    # The classes are one-hot columns, which are never built: LVIS has over a thousand.
    class_sums = np.array([np.bincount(classes, feature) for feature in features.T])
    return {
        "sizes": _r_squared(sizes @ features / len(found), sizes.var()),
        "classes": _r_squared(class_sums / len(found), 1 - np.square(counts / len(found)).sum()),
    }


def _whitened(columns: np.ndarray) -> np.ndarray:
    """Uncorrelated columns of mean 0 and variance 1, which span all that varies in the given."""
    basis, lengths, _ = np.linalg.svd(columns - columns.mean(axis=0), full_matrices=False)
    return basis[:, lengths > 1e-6] * np.sqrt(len(columns))


def _r_squared(covariances: np.ndarray, variance: float) -> float:
    """Given a target's variance, and its covariances with whitened features."""
    return float(np.square(covariances).sum() / max(variance, _LEAST_VARIANCE))
