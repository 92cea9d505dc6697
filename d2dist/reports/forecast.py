"""The steps that a config would have under the stock loader, and under each of d2dist's choices."""

import contextlib
import copy
import dataclasses
import itertools
import logging
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from detectron2.config import instantiate
from detectron2.utils.env import seed_all_rng
from omegaconf import DictConfig, OmegaConf
from torch import nn

from d2dist import d2compat
from d2dist.batching.baselines import bucketed_steps, stock_groups
from d2dist.batching.cost import Padding, paid_pixels, real_pixels
from d2dist.batching.grouping import ByShape
from d2dist.batching.micro_batches import is_dummy, require_workable, workable_sizes
from d2dist.batching.planner import Batch, Planner
from d2dist.config import overrides
from d2dist.errors import ConfigError, require_even_split, require_int
from d2dist.loader.build import LARGE_WINDOW, build_train_loader
from d2dist.loader.catalog import dataset_errors_explained
from d2dist.loader.mapping import Steps
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.shapes import HOW_TO_STATE_SHAPES, padding_of
from d2dist.settings import read_settings
from d2dist.training import micro_batch_size as splitting

logger = logging.getLogger(__name__)

_STEPS = 500


@dataclass(frozen=True)
class Schedule:
    """Steps under one choice.

    Attributes:
        keys: the config's values that select it.
        draws: as (steps, ranks, passes, images in a pass), with their shapes as sort keys.
        real, padded: each pass's pixels. A dummy pass has no real ones.
    """

    name: str
    keys: dict[str, Any]
    draws: Batch
    real: np.ndarray
    padded: np.ndarray
    can_cost_ap: bool = False

    @property
    def share(self) -> float:
        return int(self.real.sum()) / paid_pixels(self.padded.sum(axis=2))


@dataclass(frozen=True)
class Forecast:
    """`chosen` is the one of `schedules` that a run would use, and `reason` says why.

    An `obstacle` says why micro-batches may not suit this model.
    """

    schedules: list[Schedule]
    stock: Schedule | None  # None if the ranks do not divide the batch
    chosen: Schedule
    reason: str
    obstacle: str | None
    keys: dict[str, Any]  # as the config has them
    padding: Padding
    load: Steps


def forecast(cfg: DictConfig, ranks: int) -> Forecast:
    """It needs no GPU, cluster or weights."""
    needed = "dataloader.train.dataset", "dataloader.train.total_batch_size"
    overrides.require_keys(cfg, *needed)
    overrides.check_datasets(cfg, training=True, testing=False)
    settings, model = read_settings(cfg), _weightless_model(cfg)
    padding = Padding(32) if model is None else padding_of(model)
    model = nn.Identity() if model is None else model
    model.train()  # which may freeze its norms
    vars(model)["static_graph"] = ranks > 1 and OmegaConf.select(cfg, "train.ddp.static_graph")
    loader, shapes = _build_loader(cfg, require_int("--ranks", ranks, 1), padding)
    total, wanted = loader.sampling.batch_size, settings.step.micro_batch_size
    given = wanted if isinstance(wanted, int) else None
    if settings.sampler.group_by == "stock":
        require_workable(given, require_even_split(total, ranks), 1)
    on_gpu = torch.device(OmegaConf.select(cfg, "train.device", default="cuda")).type != "cpu"
    splitting.require_runnable(given, model, loader)
    choice = splitting.choose_for(given, model, loader, on_gpu)
    reason = splitting.describe(choice, loader)

    # Each choice is a window and a micro-batch size. The config's own replaces its twin.
    own, is_even = (loader.window_steps, choice.size), total % ranks == 0
    choices: list[tuple[int, int | None]] = [(1, size) for size in workable_sizes(total, ranks)]
    if own == (1, None):
        choices[0] = own
    if own not in choices:
        choices.append(own)
    elif is_even:
        choices.append((LARGE_WINDOW, None))
    schedules = [_planned(loader, shapes, *each) for each in choices]
    chosen, stock = schedules[choices.index(own)], _stock(loader, shapes) if is_even else None
    if stock and settings.sampler.group_by == "stock":
        chosen, reason = stock, "The config asks for the stock loader."
        reason += f" Cutting its batches to {given} is not forecast." * (given is not None)
    schedules = [stock, *schedules] if stock else schedules
    obstacle = splitting.reason_not_to_split(model, loader)
    planner = Planner(loader.planner.order, shapes, 1, 0)
    load = Steps(loader.load_sample, planner, loader.collate_fn, settings.data.max_bad_samples)
    keys = {
        "sampler.group_by": settings.sampler.group_by,
        "sampler.window_steps": loader.window_steps,
        "step.micro_batch_size": wanted,
    }
    return Forecast(schedules, stock, chosen, reason, obstacle, keys, padding, load)


def _build_loader(cfg: DictConfig, ranks: int, padding: Padding) -> tuple[PlannedLoader, ByShape]:
    """The loader of a run's first rank, and what predicts the shapes of its draws."""
    node, wanted = cfg.dataloader.train, read_settings(cfg).sampler
    seed_all_rng(0)
    with dataset_errors_explained():
        arguments = {key: instantiate(node.get(key)) for key in ("dataset", "mapper", "sampler")}
    sampler = arguments["sampler"]
    if sampler is not None and d2compat.stock_sampler_arguments(sampler) is None:
        logger.warning("The config's own sampler cannot be simulated, so a plain shuffle is used.")
        arguments["sampler"] = None

    def build(**grouping: Any) -> PlannedLoader:
        with dataset_errors_explained():  # a mapper of the user's own is tried on a few images
            loader = build_train_loader(
                **arguments,
                **grouping,
                total_batch_size=node.total_batch_size,
                window_steps=wanted.window_steps or node.get("window_steps"),
                size_divisibility=padding.divisibility,
                square_size=padding.square,
                rank=0,
                max_bad_samples=read_settings(cfg).data.max_bad_samples,
                world_size=ranks,
                aspect_ratio_grouping=node.get("aspect_ratio_grouping", True),
                collate_fn=instantiate(node.get("collate_fn")),
            )
        if not isinstance(loader, PlannedLoader) or not (grouping or loader.knows_shapes):
            raise ConfigError(
                f"The shapes of this dataset and mapper cannot be known without the images, "
                f"so there is nothing to forecast. {HOW_TO_STATE_SHAPES}"
            )
        return loader

    loader = by_shape = build()
    if wanted.group_by == "length":
        loader = build(group_by="length", length=instantiate(wanted.length))
    return loader, cast(ByShape, by_shape.grouping)


def _planned(loader: PlannedLoader, shapes: ByShape, window: int, size: int | None) -> Schedule:
    keys = {
        "sampler.group_by": loader.description["group_by"],
        "sampler.window_steps": window,
        "step.micro_batch_size": size or "auto",
    }
    loader = dataclasses.replace(loader, window_steps=window)
    loader.split_into(size)
    steps = list(itertools.islice(loader.planner.batches(), _STEPS))
    rows = np.array([loader.split.arrange(step.sort_keys, loader.grouping) for step in steps])
    indices, seeds = (
        np.array([vars(step)[name][own] for step, own in zip(steps, rows, strict=True)])
        for name in ("indices", "seeds")
    )
    name = f"micro-batches of {size}" if rows.shape[2] > 1 else "unsplit"
    if window > 1:
        name = f"window of {window} steps"
    elif loader.oriented:
        name = "unsplit, by orientation"
    schedule = _schedule(name, keys, indices, seeds, shapes, is_dummy(rows))
    return dataclasses.replace(schedule, can_cost_ap=window > 1)


def _stock(loader: PlannedLoader, shapes: ByShape) -> Schedule:
    order, ranks = loader.sampling.order_for(loader.seed), loader.sampling.ranks
    steps = list(itertools.islice(order.windows(0, 1), _STEPS))
    indices = np.concatenate([step.indices for step in steps])
    seeds = np.concatenate([step.seeds for step in steps])
    groups = stock_groups(shapes.sizes[indices]) * loader.stock_orients
    rows = bucketed_steps(np.arange(len(indices)), groups, ranks, order.batch_size // ranks)
    rows = rows[:, :, None]
    keys = {"sampler.group_by": "stock", "step.micro_batch_size": "auto"}
    return _schedule("stock", keys, indices[rows], seeds[rows], shapes, is_dummy(rows))


def _schedule(
    name: str,
    keys: dict[str, Any],
    indices: np.ndarray,
    seeds: np.ndarray,
    shapes: ByShape,
    dummies: np.ndarray,
) -> Schedule:
    found = shapes.sort_keys(indices.ravel(), seeds.ravel()).reshape(*indices.shape, 2)
    real = real_pixels(found) * ~dummies
    return Schedule(name, keys, Batch(indices, seeds, found), real, shapes.cost(found))


def _weightless_model(cfg: DictConfig) -> nn.Module | None:
    cfg = copy.deepcopy(cfg)
    if OmegaConf.select(cfg, "model.device"):  # detrex's models move tensors there themselves
        cfg.model.device = "cpu"
    # On the meta device it takes no memory, and no time for random weights.
    with contextlib.suppress(Exception), torch.device("meta"):
        return instantiate(cfg.model)
    try:
        return instantiate(cfg.model)
    except Exception as error:
        logger.warning(
            f"The model cannot be built here ({error!r}). It is taken to pad to 32, and to train "
            f"no batch statistics."
        )
        return None
