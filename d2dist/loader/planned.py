"""Loads a plan: a fork of the rank runs the planner, and workers map what it chose."""

import contextlib
import itertools
import logging
import math
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from detectron2.utils.serialize import PicklableWrapper

from d2dist.batching.cost import Padding
from d2dist.batching.estimate import Estimate
from d2dist.batching.grouping import ByShape, Grouping
from d2dist.batching.micro_batches import Split, is_dummy, unless_whole
from d2dist.batching.orientation import OrientedOrder, OrientedSamplerOrder
from d2dist.batching.planner import Batch, Planner
from d2dist.errors import CheckpointError, require_even_split, require_int
from d2dist.forking import from_a_fork
from d2dist.loader import workers
from d2dist.loader.bad_samples import BadSamples
from d2dist.loader.lookahead import PlannedBatches
from d2dist.loader.mapping import Report, SeededMapper, Steps
from d2dist.loader.passes import MicroBatches
from d2dist.loader.sampling import Sampling
from d2dist.loader.shapes import HOW_TO_STATE_SHAPES, Predictor

logger = logging.getLogger(__name__)

_REFUSED_SHARE, _OF_AT_LEAST = 0.2, 100


@dataclass(eq=False, repr=False)
class PlannedLoader(contextlib.AbstractContextManager):
    """This rank's batches, endlessly. `build_train_loader` makes one. `with` ends its workers."""

    sampling: Sampling
    grouping: Grouping
    load_sample: SeededMapper
    # All else that decides the batches. A resume compares it with the saved one.
    description: Mapping[str, Any]
    annotations: str  # a digest of the dataset's labels, which decide no batch
    seed: int
    seed_was_drawn: bool  # nobody chose the seed, so a saved one may take its place
    window_steps: int
    # The user chose `window_steps`. Otherwise a saved value may take its place.
    window_was_given: bool
    stock_orients: bool  # the stock loader would give each batch one orientation
    start_step: int  # where iteration starts. It is read when the first batch is asked for.
    rank: int  # this process's rank, for messages
    alone: bool  # this process only acts as a rank, and must not communicate
    bad_samples: BadSamples
    collate_fn: Callable[[list], Any] | None
    loader_options: Mapping[str, Any]

    def __post_init__(self) -> None:
        self._saved_orientation: int | None = None
        # The split in the loaded state, or None if that state was of other batches.
        self.saved_split: Split | None = None
        self.too_large: int | None = None  # the images in a pass that has run out of memory
        self._micro_batch_size: int | None = None
        self._is_settled = False  # true once a trainer has set that size, or loading has begun
        self._next_step: int | None = None  # None until a batch has been taken
        self._reports = _Reports()
        self.latest = Report()  # of the batch that was loaded last
        self._open: weakref.WeakSet[PlannedBatches] = weakref.WeakSet()

    @property
    def oriented(self) -> int:
        """How many draws in a row have one orientation, or 0 if steps stay as they were drawn."""
        if self._saved_orientation is not None:  # a resumed run keeps its steps
            return self._saved_orientation
        size, left = divmod(self.sampling.batch_size, self.sampling.ranks)
        is_open = self.stock_orients and self.window_steps == 1 and not self.window_was_given
        is_unsplit = self._micro_batch_size is None and not left
        return size if is_open and is_unsplit and size > 1 and self._needs_orientation else 0

    @cached_property
    def _needs_orientation(self) -> bool:
        """Whether unsplit steps, as they were drawn, would pad more than stock's."""
        if not isinstance(self.grouping, ByShape):
            return False
        # On more ranks, sorting a random step often keeps the orientations apart well enough.
        if self.sampling.ranks <= 2 or not self._is_random:
            return True
        return self.estimate.share(None) < self.estimate.stock_share(self.grouping)

    @property
    def planner(self) -> Planner:
        order = self.sampling.order_for(self.seed)
        if self.oriented and isinstance(self.grouping, ByShape):
            kind = OrientedSamplerOrder if self.sampling.is_users else OrientedOrder
            order = kind(order, self.grouping.sizes, self.oriented)
        return Planner(order, self.grouping, self.window_steps, self.seed, not self.split.in_order)

    @property
    def split(self) -> Split:
        size, ranks = self._micro_batch_size, self.sampling.ranks
        sliced = self.window_steps > 1 or bool(self.saved_split and self.saved_split.sliced)
        # One pass on one rank pads the same in any order.
        costs_nothing = not self._is_random and ranks == 1 and size is None
        return Split(size, ranks, sliced, not sliced and (self.order_matters or costs_nothing))

    @property
    def order_matters(self) -> bool:
        """Whether the stock loader would hand the model batches that a sampler has arranged."""
        return not (self._is_random or self.stock_orients) and self.window_steps == 1

    @property
    def _is_random(self) -> bool:
        return self.sampling.shuffles and not self.sampling.is_users

    @property
    def steps_per_epoch(self) -> int:
        return self.sampling.order_for(0).steps_per_epoch

    @property
    def knows_shapes(self) -> bool:
        return isinstance(self.grouping, ByShape) and isinstance(self.grouping.predict, Predictor)

    @cached_property
    def estimate(self) -> Estimate:
        grouping = self.grouping
        if isinstance(grouping, ByShape) and isinstance(grouping.predict, Predictor):
            grouping = replace(grouping, predict=grouping.predict.aside)
        return Estimate(self.sampling.order_for(0), grouping, self.sampling.ranks)

    def pad_as(self, padding: Padding) -> None:
        """Plan for a model that was not known when this loader was built."""
        if isinstance(self.grouping, ByShape) and self.knows_shapes:
            self.grouping = replace(self.grouping, padding=padding)
            for cached in ("estimate", "_needs_orientation"):
                vars(self).pop(cached, None)

    def split_into(self, micro_batch_size: int | None) -> None:
        """Yield `MicroBatches` of this size. Only a trainer that can run them may call this."""
        size, self._is_settled = micro_batch_size, True
        if not self.saved_split or self.saved_split.size != size:
            size = unless_whole(size, self.sampling.batch_size, self.sampling.ranks)
        if size != self._micro_batch_size:
            self._micro_batch_size = size
            self._restart_at(self.start_step)

    def prefetch_factor_for_a_step(self) -> int | None:
        """The one with which the workers would hold a whole step, or None if they already do."""
        options, images = self.loader_options, self.sampling.batch_size / self.sampling.ranks
        needed = math.ceil(images / options["num_workers"]) if self._loads_by_image else 0
        return needed if needed > (options.get("prefetch_factor") or 2) else None

    def unsplit_from(self, step: int) -> Iterator[Any]:
        """An iterator of unsplit batches from `step` on, which leaves this loader's state alone."""
        return iter(replace(self, start_step=step))

    def plan(self) -> Iterator[Batch]:
        """This rank's draws in each step, as (passes, images in a pass). It loads none of them."""
        return (own for own, _ in self._plan(self.start_step))

    def planned_ahead(self, first_step: int) -> Generator[tuple[workers.Passes, int], None, None]:
        """The plan from a fork, so that no step waits for the shapes of other ranks' images."""

        def starting_at(step: int) -> Iterator[tuple[workers.Passes, int]]:
            return ((own.passes(), digest) for own, digest in self._plan(step))

        steps = itertools.count(first_step)
        if self._can_plan_in_a_fork:
            with contextlib.closing(from_a_fork(starting_at(first_step))) as forked:
                yield from (each for each, _ in zip(forked, steps, strict=False))
        yield from starting_at(next(steps))  # this also shows the error that ended a fork

    def state_dict(self) -> dict[str, Any]:
        """What decides the batches, and the step of the next one. It is the same on all ranks."""
        return {
            **self.description,
            "window_steps": self.window_steps,
            "oriented": self.oriented,
            "split": asdict(self.split if self._is_settled else self.saved_split or self.split),
            "seed": self.seed,
            "drawn_seeds": self.sampling.drawn_seeds,
            "bad_samples": self.bad_samples.state(),
            "step": self.start_step if self._next_step is None else self._next_step,
        }

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        """Go on from `state`, in open iterators too. Other batches need `allow_changes`."""
        step = require_int("step", state.get("step"), 0)
        self.sampling = self.sampling.recalling(state.get("drawn_seeds", {}))
        self.description = {**self.description, "sampler": self.sampling.description}
        now = self.state_dict()
        saved = {**now, **state}
        # What the config leaves open comes from the saved state, whatever the default is by now.
        if self.seed_was_drawn:
            now["seed"] = saved["seed"]
        if not self.window_was_given and saved["dataset"] == now["dataset"]:
            now["window_steps"] = saved["window_steps"]
        compared = [*self.description, "window_steps", "seed"]
        changed = [key for key in compared if saved[key] != now[key]]
        changes = "; ".join(f"{key} was {saved[key]} and is now {now[key]}" for key in changed)
        if changes and not allow_changes:
            raise CheckpointError(
                f"The run was saved with other batches: {changes}. Undo that, or set "
                f"d2dist.resume.allow_changes=true to go on with a new data order."
            )
        if changes:
            logger.warning(f"Going on with a new data order: {changes}.")
        elif "split" in state:
            self._saved_orientation, self.saved_split = state["oriented"], Split(**state["split"])
        if now["window_steps"] != self.window_steps:
            logger.info(f"Keeping the checkpoint's window of {now['window_steps']} steps.")
        self.bad_samples.load(state.get("bad_samples", []))
        self.seed, self.window_steps = now["seed"], now["window_steps"]
        self._restart_at(step)

    def __exit__(self, *_: object) -> None:
        self._restart_at(self.state_dict()["step"])

    def __iter__(self) -> Iterator[Any]:
        batches = PlannedBatches(self._load, lambda: self.start_step, self._note_taken)
        self._open.add(batches)
        return batches

    def _note_taken(self, next_step: int) -> None:
        self._next_step = next_step

    def _restart_at(self, step: int) -> None:
        self.start_step, self._next_step = step, None
        for batches in list(self._open):
            batches.close()

    @property
    def _loads_by_image(self) -> bool:
        return self.stock_orients and self.loader_options["num_workers"] > 0

    @property
    def _can_plan_in_a_fork(self) -> bool:
        """A hook may change a sampler, and the mapper too if there are no workers."""
        predict = getattr(self.grouping, "predict", None)
        may_change = isinstance(predict, Predictor) and not predict.numpy_only
        has_workers = self.loader_options["num_workers"] > 0
        return not self.sampling.is_users and (has_workers or not may_change)

    def _plan(self, first_step: int) -> Iterator[tuple[Batch, int]]:
        """This rank's draws in each step, and a digest of all ranks' (0 if no plan is shared)."""
        split = self.split
        for step in self.planner.batches(first_step):
            rows = split.arrange(step.sort_keys, self.grouping)
            own = rows[self.sampling.rank]
            digest = zlib.crc32(step.seeds[rows].tobytes() + step.indices[rows].tobytes())
            yield step[own[~is_dummy(own)]], digest * (split.ranks > 1 and not self.alone)

    def _load(self, first_step: int) -> Generator[tuple[Any, int], None, None]:
        self._is_settled = True
        if self._micro_batch_size is None:  # before any worker starts
            require_even_split(self.sampling.batch_size, self.sampling.ranks)
        collate_fn = self.collate_fn and PicklableWrapper(self.collate_fn)
        load = Steps(self.load_sample, self.planner, collate_fn, self.bad_samples.limit, self.rank)
        has_workers = self.loader_options["num_workers"] > 0
        load.gives_way = has_workers and not self.prefetch_factor_for_a_step()
        start_workers = workers.image_by_image if self._loads_by_image else workers.step_by_step
        digests: deque[int] = deque()

        def draws() -> Iterator[workers.Passes]:
            for passes, digest in plan:
                digests.append(digest)
                yield passes

        def with_digest(step: int, loaded: workers.LoadedStep) -> tuple[Any, int]:
            return self._as_step(step, *loaded), digests.popleft()

        with contextlib.closing(self.planned_ahead(first_step)) as plan:
            loaded = start_workers(draws(), load, self.loader_options)
            # A loop's variable would keep one step in shared memory while the next is loaded.
            yield from map(with_digest, itertools.count(first_step), loaded)

    def _as_step(self, step: int, batches: list[Any], report: Report) -> Any:
        self.bad_samples.add(each._replace(step=step) for each in report.bad)
        self._reports.add(report, check_shapes=self.knows_shapes)
        self.latest = report
        if self._micro_batch_size is None:
            return batches[0]
        in_all, ranks = self.sampling.batch_size // self._micro_batch_size, self.sampling.ranks
        return MicroBatches(
            batches,
            ranks / in_all,
            needs_dummy=len(batches) * ranks < in_all,
            collated=self.collate_fn is not None,
        )


class _Reports:
    """Adds up the workers' reports, and warns once of wrong shapes and once of many refusals."""

    def __init__(self) -> None:
        self._tried = self._refused = 0
        self._said_shapes = self._said_refusals = False

    def add(self, report: Report, *, check_shapes: bool) -> None:
        self._tried, self._refused = self._tried + report.tried, self._refused + report.refused
        if report.mismatch and check_shapes and not self._said_shapes:
            self._said_shapes = True
            logger.warning(
                f"The mapper's shapes differ from the planned ones: {report.mismatch}. The images "
                f"are right, but there will be more padding. {HOW_TO_STATE_SHAPES}"
            )
        is_many = self._refused > _REFUSED_SHARE * max(self._tried, _OF_AT_LEAST)
        if is_many and not self._said_refusals:
            self._said_refusals = True
            logger.warning(
                f"The mapper has returned None for {self._refused} of {self._tried} samples. "
                f"Others take their place, so training sees a part of the data more often, and "
                f"loads slowly. Check what makes it skip a sample, or filter the dataset instead."
            )
