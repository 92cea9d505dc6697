"""What a step costs. Shapes are (height, width), on an array's last axis."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Padding:
    """How a model pads a batch: to its largest height and width, rounded up."""

    divisibility: int = 32  # each edge is rounded up to a multiple of this
    square: int = 0  # no edge is shorter than this. ViTDet pads every batch to one square.

    def pad(self, shapes: np.ndarray) -> np.ndarray:
        unit = max(1, self.divisibility)  # detectron2 writes 0 for "no constraint"
        return -(-np.maximum(shapes, self.square).astype(np.int64) // unit) * unit

    def batch_shape(self, shapes: list[tuple[int, int]]) -> tuple[int, ...]:
        """One batch's (images, height, width). For so few numbers, NumPy would be slow."""
        unit, edges = max(1, self.divisibility), zip(*shapes, strict=True)
        return len(shapes), *(-(-max(*each, self.square) // unit) * unit for each in edges)

    def pixels(self, batches: np.ndarray) -> np.ndarray:
        """The padded pixels of each batch, given shapes as (..., batch size, 2)."""
        return self.pad(batches.max(axis=-2)).prod(axis=-1) * batches.shape[-2]


def real_pixels(batches: np.ndarray) -> np.ndarray:
    """The pixels of each batch that belong to an image, given shapes as (..., batch size, 2)."""
    return batches.astype(np.int64).prod(axis=-1).sum(axis=-1)


def paid_pixels(padded: np.ndarray) -> int:
    """The cost of a run, given padded pixels as (steps, ranks): all wait for the slowest rank."""
    return int(padded.max(axis=1).sum()) * padded.shape[1]


def useful_share(shapes: np.ndarray, padding: Padding) -> float:
    """Real pixels over paid ones, given shapes as (steps, ranks, one rank's batch size, 2)."""
    return int(real_pixels(shapes).sum()) / paid_pixels(padding.pixels(shapes))
