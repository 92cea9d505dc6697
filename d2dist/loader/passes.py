"""One rank's part of a split step, as the loader hands it to the trainer."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any


class DummyPass(list):
    """Samples that run again with a weight of zero, to keep pace with other ranks' collectives."""


class MicroBatches(list):
    """A flat list of samples, or under a `collate_fn` of what that made of each micro-batch.

    Args:
        weight: of each micro-batch's losses, so that the mean over ranks is that over all of them.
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
