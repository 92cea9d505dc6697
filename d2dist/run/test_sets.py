"""Evaluation by a config: during training, and alone under `--eval-only`."""

import argparse
import copy
import logging
import os
from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import instantiate
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from detectron2.evaluation import inference_on_dataset, print_csv_format
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from omegaconf import DictConfig, OmegaConf
from torch import nn

from d2dist import d2compat, rng
from d2dist.checkpoint.resume_point import newest_checkpoint
from d2dist.config import overrides
from d2dist.distributed import world
from d2dist.errors import ConfigError
from d2dist.evaluation.val_loss import mean_losses
from d2dist.loader.build import build_train_loader
from d2dist.loader.catalog import dataset_errors_explained
from d2dist.loader.unplanned import NamingMapper
from d2dist.output_dir.filesystem import reading, write_atomically
from d2dist.run.build import build_model, existing, moving_average
from d2dist.training.moving_average import MovingAverage

logger = logging.getLogger(__name__)

_WITHOUT_AVERAGE = "no_ema"


def named_test_sets(cfg: DictConfig) -> dict[str, tuple[Any, Any]]:
    """Each one's loader and evaluator in the config. A lone one has the empty name."""
    if "evaluator" not in cfg.dataloader:
        return {}
    overrides.require_keys(cfg, "dataloader.test")
    loaders, evaluators = nodes = cfg.dataloader.test, cfg.dataloader.evaluator
    names = [[*map(str, each)] if _is_named(each) else None for each in nodes]
    if names == [None, None]:
        return {"": nodes}
    if None in names or set(names[0] or ()) != set(names[1] or ()):
        raise ConfigError(
            f"dataloader.test and dataloader.evaluator need the same keys, but they have "
            f"{names[0] or 'none'} and {names[1] or 'none'}."
        )
    return {str(name): (loaders[name], evaluators[name]) for name in loaders}


def _is_named(node: Any) -> bool:
    return isinstance(node, DictConfig) and "_target_" not in node


def build_test_loader(node: Any) -> Any:
    """A train loader's node gives one pass over its dataset."""
    with dataset_errors_explained():
        if overrides.target_of(node) in (build_detection_train_loader, build_train_loader):
            keys = [
                key for key in node if key in ("dataset", "mapper", "num_workers", "collate_fn")
            ]
        elif overrides.calls(node, build_detection_test_loader):
            keys = [key for key in node if key != "_target_"]
        else:
            return instantiate(node)
        given = {str(key): instantiate(node[key]) for key in keys}
    if given.get("mapper") is not None:
        given["mapper"] = NamingMapper(given["mapper"])
    return build_detection_test_loader(**given)


def build_evaluator(cfg: DictConfig, name: str, subfolder: str = "") -> Any:
    """A named test set's has a folder of its own, unless the config gives it one."""

    def folders_in(node: Any) -> list[DictConfig]:
        calls = [each for _, each in overrides.walk(node, "evaluator") if overrides.target_of(each)]
        return [each for each in calls if _takes_a_folder(each)]

    sets = named_test_sets(cfg)
    others = [each for key in sets.keys() - {name} for each in folders_in(sets[key][1])]
    node = copy.deepcopy(sets[name][1])
    for call in folders_in(node):
        folder = call.get("output_dir")
        if name and not folder:
            folder = os.path.join(cfg.train.output_dir, "inference", name)
        elif folder and any(each.get("output_dir") == folder for each in others):
            folder = os.path.join(folder, name)
        if folder:
            call.output_dir = os.path.join(folder, subfolder) if subfolder else folder
    with dataset_errors_explained():
        return instantiate(node)


def _takes_a_folder(call: DictConfig) -> bool:
    return "output_dir" in (*call, *overrides.parameters_of(overrides.target_of(call)))


def evaluate(cfg: DictConfig, model: nn.Module, subfolder: str = "") -> Any:
    results, home = {}, next(model.parameters()).device  # a moving average may live on the CPU
    for name, (node, _) in named_test_sets(cfg).items():
        loader, evaluator = build_test_loader(node), build_evaluator(cfg, name, subfolder)
        results[name] = inference_on_dataset(model.to(cfg.train.device), loader, evaluator)
        if name or subfolder:
            logger.info(f"Results of {'/'.join(filter(None, [subfolder, name]))}:")
        print_csv_format(results[name])
    model.to(home)
    return results.get("", results or None)


def evaluate_in_training(cfg: DictConfig, model: nn.Module, average: MovingAverage | None) -> dict:
    """With a moving average, the usual names are its scores."""
    results = {}
    if average:
        results[_WITHOUT_AVERAGE] = evaluate(cfg, model, _WITHOUT_AVERAGE) or {}
    results |= evaluate(cfg, average.model if average else model) or {}
    if (node := overrides.optional(cfg, "dataloader.val_loss")) is not None:
        with rng.preserved():
            rng.seed_all(0)
            loader = val_loss_loader(node)
        losses = mean_losses(model, loader, get_event_storage().iter)
        logger.info("  ".join(f"{name}: {value:.4g}" for name, value in losses.items()))
        results |= losses
    return results


def val_loss_loader(node: Any) -> Any:
    if isinstance(node, DictConfig) and OmegaConf.select(node, "mapper.is_train") is False:
        raise ConfigError(
            "dataloader.val_loss.mapper drops the annotations, which a loss needs. Set its "
            "is_train=True."
        )
    loader = build_test_loader(node)
    try:
        len(loader)
    except TypeError:
        raise ConfigError(
            "dataloader.val_loss must have an end. Build it with build_detection_test_loader, "
            "and a mapper that keeps the annotations."
        ) from None
    return loader


def evaluate_only(cfg: DictConfig, args: argparse.Namespace) -> None:
    """It takes no lock, so it can run beside the training."""
    weights, folder = _weights(cfg, args), Path(cfg.train.output_dir or "")
    files = d2compat.setup_without_saving(cfg, args)
    if cfg.train.output_dir and "://" not in cfg.train.output_dir:
        prefix = "eval_" if (folder / "config.yaml").exists() else ""
        for name, contents in files.items():
            write_atomically(folder / f"{prefix}{name}", contents)
    model = build_model(cfg)
    average = None
    if OmegaConf.select(cfg, "train.model_ema.use_ema_weights_for_eval_only"):
        average = moving_average(cfg, model)
    saved = {"ema_state": average} if average else {}
    reading(weights, lambda: DetectionCheckpointer(model, **saved).load(weights))
    with world.evaluating():
        results = evaluate(cfg, average.model if average and average.was_loaded else model)
    if comm.is_main_process():
        print(results)


def _weights(cfg: DictConfig, args: argparse.Namespace) -> str:
    initial = cfg.train.get("init_checkpoint")
    is_named = initial and any(each.startswith("train.init_checkpoint=") for each in args.opts)
    if args.resume and not is_named:
        if point := newest_checkpoint(cfg.train.output_dir):
            logger.info(f"Evaluating the newest checkpoint, {point.path}.")
            return str(point.path)
        if not initial:
            raise ConfigError(
                f"{cfg.train.output_dir} holds no checkpoint to evaluate. Correct "
                f"train.output_dir, or give train.init_checkpoint=FILE."
            )
        logger.warning(f"{cfg.train.output_dir} holds no checkpoint. Evaluating {initial}.")
    elif not initial:
        logger.warning(
            "No weights are loaded. Add --resume to evaluate the newest checkpoint, or give "
            "train.init_checkpoint=FILE."
        )
    return existing(initial or "")
