"""The steps that a config would have under the stock loader, and under each of d2dist's choices."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from detectron2.utils.env import seed_all_rng

from d2dist.batching.auto import Choice
from d2dist.batching.baselines import bucketed_steps, stock_groups
from d2dist.batching.cost import Padding, paid_pixels, real_pixels
from d2dist.batching.grouping import ByShape
from d2dist.batching.micro_batches import is_dummy, require_workable, unless_whole, workable_sizes
from d2dist.batching.planner import Batch
from d2dist.errors import ConfigError, require_even_split, require_int
from d2dist.loader.build import LARGE_WINDOW
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.shapes import HOW_TO_STATE_SHAPES
from d2dist.run.build import Run
from d2dist.training import micro_batch_size, tuning

_STEPS, _FEWEST_STEPS, _MOST_BATCHES = 500, 16, 4000


@dataclass(frozen=True)
class Schedule:
    """The steps that one choice of loader, window and micro-batch size would give."""

    name: str
    keys: dict[str, Any]  # the values of d2dist's sampler keys that this choice needs
    # An array of (steps, ranks, passes, images in a pass), with their shapes as sort keys.
    draws: Batch
    # real and padded: each pass's pixels. A dummy pass has no real ones.
    real: np.ndarray
    padded: np.ndarray

    @property
    def can_cost_ap(self) -> bool:
        return self.keys.get("sampler.window_steps", 1) > 1

    @property
    def size(self) -> int:
        return self.draws.indices.shape[3]

    @property
    def share(self) -> float:
        return int(self.real.sum()) / paid_pixels(self.padded.sum(axis=2))


@dataclass(frozen=True)
class Forecast:
    """`chosen` is the one of `schedules` that a run would use, and `reason` says why."""

    schedules: list[Schedule]
    stock: Schedule | None  # None if the ranks do not divide the batch
    chosen: Schedule
    reason: str
    obstacle: str | None  # why micro-batches may not suit this model
    keys: dict[str, Any]  # as the config has them
    padding: Padding
    loader: PlannedLoader  # the first rank's
    choice: Choice  # what that loader would be given with no trial
    awaits_trial: bool  # a trial at start-up may choose another size


def forecast(run: Run, ranks: int) -> Forecast:
    """What `run`'s steps would be on that many ranks. This needs no GPU, cluster or weights."""
    settings, model, why_not_planned = run.settings, run.model.train(), run.why_not_planned
    # With no process group there is no DDP, so the model carries the flag that `auto` reads there.
    vars(model)["static_graph"] = ranks > 1 and run.model_settings.ddp.get("static_graph")
    loader, shapes = _loader_and_shapes(run, require_int("--ranks", ranks, 1))
    # Under a sampler of the user's own, each rank plans a batch of its own.
    total, sharing, given = loader.sampling.batch_size, loader.sampling.ranks, settings.step.size
    if settings.sampler.group_by == "stock":
        why_not_planned = "The config asks for the stock loader."
    if why_not_planned:
        require_workable(given, require_even_split(total, sharing), 1)
    on_gpu = torch.device(run.model_settings.device).type != "cpu"
    micro_batch_size.require_runnable(given, model, loader)
    choice = micro_batch_size.choose_for(given, model, loader, on_gpu)
    reason = micro_batch_size.describe(choice, loader)

    # Each choice is a window and a micro-batch size.
    own = loader.window_steps, unless_whole(choice.size, total, sharing)
    choices = [(1, unless_whole(size, total, sharing)) for size in workable_sizes(total, sharing)]
    is_even = total % sharing == 0
    if own not in choices:
        choices.append(own)
    elif is_even:
        choices.append((LARGE_WINDOW, None))
    schedules = [_planned(loader, shapes, ranks, *each) for each in choices]
    chosen = schedules[choices.index(own)]
    stock = _stock(loader, shapes, ranks) if is_even else None
    if stock and why_not_planned:
        chosen, reason, choice = stock, why_not_planned, Choice(None, why_not_planned)
        reason += f" Cutting its batches to {given} is not forecast." * (given is not None)
    schedules = [stock, *schedules] if stock else schedules
    obstacle = micro_batch_size.reason_not_to_split(model, loader)
    obstacle = obstacle or micro_batch_size.reason_to_ask_first(model)
    keys = {
        "sampler.group_by": settings.sampler.group_by,
        "sampler.window_steps": loader.window_steps,
    }
    awaits_trial = choice.is_open and tuning.may_run(settings.step.trial, on_gpu)
    rest = shapes.padding, loader, choice, awaits_trial
    return Forecast(schedules, stock, chosen, reason, obstacle, keys, *rest)


def _loader_and_shapes(run: Run, ranks: int) -> tuple[PlannedLoader, ByShape]:
    """The loader of the run's first rank, and what predicts the shapes of its draws."""
    run.require_datasets("train")
    seed_all_rng(0)
    loader, by_shape = run.forecast_loaders(ranks)
    if not (isinstance(by_shape, PlannedLoader) and by_shape.knows_shapes):
        raise ConfigError(
            f"The shapes of this dataset and mapper cannot be known without the images, so there "
            f"is nothing to forecast. {HOW_TO_STATE_SHAPES}"
        )
    return loader, cast(ByShape, by_shape.grouping)


def _planned(
    loader: PlannedLoader, shapes: ByShape, ranks: int, window: int, size: int | None
) -> Schedule:
    keys = {"sampler.group_by": loader.description["group_by"], "sampler.window_steps": window}
    loader = dataclasses.replace(loader, window_steps=window)
    loader.split_into(size)
    steps = list(itertools.islice(loader.planner.batches(), _batches_needed(loader, ranks)))
    rows = np.array([loader.split.arrange(step.sort_keys, loader.grouping) for step in steps])
    dealt = [step[own] for step, own in zip(steps, rows, strict=True)]
    draws = [np.array([each.indices for each in dealt]), np.array([each.seeds for each in dealt])]
    name = f"micro-batches of {size}" if rows.shape[2] > 1 else "unsplit"
    if window > 1:
        name = f"window of {window} steps"
    elif loader.oriented:
        name = "unsplit, by orientation"
    return _schedule(name, keys, [*draws, rows], shapes, ranks)


def _stock(loader: PlannedLoader, shapes: ByShape, ranks: int) -> Schedule:
    order, sharing = loader.sampling.order_for(loader.seed), loader.sampling.ranks
    steps = list(itertools.islice(order.windows(0, 1), _batches_needed(loader, ranks)))
    indices = np.concatenate([step.indices for step in steps])
    seeds = np.concatenate([step.seeds for step in steps])
    groups = stock_groups(shapes.sizes[indices]) * loader.stock_orients
    rows = bucketed_steps(np.arange(len(indices)), groups, sharing, order.batch_size // sharing)
    rows = rows[:, :, None]
    keys = {"sampler.group_by": "stock"}
    return _schedule("stock", keys, [indices[rows], seeds[rows], rows], shapes, ranks)


def _batches_needed(loader: PlannedLoader, ranks: int) -> int:
    """A sampler of the user's own runs here as on one rank, and its batches go to all in turn."""
    in_a_step = ranks // loader.sampling.ranks
    return in_a_step * min(_STEPS, max(_FEWEST_STEPS, _MOST_BATCHES // in_a_step))


def _schedule(name: str, keys: dict, draws: list, shapes: ByShape, ranks: int) -> Schedule:
    """`draws` holds the indices, the seeds and the rows, as (batches, ranks, passes, images)."""
    in_a_step = ranks // draws[0].shape[1]
    whole = len(draws[0]) - len(draws[0]) % in_a_step
    indices, seeds, rows = (each[:whole].reshape(-1, ranks, *each.shape[2:]) for each in draws)
    found = shapes.sort_keys(indices.ravel(), seeds.ravel()).reshape(*indices.shape, 2)
    real = real_pixels(found) * ~is_dummy(rows)
    return Schedule(name, keys, Batch(indices, seeds, found), real, shapes.cost(found))
