"""The shapes that a config's steps would have, under the stock loader and under the plan."""

import contextlib
import itertools
import logging
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from detectron2.config import instantiate
from detectron2.utils.env import seed_all_rng
from omegaconf import DictConfig, OmegaConf

from d2dist import d2compat
from d2dist.batching.baselines import bucketed_steps, stock_groups
from d2dist.batching.cost import Padding
from d2dist.batching.grouping import ByShape
from d2dist.errors import ConfigError, require_even_split, require_int
from d2dist.loader.build import build_train_loader
from d2dist.loader.catalog import dataset_errors_explained
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.shapes import HOW_TO_STATE_SHAPES, padding_of
from d2dist.settings import read_settings
from d2dist.training import overrides

logger = logging.getLogger(__name__)

_FEWEST_STEPS = 500


@dataclass(frozen=True)
class Forecast:
    """Shapes are (steps, ranks, one rank's batch size, 2). A `remark` explains the window."""

    stock: np.ndarray
    planned: np.ndarray
    padding: Padding
    remark: str | None = None


def forecast(cfg: DictConfig, ranks: int) -> Forecast:
    """Plans at least one full window. It needs no GPU, cluster or weights."""
    overrides.require_keys(cfg, "dataloader.train.dataset", "dataloader.train.total_batch_size")
    overrides.check_datasets(cfg, training=True, testing=False)
    node, wanted = cfg.dataloader.train, read_settings(cfg).sampler
    batch_size = require_even_split(node.total_batch_size, require_int("--ranks", ranks, 1))
    padding = _padding(cfg)
    seed_all_rng(0)
    with dataset_errors_explained():
        arguments = {key: instantiate(node.get(key)) for key in ("dataset", "mapper", "sampler")}
    sampler = arguments["sampler"]
    if sampler is not None and d2compat.stock_sampler_arguments(sampler) is None:
        logger.warning("The config's own sampler cannot be simulated, so a plain shuffle is used.")
        arguments["sampler"] = None

    def build(**grouping: Any) -> PlannedLoader:
        loader = build_train_loader(
            **arguments,
            **grouping,
            total_batch_size=node.total_batch_size,
            window_steps=wanted.window_steps or node.get("window_steps"),
            size_divisibility=padding.divisibility,
            square_size=padding.square,
        )
        if not isinstance(loader, PlannedLoader) or not (grouping or loader.knows_shapes):
            raise ConfigError(
                f"The shapes of this dataset and mapper cannot be known without the images, "
                f"so there is nothing to forecast. {HOW_TO_STATE_SHAPES}"
            )
        return loader

    with dataset_errors_explained():  # a mapper of the user's own is tried on a few images
        by_shape = chosen = build()
    if wanted.group_by == "length":
        chosen = build(group_by="length", length=instantiate(wanted.length))
    order, grouping = by_shape.planner.order, cast(ByShape, by_shape.grouping)
    windows, steps = [], 0
    for window in order.windows(0, chosen.window.steps):
        windows.append(window)
        if (steps := steps + len(window.indices) // order.batch_size) >= _FEWEST_STEPS:
            break
    indices = np.concatenate([window.indices for window in windows])
    shapes = grouping.sort_keys(indices, np.concatenate([window.seeds for window in windows]))
    groups = stock_groups(grouping.sizes[indices]) * node.get("aspect_ratio_grouping", True)
    batches = itertools.islice(chosen.planner.batches(), steps)
    planned = [grouping.sort_keys(each.indices, each.seeds) for each in batches]
    return Forecast(
        bucketed_steps(shapes, groups, ranks, batch_size),
        np.reshape(planned, (steps, ranks, batch_size, 2)),
        padding,
        chosen.window.reason,
    )


def _padding(cfg: DictConfig) -> Padding:
    if OmegaConf.select(cfg, "model.device"):  # detrex's models move tensors there themselves
        cfg.model.device = "cpu"
    # On the meta device it takes no memory, and no time for random weights.
    with contextlib.suppress(Exception), torch.device("meta"):
        return padding_of(instantiate(cfg.model))
    try:
        return padding_of(instantiate(cfg.model))
    except Exception as error:
        logger.warning(f"The model cannot be built here ({error!r}), so padding to 32 is assumed.")
        return Padding(32)
