"""How many steps are regrouped together, when nobody has said.

A large window gives each step one shape. Where shape correlates with class or object size, a step
then shows the model one class, or objects of one size, and that costs AP. docs/benchmarks.md has
the runs that these numbers come from.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from d2dist.batching.grouping import ByShape
from d2dist.batching.order import Order
from d2dist.batching.shuffle import derive, scramble

LARGE_WINDOW = 2000
# By what shape correlates with, the strictest first. Two steps mix about as stock's batches do.
SMALL_WINDOWS = {"classes": 2, "sizes": 8}
_MOST_EXPLAINED = 0.1  # the large window has cost no AP at about half of this
_MOST_DRAWS_WITH_BOXES = 2000
_MOST_BOXES = 100_000  # reading them delays the start
_MOST_DRAWS = 20_000  # most images may be empty, and a fit to a few would find patterns by chance
_LEAST_VARIANCE = 0.01  # one class, or widths within 5% of each other, leave nothing to mix


class Box(NamedTuple):
    """An annotated object, with its area on disk."""

    area: float
    label: str


BoxReader = Callable[[int], Sequence[Box]]


class WindowChoice(NamedTuple):
    steps: int
    reason: str | None = None
    was_given: bool = False


def choose_window(order: Order, grouping: ByShape, boxes_in: BoxReader) -> WindowChoice:
    """The default for a dataset, its sampler and its augmentations."""
    if order.steps_per_epoch <= max(SMALL_WINDOWS.values()):  # too few images for a fit
        return WindowChoice(LARGE_WINDOW)
    fits = explained_by_shape(order, grouping, boxes_in)
    for what, steps in SMALL_WINDOWS.items():
        if fits[what] > _MOST_EXPLAINED:
            return WindowChoice(
                steps,
                f"An image's shape explains {fits[what]:.0%} of the variance in its objects' "
                f"{what}. Steps of one shape could cost AP, so the window is {steps} steps, which "
                f"mixes more and pads more. For the least padding, set "
                f"d2dist.sampler.window_steps={LARGE_WINDOW}.",
            )
    if not any(fits.values()):
        return WindowChoice(LARGE_WINDOW)
    return WindowChoice(
        LARGE_WINDOW,
        f"An image's shape explains {fits['sizes']:.0%} of the variance in its objects' sizes, and "
        f"{fits['classes']:.0%} of that in their classes. So the window is {LARGE_WINDOW} steps.",
    )


def explained_by_shape(order: Order, grouping: ByShape, boxes_in: BoxReader) -> dict[str, float]:
    """How well padded shapes predict their objects' "sizes" and "classes", as a linear fit's R²."""
    indices, found = _sample(order, boxes_in)
    if not found:
        return {"sizes": 0.0, "classes": 0.0}
    draws, areas, labels = map(np.array, zip(*found, strict=True))
    seeds = scramble(derive(0, "window seeds"), np.arange(len(indices)))
    shapes = np.maximum(grouping.sort_keys(indices, seeds), 1)[draws]
    padded = grouping.padding.pad(shapes)
    features = _whitened(np.log(np.c_[padded, padded.min(axis=1)]))

    # A crop counts as a zoom, since a shape does not say how it came about.
    sizes = np.log(areas * (shapes / grouping.sizes[indices[draws]]).prod(axis=1))
    sizes = sizes.clip(*np.quantile(sizes, [0.03, 0.97]))  # a few slivers must not drown the rest
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    # The classes are one-hot columns, which are never built: LVIS has over a thousand.
    class_sums = np.array([np.bincount(classes, feature) for feature in features.T])
    return {
        "sizes": _r_squared(sizes @ features / len(found), sizes.var()),
        "classes": _r_squared(class_sums / len(found), 1 - np.square(counts / len(found)).sum()),
    }


def _sample(order: Order, boxes_in: BoxReader) -> tuple[np.ndarray, list[tuple[int, float, str]]]:
    """Random draws that hold objects: their indices, and (draw, area, label) for each object."""
    indices: list[int] = []
    found: list[tuple[int, float, str]] = []
    for index in order.draw(derive(0, "window"), _MOST_DRAWS).tolist():
        if boxes := boxes_in(index):
            found += [(len(indices), *box) for box in boxes]
            indices.append(index)
        if len(indices) == _MOST_DRAWS_WITH_BOXES or len(found) >= _MOST_BOXES:
            break
    return np.array(indices), found


def _whitened(columns: np.ndarray) -> np.ndarray:
    """Uncorrelated columns of mean 0 and variance 1, which span all that varies in the given."""
    basis, lengths, _ = np.linalg.svd(columns - columns.mean(axis=0), full_matrices=False)
    return basis[:, lengths > 1e-6] * np.sqrt(len(columns))


def _r_squared(covariances: np.ndarray, variance: float) -> float:
    """Given a target's variance, and its covariances with whitened features."""
    return float(np.square(covariances).sum() / max(variance, _LEAST_VARIANCE))
