"""What makes two draws alike, and how a window of draws is cut into batches."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from d2dist.batching.cost import Padding, real_pixels
from d2dist.batching.shuffle import permutation

# A sparse window packs best in wide strips and a dense one in narrow strips, so each is tried.
_STRIP_WIDTHS = (32, 16, 64, 128)


class Grouping(Protocol):
    def sort_keys(self, indices: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Each draw's shape or length, as a row. This is slow, so the planner spreads it out."""

    def sort(self, keys: np.ndarray, batch_size: int) -> np.ndarray:
        """An order of the rows in which neighbours are alike. Ties keep their random order."""

    def cuts(self, keys: np.ndarray, size: int) -> np.ndarray:
        """Good ways to cut one sorted step into batches of `size`, as (ways, batches, size)."""

    def cost(self, batches: np.ndarray) -> np.ndarray:
        """What each batch costs with its padding, given keys as (..., batch size, columns)."""

    def unpadded_cost(self, batches: np.ndarray) -> np.ndarray:
        """What each batch would cost without padding."""


@dataclass(frozen=True)
class ByLength:
    """Groups on one number for each sample."""

    lengths: np.ndarray

    def sort_keys(self, indices: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return self.lengths[indices, None]

    def sort(self, keys: np.ndarray, batch_size: int) -> np.ndarray:
        return np.argsort(keys[:, 0], kind="stable")

    def cuts(self, keys: np.ndarray, size: int) -> np.ndarray:
        return np.arange(len(keys)).reshape(1, -1, size)

    def cost(self, batches: np.ndarray) -> np.ndarray:
        return batches[..., 0].max(axis=-1) * batches.shape[-2]

    def unpadded_cost(self, batches: np.ndarray) -> np.ndarray:
        return batches[..., 0].sum(axis=-1)


@dataclass(frozen=True)
class ByShape:
    """Groups on each draw's shape after augmentation."""

    sizes: np.ndarray  # each sample's (height, width) on disk
    # Turns sizes and the draws' seeds into shapes.
    predict: Callable[[np.ndarray, np.ndarray], np.ndarray]
    padding: Padding

    def sort_keys(self, indices: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return self.predict(self.sizes[indices], seeds)

    def sort(self, keys: np.ndarray, batch_size: int) -> np.ndarray:
        def total(order: np.ndarray) -> int:
            return int(self.cost(keys[order].reshape(-1, batch_size, 2)).sum())

        padded = self.padding.pad(keys)
        if batch_size == len(keys):  # every order costs the same
            return serpentine(padded, _STRIP_WIDTHS[0])
        return min((serpentine(padded, width) for width in _STRIP_WIDTHS), key=total)

    def cuts(self, keys: np.ndarray, size: int) -> np.ndarray:
        ways = [np.arange(len(keys))]
        if 1 < size < len(keys):
            padded = self.padding.pad(keys)
            mixed = _cheapest_mixed_batch(padded, size)
            others = np.delete(ways[0], mixed)
            ways += [
                np.concatenate([others[serpentine(padded[others], width)], mixed])
                for width in _STRIP_WIDTHS
            ]
        return np.reshape(ways, (len(ways), -1, size))

    def cost(self, batches: np.ndarray) -> np.ndarray:
        return self.padding.pixels(batches)

    def unpadded_cost(self, batches: np.ndarray) -> np.ndarray:
        return real_pixels(batches)


def serpentine(shapes: np.ndarray, strip_width: int) -> np.ndarray:
    """An order of shapes that never jumps, so a batch that straddles two groups is still tight.

    Shapes fall into strips by their short edge. The strips go from large to small through the
    landscapes, and back through the portraits. Every other strip runs from long to short, so that
    the two orientations join at their smallest and squarest shapes.
    """
    heights, widths = shapes.T
    short, long = np.minimum(heights, widths), np.maximum(heights, widths)
    strips = -(-short // strip_width)
    middle = strips.max()
    strips = middle + np.where(heights > widths, strips, -strips)
    turns = np.cumsum(np.bincount(strips, minlength=middle + 1) > 0)  # empty strips take no turn
    along = np.where((turns[strips] - turns[middle]) % 2, long, long.max() - long)
    return np.argsort(np.ravel_multi_index((strips, along, short), (1 << 20,) * 3), kind="stable")


def _cheapest_mixed_batch(shapes: np.ndarray, size: int) -> np.ndarray:
    """The rows to set aside, if any, so that the rest fill batches of one orientation."""
    shortest_first = np.argsort(shapes.max(axis=1), kind="stable")
    is_portrait = shapes[shortest_first, 0] > shapes[shortest_first, 1]
    sides = shortest_first[is_portrait], shortest_first[~is_portrait]
    return np.concatenate([side[: len(side) % size] for side in sides])


def cut_batches(order: np.ndarray, indices: np.ndarray, batch_size: int, key: int) -> np.ndarray:
    """Cut a sorted window into batches, and shuffle them, or the loss would follow a sawtooth.

    Args:
        order: the window's positions, sorted.
        indices: the sample at each position.

    Returns:
        Positions, as (batches, batch_size). Each row is still sorted.
    """
    slots = np.arange(len(order)).reshape(-1, batch_size)
    _spread_repeats(slots, indices[order])
    return order[np.sort(slots, axis=1)][permutation(key, len(slots))]


def _spread_repeats(slots: np.ndarray, samples: np.ndarray) -> None:
    """Sorting puts an image's repeats side by side. Swap them into the nearest other batches."""
    ranked = np.sort(samples[slots], axis=1)
    crowded = np.flatnonzero((ranked[:, 1:] == ranked[:, :-1]).any(axis=1))
    if not len(crowded):
        return
    held = [Counter(row) for row in samples[slots].tolist()]
    # An image with more draws than the window has batches must repeat in some of them.
    distinct, draws = np.unique(samples, return_counts=True)
    room = dict(zip(distinct.tolist(), (-(-draws // len(slots))).tolist(), strict=True))

    def partner(batch: int, sample: int) -> tuple[int, int] | None:
        below, above = range(batch - 1, -1, -1), range(batch + 1, len(slots))
        for other in itertools.chain.from_iterable(itertools.zip_longest(above, below)):
            if other is None or held[other][sample] >= room[sample]:
                continue
            columns = range(slots.shape[1])
            for column in columns if other > batch else reversed(columns):
                candidate = int(samples[slots[other, column]])
                if held[batch][candidate] < room[candidate]:
                    return other, column
        return None

    for batch in crowded.tolist():
        for column, sample in enumerate(samples[slots[batch]].tolist()):
            if held[batch][sample] > room[sample] and (found := partner(batch, sample)):
                slots[batch, column], slots[found] = slots[found], slots[batch, column]
                moved = int(samples[slots[batch, column]])
                held[batch].update({sample: -1, moved: 1})
                held[found[0]].update({sample: 1, moved: -1})
