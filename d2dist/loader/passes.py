"""One rank's part of a step, as the loader hands it over and as the trainer runs it in passes."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from d2dist.batching.cost import Padding
from d2dist.loader.shapes import image_shape


def image_shapes(batch: Any) -> list[tuple[int, int]]:
    """The (height, width) of each image in `batch`, or none if it is no list of mapped images."""
    shapes: Any = (
        [image_shape(sample) for sample in batch] if isinstance(batch, list | tuple) else []
    )
    return shapes if all(shapes) else []


@dataclass(frozen=True)
class Pass:
    """One forward and backward pass: the model's input, its losses' weight and its padding."""

    inputs: Any
    weight: float
    padding: Padding
    is_whole: bool = True  # it is all of its rank's step. A part may have nothing to learn from

    @property
    def padded_shape(self) -> tuple[int, ...] | None:
        """(images, height, width) as the backbone gets them, if the inputs show it."""
        return self.padding.batch_shape(shapes) if (shapes := image_shapes(self.inputs)) else None


class DummyPass(list):
    """Samples that run again with a weight of zero, to keep pace with other ranks' collectives."""


class MicroBatches(list):
    """A split step: a flat list of its samples, or of its collated micro-batches.

    Args:
        weight: scales each micro-batch's losses, so that the mean over ranks is the step's mean.
        needs_dummy: the other ranks have one micro-batch more.
    """

    def __init__(
        self, parts: Sequence, weight: float, *, needs_dummy: bool = False, collated: bool = False
    ) -> None:
        super().__init__(parts if collated else itertools.chain(*parts))
        self._size = None if collated else len(parts[0])
        self._weight, self._needs_dummy = weight, needs_dummy

    def passes(self) -> list[tuple[Any, float]]:
        """Each pass's input and weight."""
        size = self._size
        parts = [self[n : n + size] for n in range(0, len(self), size)] if size else list(self)
        passes = [(part, self._weight) for part in parts]
        if self._needs_dummy:
            again = copy.deepcopy(parts[-1])  # a model may change its inputs
            passes.append((DummyPass(again) if size else again, 0.0))
        return passes
