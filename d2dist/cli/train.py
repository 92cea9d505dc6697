"""Train or evaluate a LazyConfig. It takes every flag of detectron2's lazyconfig_train_net.py."""

import argparse
import logging
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from detectron2.engine import IterationTimer, LRScheduler
from detectron2.utils import comm
from omegaconf import DictConfig

from d2dist import d2compat, rng
from d2dist.batching.micro_batches import require_workable
from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.checkpoint.resume_point import ResumePoint, find_resume_point
from d2dist.cli import launching
from d2dist.config import overrides
from d2dist.config.changes import Change, config_values, differences, require_steps
from d2dist.config.loading import Preview, find_config, load_config, peek, preview
from d2dist.distributed import identity
from d2dist.errors import DataError, StoppedEarly, require_even_split, require_int
from d2dist.hooks.bundle import training_hooks
from d2dist.hooks.writers import Epochs
from d2dist.launcher import devices
from d2dist.loader.build import build_train_loader
from d2dist.loader.shapes import padding_of
from d2dist.output_dir.previous import relocated
from d2dist.preemption.stopper import Stopper
from d2dist.run import config_hooks as extras
from d2dist.run.build import (
    apply_max_epochs,
    build_loader,
    build_model,
    build_optimizer,
    build_scheduler,
    check_training_keys,
    existing,
    moving_average,
)
from d2dist.run.requeued_config import keep_starting_values
from d2dist.run.test_sets import (
    evaluate_in_training,
    evaluate_only,
    named_test_sets,
    val_loss_loader,
)
from d2dist.settings import Settings, read_settings
from d2dist.training.ddp import create_ddp_model
from d2dist.training.trainer import Trainer

logger = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> None:
    args = launching.parser("d2dist train", __doc__).parse_args(argv)
    args.config_file = find_config(args.config_file)
    launching.launch_by_config(_run_rank, args, peek(args.config_file, args.opts))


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
        except StoppedEarly:
            pass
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
    named_test_sets(cfg)
    overrides.warn_of_unread_keys(cfg)
    return cfg, settings, files


def _prepare(
    cfg: DictConfig, settings: Settings, args: argparse.Namespace, stopper: Stopper
) -> tuple[Trainer, Checkpointer]:
    check_training_keys(cfg)
    overrides.warn_of_a_projects_own_rates(cfg, args.config_file)
    amp = overrides.amp_options(cfg)
    overrides.wire_loader(cfg, settings)
    _check_batch_size(cfg.dataloader.train, settings.step.micro_batch_size)
    # Before default_setup, which would write to a folder that may be refused.
    point = find_resume_point(cfg.train.output_dir, args.resume, partial(_check, cfg, settings))
    _settle_seed(cfg, point)
    values, files = config_values(cfg), d2compat.setup_without_saving(cfg, args)

    generators, steps_per_epoch = rng.capture(), None
    model, loader = _model_and_loader(cfg, settings)
    if overrides.optional(cfg, "train.max_epochs") is not None:
        steps_per_epoch, before = apply_max_epochs(cfg, loader), values
        values = {key: value for key, value in config_values(cfg).items() if key in values}
        files = d2compat.config_files(cfg)
        if any(map(_follows_max_iter, differences(before, values))):
            rng.restore(generators)
            model, loader = _model_and_loader(cfg, settings)
    logging.getLogger("detectron2").info(f"Model:\n{model}")
    if (node := overrides.optional(cfg, "dataloader.val_loss")) is not None:
        with rng.preserved():
            val_loss_loader(node)  # or a mistake in it would show only hours from now
    optimizer = build_optimizer(cfg, model)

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
        lambda: evaluate_in_training(cfg, model, average),
        max_iter=cfg.train.max_iter,
        eval_period=cfg.train.eval_period,
        log_period=cfg.train.log_period,
        stopper=stopper,
        optimize_jit=settings.resume.optimize_jit,
        **{k: v for k, v in cfg.train.checkpointer.items() if k != "max_iter"},
    )
    own_hooks.find(Epochs).steps_per_epoch = steps_per_epoch
    extras.add_to(own_hooks, cfg, model=model, optimizer=optimizer, checkpointer=checkpointer)
    scheduler = LRScheduler(scheduler=build_scheduler(cfg, optimizer))
    trainer.register_hooks([IterationTimer(), average and average.hook, scheduler, *own_hooks])
    initial = "" if point else cfg.train.get("init_checkpoint") or ""
    checkpointer.continue_from(point, existing(relocated(initial, checkpointer.folder.path)))
    return trainer, checkpointer


def _model_and_loader(cfg: DictConfig, settings: Settings) -> tuple[torch.nn.Module, Any]:
    model = build_model(cfg)
    overrides.wire_padding(cfg, padding_of(model))
    return model, build_loader(cfg, settings)


def _follows_max_iter(change: Change) -> bool:
    """Whether something that is built by now refers to it."""
    return change.key.startswith(("model.", "dataloader.train."))


def _check(cfg: DictConfig, settings: Settings, point: ResumePoint) -> None:
    if overrides.optional(cfg, "train.max_epochs") is not None:
        return  # max_iter is not known yet. The checkpointer checks again when training begins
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
