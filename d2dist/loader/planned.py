"""Loads a plan: the planner runs in the main process, and workers map what it chose."""

import contextlib
import itertools
import logging
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.utils.serialize import PicklableWrapper
from torch.utils.data import DataLoader, Dataset

from d2dist import rng
from d2dist.batching.grouping import ByShape, Grouping
from d2dist.batching.planner import Batch, Draw, Planner
from d2dist.batching.window import WindowChoice
from d2dist.errors import CheckpointError, DataError, require_int
from d2dist.loader.sampling import Sampling
from d2dist.loader.shapes import HOW_TO_STATE_SHAPES, Predictor, image_shape

logger = logging.getLogger(__name__)

_MOST_SUBSTITUTES = 1000


class SeededMapper:
    """Maps the sample at an index, with all the mapper's randomness fixed by a seed."""

    def __init__(self, dataset: Any, mapper: Callable | None, sizes: np.ndarray) -> None:
        self._dataset = dataset
        self._mapper = mapper and PicklableWrapper(mapper)
        self.sizes = sizes

    def __call__(self, index: int, seed: int) -> Any:
        """This reseeds the global generators. Call it under `rng.preserved`."""
        rng.seed_all(seed)
        record = self._dataset[index]
        height, width = self.sizes[index].tolist()
        if height and isinstance(record, dict):  # the stock mapper refuses "640" for 640
            record = {**record, "height": height, "width": width}
        return record if self._mapper is None else self._mapper(record)


@dataclass
class _Steps(Dataset):
    """One rank's batch for a list of draws, and the first shape that was not the planned one."""

    load_sample: SeededMapper
    planner: Planner
    collate_fn: Callable[[list], Any] | None

    def __getitem__(self, draws: list[Draw]) -> tuple[Any, str | None]:
        samples, mismatch = [], None
        with rng.preserved():
            for wanted in draws:
                draw, sample = self._first_accepted(wanted)
                samples.append(sample)
                shape = image_shape(sample)
                if shape and shape != tuple(draw.sort_key):
                    mismatch = f"sample {draw.sample} came as {shape}, not {tuple(draw.sort_key)}"
            return self.collate_fn(samples) if self.collate_fn else samples, mismatch

    def _first_accepted(self, wanted: Draw) -> tuple[Draw, Any]:
        substitutes = itertools.islice(self.planner.substitutes(wanted), _MOST_SUBSTITUTES)
        for draw in itertools.chain([wanted], substitutes):
            if (sample := self.load_sample(draw.sample, draw.seed)) is not None:
                return draw, sample
        raise DataError(
            f"The mapper returned None for sample {wanted.sample}, and for {_MOST_SUBSTITUTES} "
            f"others drawn in its place. Check what makes it skip a sample."
        )


@dataclass(eq=False, repr=False)
class PlannedLoader(contextlib.AbstractContextManager):
    """This rank's batches, endlessly. `build_train_loader` makes one. `with` ends its workers.

    Attributes:
        description: all else that decides the batches. A resume compares it with the saved one.
        seed_was_drawn: nobody chose the seed, so a saved one may take its place.
        window: unless it was given, a saved one may take its place too.
        start_step: where iteration starts. It is read when the first batch is asked for.
    """

    sampling: Sampling
    grouping: Grouping
    load_sample: SeededMapper
    description: Mapping[str, Any]
    seed: int
    seed_was_drawn: bool
    window: WindowChoice
    start_step: int
    collate_fn: Callable[[list], Any] | None
    loader_options: Mapping[str, Any]

    def __post_init__(self) -> None:
        self._next_step: int | None = None  # None until a batch has been taken
        self._open: weakref.WeakSet[Generator[Any, None, bool]] = weakref.WeakSet()

    @property
    def planner(self) -> Planner:
        order = self.sampling.order_for(self.seed)
        return Planner(order, self.grouping, self.window.steps, self.seed)

    @property
    def knows_shapes(self) -> bool:
        return isinstance(self.grouping, ByShape) and isinstance(self.grouping.predict, Predictor)

    def plan(self) -> Iterator[Batch]:
        """What this rank will be given in each step, without loading any of it."""
        return (batch[self.sampling.rank_slice] for batch in self.planner.batches(self.start_step))

    def state_dict(self) -> dict[str, Any]:
        """What decides the batches, and the step of the next one. It is the same on all ranks."""
        step = self.start_step if self._next_step is None else self._next_step
        own = {"window_steps": self.window.steps, "seed": self.seed, "step": step}
        return {**self.description, **own}

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        """Continue from `state["step"]`, in iterators that are already open too.

        Args:
            allow_changes: go on even if `state` is that of other batches.
        """
        step, now = require_int("step", state.get("step"), 0), self.state_dict()
        saved = {**now, **state, "step": now["step"]}
        # What the config leaves open comes from the saved state, whatever the default is by now.
        if self.seed_was_drawn:
            now["seed"] = saved["seed"]
        if not self.window.was_given and saved["dataset"] == now["dataset"]:
            now["window_steps"] = saved["window_steps"]
        changed = [key for key in now if saved[key] != now[key]]
        changes = "; ".join(f"{key} was {saved[key]} and is now {now[key]}" for key in changed)
        if changes and not allow_changes:
            raise CheckpointError(
                f"The run was saved with other batches: {changes}. Undo that, or set "
                f"d2dist.resume.allow_changes=true to go on with a new data order."
            )
        if changes:
            logger.warning(f"Going on with a new data order: {changes}.")
        if now["window_steps"] != self.window.steps:
            logger.info(f"Keeping the checkpoint's window of {now['window_steps']} steps.")
        self.seed, self.window = now["seed"], self.window._replace(steps=now["window_steps"])
        self._restart_at(step)

    def __exit__(self, *_: object) -> None:
        self._restart_at(self.state_dict()["step"])

    def __iter__(self) -> Iterator[Any]:
        while True:
            self._open.add(batches := self._load())
            if (yield from batches):  # otherwise `_restart_at` has closed it
                return

    def _restart_at(self, step: int) -> None:
        self.start_step, self._next_step = step, None
        for batches in list(self._open):
            batches.close()

    def _load(self) -> Generator[Any, None, bool]:
        collate_fn = self.collate_fn and PicklableWrapper(self.collate_fn)
        loader = DataLoader(
            _Steps(self.load_sample, self.planner, collate_fn),
            sampler=map(Batch.draws, self.plan()),
            batch_size=None,
            collate_fn=_unchanged,
            # Without its own, starting the loader would take a draw from the model's generator.
            generator=torch.Generator().manual_seed(self.seed % 2**63),
            **self.loader_options,
        )
        check_shapes = self.knows_shapes
        for step, (batch, mismatch) in enumerate(loader, self.start_step):
            self._next_step = step + 1
            if mismatch and check_shapes:
                check_shapes = False
                logger.warning(
                    f"The mapper's shapes differ from the planned ones: {mismatch}. The images are "
                    f"right, but there will be more padding. {HOW_TO_STATE_SHAPES}"
                )
            yield batch
        return True  # only a mapper that raises StopIteration ends the batches


def _unchanged(item: Any) -> Any:
    return item
