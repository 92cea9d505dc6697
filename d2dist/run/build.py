"""What training, evaluation and `doctor` build from a config."""

import contextlib
import inspect
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.data import build_detection_train_loader
from omegaconf import DictConfig, OmegaConf
from torch import nn
from torch.utils.data import IterableDataset

from d2dist.config import overrides
from d2dist.errors import ConfigError, did_you_mean, require_int
from d2dist.hooks.bundle import training_hooks
from d2dist.hooks.saving import PeriodicCheckpointer
from d2dist.loader.build import build_train_loader, warn_of_few_cpus
from d2dist.loader.catalog import dataset_errors_explained
from d2dist.loader.inspection import Unplannable, warn_of_missing_paths
from d2dist.loader.unplanned import NamingMapper, steps_per_epoch_of
from d2dist.run import config_hooks as extras
from d2dist.settings import Settings
from d2dist.training.moving_average import MovingAverage, clip_gradients

logger = logging.getLogger(__name__)

_UNTIL_THE_DATASET_IS_LOADED = 10**6


def check_training_keys(cfg: DictConfig) -> None:
    if (epochs := overrides.optional(cfg, "train.max_epochs")) is not None:
        if isinstance(epochs, bool) or not (
            isinstance(epochs, int | float) and 0 < epochs < math.inf
        ):
            raise ConfigError(f"train.max_epochs must be a number above 0, but it is {epochs!r}.")
        cfg.train.max_iter = _UNTIL_THE_DATASET_IS_LOADED
    needed = "train.max_iter", "train.eval_period", "train.log_period", "train.checkpointer.period"
    overrides.require_keys(cfg, "dataloader.train", "optimizer", "lr_multiplier", *needed)
    require_int("train.max_iter", cfg.train.max_iter, 0)
    require_int("train.log_period", cfg.train.log_period, 1)
    overrides.amp_options(cfg)
    check_arguments(cfg, "checkpointer", PeriodicCheckpointer, training_hooks)
    extras.check(cfg)


def check_arguments(cfg: DictConfig, name: str, *takers: Callable) -> None:
    """The keys of `train.NAME`, which are passed on to these."""
    known = [each for taker in takers for each in overrides.parameters_of(taker)]
    for key in cfg.train.get(name) or ():
        if key not in known:
            raise ConfigError(f"train.{name} has no key {key!r}.{did_you_mean(key, known)}")


def apply_max_epochs(cfg: DictConfig, loader: Any) -> int:
    """Set `train.max_iter`, and return the steps in an epoch."""
    steps = getattr(loader, "steps_per_epoch", None) or steps_per_epoch_of(loader)
    if not steps:
        raise ConfigError(
            "train.max_epochs needs a dataset or a loader that has a length. Use train.max_iter."
        )
    epochs = cfg.train.max_epochs
    why = f"{epochs} epochs of {steps} steps"
    overrides.change(cfg, "train.max_iter", max(1, round(epochs * steps)), why)
    return steps


def build_optimizer(cfg: DictConfig, model: nn.Module) -> torch.optim.Optimizer:
    cfg.optimizer.params.model = model
    optimizer = instantiate(cfg.optimizer)
    if OmegaConf.select(cfg, "train.clip_grad.enabled"):
        clip_gradients(optimizer, **cfg.train.clip_grad.params)
    return optimizer


def build_loader(cfg: DictConfig, settings: Settings) -> Any:
    node = cfg.dataloader.train
    if isinstance(workers := node.get("num_workers"), int):  # whichever loader it is
        warn_of_few_cpus(workers)
    if settings.data.max_bad_samples and not overrides.calls(node, build_train_loader):
        logger.warning("d2dist.data.max_bad_samples has no effect, since batches are not planned.")
    with dataset_errors_explained():
        if not overrides.calls(node, build_detection_train_loader):
            return instantiate(node)
        given = {key: instantiate(value) for key, value in node.items() if key != "_target_"}
        if isinstance(given.get("dataset"), IterableDataset):  # still stock's, behind the guard
            return build_train_loader(**given, split_guard=settings.split_guard)
        if given.get("mapper") is not None:
            given["mapper"] = NamingMapper(given["mapper"])
        with contextlib.suppress(Unplannable):
            warn_of_missing_paths(given["dataset"])
        return build_detection_train_loader(**given)


def build_scheduler(cfg: DictConfig, optimizer: torch.optim.Optimizer) -> Any:
    """An fvcore schedule, as stock takes, or one of torch's own, which needs the optimizer."""
    node = cfg.lr_multiplier
    target = overrides.target_of(node)
    if target and "optimizer" in inspect.signature(target).parameters:
        node.optimizer = optimizer
    return instantiate(node)


def build_model(cfg: DictConfig) -> nn.Module:
    return instantiate(cfg.model).to(cfg.train.device)


def moving_average(cfg: DictConfig, model: nn.Module) -> MovingAverage | None:
    if not OmegaConf.select(cfg, "train.model_ema.enabled"):
        return None
    keys = cfg.train.model_ema
    return MovingAverage(model, keys.get("decay", 0.999), keys.get("device"))


def existing(path: str) -> str:
    """`path`, which is the value of train.init_checkpoint."""
    if path and "://" not in path and not Path(path.partition("?")[0]).is_file():
        raise ConfigError(
            f"train.init_checkpoint={path} does not exist. Correct it, or start from random "
            f"weights with train.init_checkpoint=''."
        )
    return path
