"""Train or evaluate a LazyConfig. It takes every flag of detectron2's lazyconfig_train_net.py."""

import argparse
import contextlib
import inspect
import logging
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.data import build_detection_train_loader
from detectron2.engine import IterationTimer, LRScheduler
from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf
from torch.utils.data import IterableDataset

from d2dist import d2compat
from d2dist.batching.micro_batches import require_workable
from d2dist.checkpoint.changes import config_values, differences, require_steps
from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.checkpoint.previous import relocated
from d2dist.checkpoint.resume_point import ResumePoint, find_resume_point
from d2dist.cli.evaluate import evaluate, evaluate_only
from d2dist.cli.launching import launch_by_config
from d2dist.cli.parts import build_model, existing, moving_average
from d2dist.distributed import identity
from d2dist.errors import DataError, require_even_split, require_int
from d2dist.launcher import devices
from d2dist.loader.build import build_train_loader, warn_of_few_cpus
from d2dist.loader.catalog import dataset_errors_explained
from d2dist.loader.inspection import Unplannable, warn_of_missing_paths
from d2dist.loader.shapes import padding_of
from d2dist.loader.unplanned import NamingMapper
from d2dist.preemption.stopper import Stopper
from d2dist.settings import Settings, read_settings
from d2dist.training import overrides
from d2dist.training.config_file import Preview, load_config, preview
from d2dist.training.ddp import create_ddp_model
from d2dist.training.hooks import training_hooks
from d2dist.training.moving_average import clip_gradients
from d2dist.training.requeued_config import keep_starting_values
from d2dist.training.step import Trainer

logger = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> None:
    launch_by_config(_run_rank, "d2dist train", __doc__, argv, needs_config=True)


def _run_rank(args: argparse.Namespace, launched_with: Preview) -> None:
    with Stopper(launched_with.output_dir, launched_with.settings.preemption) as stopper:
        with stopper.at_any_moment():
            cfg, settings, files = _load(args, launched_with)
            stopper.output_dir, stopper.settings = cfg.train.output_dir, settings.preemption
            if args.eval_only:
                evaluate_only(cfg, args)
                return
            trainer, checkpointer = _prepare(cfg, settings, args, stopper)
            checkpointer.files = {**checkpointer.files, **files}
            comm.synchronize()
        try:
            trainer.train(checkpointer.start_iter, cfg.train.max_iter)
        except StopIteration:
            raise DataError(
                f"The training data ended at iteration {trainer.iter} of {cfg.train.max_iter}. "
                f"Make the stream or sampler repeat endlessly, or lower train.max_iter."
            ) from None


def _load(args: argparse.Namespace, launched_with: Preview) -> tuple[DictConfig, Settings, dict]:
    """The config, d2dist's settings in it, and the files that record it for a requeue."""
    d2compat.silence_iopath()
    cfg = load_config(args.config_file, args.opts)
    overrides.require_keys(cfg, "model", "dataloader", "train.device", "train.output_dir")
    files = {} if args.eval_only else keep_starting_values(cfg, [args.config_file, *args.opts])
    settings = read_settings(cfg)
    if preview(cfg).settings.launch != launched_with.settings.launch:
        logger.warning(
            "The d2dist.launch keys in this config could not be read before the ranks started, so "
            "they have no effect. Give them as overrides."
        )
    if torch.device(cfg.train.device).type == "cuda":
        devices.require_gpu(cfg.train.device)
        if cfg.train.device != "cuda" and identity.is_distributed():
            overrides.change(cfg, "train.device", "cuda", "each rank has a GPU of its own")
    else:
        overrides.adapt_to_cpu(cfg)
    overrides.check_datasets(cfg, training=not args.eval_only)
    overrides.warn_of_unread_keys(cfg)
    return cfg, settings, files


def _prepare(
    cfg: DictConfig, settings: Settings, args: argparse.Namespace, stopper: Stopper
) -> tuple[Trainer, Checkpointer]:
    needed = "train.max_iter", "train.eval_period", "train.log_period", "train.checkpointer.period"
    overrides.require_keys(cfg, "dataloader.train", "optimizer", "lr_multiplier", *needed)
    require_int("train.max_iter", cfg.train.max_iter, 0)
    require_int("train.log_period", cfg.train.log_period, 1)
    amp = overrides.amp_options(cfg)
    overrides.wire_loader(cfg, settings)
    _check_batch_size(cfg.dataloader.train, settings.step.micro_batch_size)
    # Before default_setup, which would write to a folder that may be refused.
    point = find_resume_point(cfg.train.output_dir, args.resume, partial(_check, cfg, settings))
    _settle_seed(cfg, point)
    values, files = config_values(cfg), d2compat.setup_without_saving(cfg, args)

    model = build_model(cfg)
    logging.getLogger("detectron2").info(f"Model:\n{model}")
    overrides.wire_padding(cfg, padding_of(model))
    cfg.optimizer.params.model = model
    optimizer = instantiate(cfg.optimizer)
    if OmegaConf.select(cfg, "train.clip_grad.enabled"):
        clip_gradients(optimizer, **cfg.train.clip_grad.params)
    loader = _build_loader(cfg, settings)

    options = cfg.train.get("ddp", {})
    ddp = create_ddp_model(model, fixed_buckets=settings.resume.fixed_buckets, **options)
    trainer = Trainer(
        ddp, loader, optimizer, **amp, micro_batch_size=settings.step.micro_batch_size
    )
    average = moving_average(cfg, model)
    checkpointer = Checkpointer(
        model,
        cfg.train.output_dir,
        trainer=trainer,
        allow_changes=settings.resume.allow_changes,
        train_seed=cfg.train.seed,
        **({"ema_state": average} if average else {}),
    )
    checkpointer.config, checkpointer.apply_new_lr = values, settings.resume.apply_new_lr
    if not point or point.steps_done < cfg.train.max_iter:  # or config.yaml would be untrue
        checkpointer.files = files
    own_hooks = training_hooks(
        checkpointer,
        lambda: evaluate(cfg, average.model if average else model),
        max_iter=cfg.train.max_iter,
        eval_period=cfg.train.eval_period,
        log_period=cfg.train.log_period,
        stopper=stopper,
        optimize_jit=settings.resume.optimize_jit,
        **{k: v for k, v in cfg.train.checkpointer.items() if k != "max_iter"},
    )
    scheduler = LRScheduler(scheduler=_build_scheduler(cfg, optimizer))
    trainer.register_hooks([IterationTimer(), average and average.hook, scheduler, *own_hooks])
    initial = "" if point else cfg.train.get("init_checkpoint") or ""
    checkpointer.continue_from(point, existing(relocated(initial, checkpointer.folder.path)))
    return trainer, checkpointer


def _check(cfg: DictConfig, settings: Settings, point: ResumePoint) -> None:
    changes = []
    if point.config and not settings.resume.allow_changes:
        changes = differences(point.config, config_values(cfg))
        if not _has_seed(cfg):  # it will be the checkpoint's
            changes = [each for each in changes if "seed" not in each.key]
    require_steps(point.path, point.steps_done, cfg.train.max_iter, changes)


def _check_batch_size(node: DictConfig, micro_batch_size: int | str) -> None:
    """Before the model and the dataset are loaded. Only d2dist's loader deals unevenly."""
    if total := node.get("total_batch_size"):
        batch_size, ranks = require_int("total_batch_size", total, 1), comm.get_world_size()
        if not overrides.calls(node, build_train_loader):
            batch_size, ranks = require_even_split(batch_size, ranks), 1
        size = micro_batch_size if isinstance(micro_batch_size, int) else None
        require_workable(size, batch_size, ranks)


def _has_seed(cfg: DictConfig) -> bool:
    seed = cfg.train.get("seed")
    return seed not in (None, "None") and require_int("train.seed", seed, -1, 2**32 - 2**16) >= 0


def _settle_seed(cfg: DictConfig, point: ResumePoint | None) -> None:
    if _has_seed(cfg):
        return
    if point is not None and point.train_seed is not None:
        overrides.change(cfg, "train.seed", point.train_seed, "from the checkpoint")
    else:
        drawn = comm.all_gather(secrets.randbelow(2**31))[0]
        overrides.change(cfg, "train.seed", drawn, "drawn, and the same on all ranks")


def _build_loader(cfg: DictConfig, settings: Settings) -> Any:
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


def _build_scheduler(cfg: DictConfig, optimizer: torch.optim.Optimizer) -> Any:
    """An fvcore schedule, as stock takes, or one of torch's own, which needs the optimizer."""
    node = cfg.lr_multiplier
    target = overrides.target_of(node)
    if target and "optimizer" in inspect.signature(target).parameters:
        node.optimizer = optimizer
    return instantiate(node)
