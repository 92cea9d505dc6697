"""What each rank does under `d2dist train`: it trains the run, or evaluates it."""

import argparse
import contextlib
import itertools
import logging
import os
import secrets
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils import comm
from omegaconf import DictConfig

from d2dist import d2compat, rng
from d2dist.checkpoint.resume_point import ResumePoint, find_resume_point, newest_checkpoint
from d2dist.cluster.job import Job
from d2dist.config import nodes, train_settings
from d2dist.config.changes import differences, require_steps
from d2dist.config.loading import load_config
from d2dist.config.preview import Preview
from d2dist.config.values import config_values
from d2dist.distributed import world
from d2dist.errors import CheckpointError, ConfigError, DataError, StoppedEarly
from d2dist.output_dir.filesystem import reading, write_atomically
from d2dist.output_dir.record import Command
from d2dist.output_dir.run_folder import RunFolder
from d2dist.preemption.stopper import Stopper
from d2dist.run.build import Run, build_run
from d2dist.run.requeued_command import keep_as_started, link_the_typed_folder

logger = logging.getLogger(__name__)


def train(args: argparse.Namespace, launched_with: Preview, command: Command) -> None:
    """Train to the end, or until a stop. `args` are those of detectron2's own parser."""
    if comm.is_main_process():
        link_the_typed_folder(args.opts, command)
    if command.is_finished:
        _pass_over(command)
        return
    with Stopper(launched_with.output_dir, launched_with.settings.preemption) as stopper:
        with stopper.at_any_moment():
            texts = dict(command.config_files or {})
            cfg = _load(args, texts)
            command = keep_as_started(cfg, texts, command)
            run = _checked_run(cfg, args, launched_with, stopper, training=True)
            train_settings.warn_of_a_projects_own_rates(cfg, args.config_file)
            _prepare(run, cfg, args, stopper, RunFolder(cfg.train.output_dir, command), texts)
            comm.synchronize()
        try:
            run.trainer.train(run.checkpointer.start_iter, run.loop.max_iter)
        except StoppedEarly:
            return
        except StopIteration:
            raise DataError(
                f"The training data ended at iteration {run.trainer.iter} of {run.loop.max_iter}. "
                f"Make the stream or sampler repeat endlessly, or lower train.max_iter."
            ) from None


def _pass_over(command: Command) -> None:
    """The job's script runs a finished command again, on its way to the one that was stopped."""
    logger.info(
        f"This command finished before its job was requeued. Its run is in {command.folder}."
    )
    if comm.is_main_process():
        with contextlib.suppress(CheckpointError):  # another job has the folder by now
            RunFolder(str(command.folder), command).note_finish()


def evaluate_only(args: argparse.Namespace, launched_with: Preview) -> Any:
    """The scores under `--eval-only`. This takes no lock, so it can run beside the training."""
    stopper = Stopper(launched_with.output_dir, launched_with.settings.preemption)
    with stopper, stopper.at_any_moment():
        texts: dict[str, str] = {}
        cfg = _load(args, texts)
        run = _checked_run(cfg, args, launched_with, stopper, training=False)
        if not run.has_seed:
            cfg.train.seed = -1  # detectron2 takes no None
        folder = cfg.train.output_dir
        weights = _weights_to_evaluate(run, folder, args)
        if (files := d2compat.default_setup(cfg, args, texts)) and "://" not in folder:
            _save_the_evaluations_config(Path(folder), files)
        keys = run.model_settings.average
        average = run.average if keys and keys.use_for_eval_only else None
        saved = {"ema_state": average} if average else {}
        reading(weights, lambda: DetectionCheckpointer(run.model, **saved).load(weights))
        model = average.model if average and average.was_loaded else run.model
        with world.evaluating():
            return run.evaluation.score(model)


def _save_the_evaluations_config(folder: Path, files: dict[str, bytes]) -> None:
    """Under the first name that no other config has."""
    for prefix in itertools.chain(["", "eval_"], map("eval_{}_".format, itertools.count(2))):
        path = folder / f"{prefix}config.yaml"
        if not path.exists() or (prefix and path.read_bytes() == files.get("config.yaml")):
            for name, contents in files.items():
                write_atomically(folder / f"{prefix}{name}", contents)
            return


def _checked_run(
    cfg: DictConfig,
    args: argparse.Namespace,
    launched_with: Preview,
    stopper: Stopper,
    training: bool,
) -> Run:
    run = build_run(cfg)
    for check in run.override_checks(args.opts):
        check()
    stopper.output_dir, stopper.settings = cfg.train.output_dir, run.settings.preemption
    if run.settings.launch != launched_with.settings.launch:
        logger.warning(
            "The d2dist.launch keys in this config could not be read before the ranks started, so "
            "they have no effect. Give them as overrides."
        )
    run.require_datasets(*["train", "val_loss"] * training, "test")
    for check in run.checks(training=training):
        check()
    return run


def _load(args: argparse.Namespace, texts: dict[str, str]) -> DictConfig:
    cfg = load_config(args.config_file, args.opts, texts)
    nodes.require_keys(cfg, "model", "dataloader", "train.device", "train.output_dir")
    return cfg


def _prepare(
    run: Run,
    cfg: DictConfig,
    args: argparse.Namespace,
    stopper: Stopper,
    folder: RunFolder,
    texts: dict[str, str],
) -> None:
    """Find the checkpoint to resume from, build the trainer and its hooks, and load weights."""
    # This comes before default_setup, which would write to a folder that may be refused.
    point = find_resume_point(folder, args.resume, partial(_require_steps, run, cfg))
    if point is not None and point.train_seed is not None:
        run.default_seed(point.train_seed, "from the checkpoint")
    elif not run.has_seed:
        drawn = comm.all_gather(secrets.randbelow(2**31))[0]
        run.default_seed(drawn, "drawn, and the same on all ranks")
    values, files = config_values(cfg), d2compat.default_setup(cfg, args, texts)
    run.count_epochs()
    if run.steps_per_epoch:  # max_iter has changed, and so has all that refers to it
        values = {key: value for key, value in config_values(cfg).items() if key in values}
        files = d2compat.config_files(cfg)

    logging.getLogger("detectron2").info(f"Model:\n{run.model}")
    trainer, checkpointer = run.trainer, run.checkpointer
    if build_loader := run.evaluation.build_val_loss_loader:
        with rng.preserved():
            build_loader()  # or a mistake in it would show only hours from now
    checkpointer.folder, checkpointer.config = folder, values
    checkpointer.files = files
    trainer.register_hooks(run.hooks(stopper))
    checkpointer.continue_from(point, "" if point else run.initial_weights())


def _require_steps(run: Run, cfg: DictConfig, point: ResumePoint) -> None:
    if run.loop.max_epochs is not None:
        return  # max_iter is not known yet. The checkpointer checks again when training begins
    changes = []
    if point.config and not run.settings.resume.allow_changes:
        changes = differences(point.config, config_values(cfg))
        if not run.has_seed:  # the seed will be the checkpoint's
            changes = [each for each in changes if "seed" not in each.key]
    require_steps(point.path, point.steps_done, run.loop.max_iter, changes)


def _weights_to_evaluate(run: Run, folder: str, args: argparse.Namespace) -> str:
    initial = run.model_settings.init_checkpoint
    is_named = initial and any(each.startswith("train.init_checkpoint=") for each in args.opts)
    if args.resume and not is_named:
        if point := newest_checkpoint(folder):
            logger.info(f"Evaluating the newest checkpoint, {point.path}.")
            return str(point.path)
        job = Job.from_env(os.environ)  # once requeued, it may have trained in another folder
        if not initial or (job and job.restarts_in_env):
            raise ConfigError(
                f"{folder} holds no checkpoint to evaluate. Correct train.output_dir, or give "
                f"train.init_checkpoint=FILE."
            )
        logger.warning(f"{folder} holds no checkpoint. Evaluating {initial}.")
    elif not initial:
        logger.warning(
            "No weights are loaded. Add --resume to evaluate the newest checkpoint, or give "
            "train.init_checkpoint=FILE."
        )
    return run.initial_weights(may_have_moved=False)
