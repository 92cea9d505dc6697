"""Evaluation by a config: during training, and alone under `--eval-only`."""

import argparse
import logging
from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import instantiate
from detectron2.evaluation import inference_on_dataset, print_csv_format
from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf
from torch import nn

from d2dist import d2compat
from d2dist.checkpoint.resume_point import newest_checkpoint
from d2dist.checkpoint.storage import reading, write_atomically
from d2dist.cli.parts import build_model, existing, moving_average
from d2dist.distributed import world
from d2dist.errors import ConfigError
from d2dist.loader.catalog import dataset_errors_explained

logger = logging.getLogger(__name__)


def evaluate(cfg: DictConfig, model: nn.Module) -> Any:
    if "evaluator" not in cfg.dataloader:
        return None
    with dataset_errors_explained():
        loader, evaluator = instantiate(cfg.dataloader.test), instantiate(cfg.dataloader.evaluator)
    home = next(model.parameters()).device  # a moving average may live on the CPU
    results = inference_on_dataset(model.to(cfg.train.device), loader, evaluator)
    model.to(home)
    print_csv_format(results)
    return results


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
