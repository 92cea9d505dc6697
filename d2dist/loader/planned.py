"""Serves a plan: the planner runs in the main process, and workers map what it chose."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.utils.serialize import PicklableWrapper
from torch.utils.data import DataLoader, Dataset

from d2dist import rng
from d2dist.batching.planner import Batch, Planner, Visit
from d2dist.batching.window import WindowChoice
from d2dist.errors import DataError
from d2dist.loader.shapes import HOW_TO_STATE_SHAPES, delivered_shape

logger = logging.getLogger(__name__)

_MOST_SUBSTITUTES = 1000


class SeededMapper:
    """Maps the sample at an index, with all the mapper's randomness fixed by a seed."""

    def __init__(self, dataset: Any, mapper: Callable | None, sizes: np.ndarray) -> None:
        self._dataset = dataset
        self._mapper = mapper and PicklableWrapper(mapper)
        self._sizes = sizes

    def __call__(self, index: int, seed: int) -> Any:
        """This reseeds the global generators. Call it under `rng.preserved`."""
        rng.seed_all(seed)
        record = self._dataset[index]
        height, width = self._sizes[index].tolist()
        if height and isinstance(record, dict):  # the stock mapper refuses "640" for 640
            record = {**record, "height": height, "width": width}
        return record if self._mapper is None else self._mapper(record)


@dataclass
class _Steps(Dataset):
    """One rank's batch for a list of visits, and the first shape that was not the planned one."""

    deliver: SeededMapper
    planner: Planner
    collate_fn: Callable[[list], Any] | None

    def __getitem__(self, visits: list[Visit]) -> tuple[Any, str | None]:
        samples, surprise = [], None
        with rng.preserved():
            for wanted in visits:
                visit, sample = self._first_accepted(wanted)
                samples.append(sample)
                shape = delivered_shape(sample)
                if shape and shape != tuple(visit.measure):
                    surprise = f"sample {visit.sample} came as {shape}, not {tuple(visit.measure)}"
            return self.collate_fn(samples) if self.collate_fn else samples, surprise

    def _first_accepted(self, wanted: Visit) -> tuple[Visit, Any]:
        substitutes = itertools.islice(self.planner.substitutes(wanted), _MOST_SUBSTITUTES)
        for visit in itertools.chain([wanted], substitutes):
            if (sample := self.deliver(visit.sample, visit.seed)) is not None:
                return visit, sample
        raise DataError(
            f"The mapper returned None for sample {wanted.sample}, and for {_MOST_SUBSTITUTES} "
            f"others drawn in its place. Check what makes it skip a sample."
        )


@dataclass(eq=False, repr=False)
class PlannedLoader:
    """This rank's batches, endlessly. `build_train_loader` makes one.

    Attributes:
        share: this rank's part of each of the planner's batches.
        start_step: the step that iteration starts from. It is read when the first batch is asked
            for, so it can still be set after a trainer has called `iter`.
        recipe: all else that decides the batches, for a checkpoint to store and to compare.
        seed_was_drawn: nobody chose the seed, so a checkpoint's may take its place.
        default_window: None if the window was given. Otherwise a checkpoint's may take its place.
    """

    planner_for: Callable[[int, int], Planner]
    deliver: SeededMapper
    share: slice
    seed: int
    seed_was_drawn: bool
    default_window: WindowChoice | None
    start_step: int
    recipe: dict[str, Any]
    check_shapes: bool
    collate_fn: Callable[[list], Any] | None
    loader_options: Mapping[str, Any]

    @property
    def planner(self) -> Planner:
        return self.planner_for(self.seed, self.recipe["window_steps"])

    def plan(self) -> Iterator[Batch]:
        """What this rank will be given in each step, without loading any of it."""
        return (batch[self.share] for batch in self.planner.batches(self.start_step))

    def __iter__(self) -> Iterator[Any]:
        loader = DataLoader(
            _Steps(
                self.deliver, self.planner, self.collate_fn and PicklableWrapper(self.collate_fn)
            ),
            sampler=map(Batch.visits, self.plan()),
            batch_size=None,
            collate_fn=_unchanged,
            # Without its own, starting the loader would take a draw from the model's generator.
            generator=torch.Generator().manual_seed(self.seed % 2**63),
            **self.loader_options,
        )
        for batch, surprise in loader:
            if surprise and self.check_shapes:
                self.check_shapes = False
                logger.warning(
                    f"The mapper's shapes differ from the planned ones: {surprise}. The images are "
                    f"right, but there will be more padding. {HOW_TO_STATE_SHAPES}"
                )
            yield batch


def _unchanged(item: Any) -> Any:
    return item
