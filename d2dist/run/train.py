"""What each rank does under `d2dist train`."""

import argparse
import contextlib
import logging
import os
import secrets
from collections.abc import Sequence
from functools import partial

from detectron2.utils import comm
from omegaconf import DictConfig

from d2dist import d2compat, rng
from d2dist.checkpoint.format import Recipe
from d2dist.checkpoint.resume_point import ResumePoint, find_resume_point
from d2dist.config import nodes, train_settings
from d2dist.config.changes import differences, require_steps
from d2dist.config.loading import load_config
from d2dist.config.preview import Preview
from d2dist.config.values import config_values
from d2dist.distributed import world
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import CheckpointError, DataError, StoppedEarly
from d2dist.evaluation.rehearsal import rehearse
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
            cfg = load_config(args.config_file, args.opts, texts)
            nodes.require_keys(cfg, "model", "dataloader", "train.device", "train.output_dir")
            command = keep_as_started(cfg, texts, command)
            run, stopper.output_dir = build_run(cfg), cfg.train.output_dir
            check_run(run, args.opts, launched_with, stopper, training=True)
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


def check_run(
    run: Run, typed: Sequence[str], launched_with: Preview, stopper: Stopper, *, training: bool
) -> None:
    for check in run.override_checks(typed):
        check()
    stopper.settings = run.settings.preemption
    if run.settings.launch != launched_with.settings.launch:
        logger.warning(
            "The d2dist.launch keys in this config could not be read before the ranks started, so "
            "they have no effect. Give them as overrides."
        )
    run.require_datasets(*["train", "val_loss"] * training, "test")
    for check in run.checks(training=training):
        check()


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
        run.default_seed(
            on_main_rank(lambda: _draw_seed(folder)), "drawn, and the same on all ranks"
        )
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
    checkpointer.files, checkpointer.classes = files, run.trained_classes
    path = args.config_file if "://" in args.config_file else os.path.abspath(args.config_file)
    checkpointer.recipe = Recipe(
        config_file=path, files=texts, overrides=args.opts, directory=os.getcwd()
    )
    trainer.register_hooks(run.hooks(stopper))
    checkpointer.continue_from(point, "" if point else run.initial_weights(), args.resume)
    if not (point and point.config) or checkpointer.has_other_test_settings:
        with world.evaluating():
            for each in run.evaluation.test_sets:
                rehearse(run.model, each)


def _draw_seed(folder: RunFolder) -> int:
    """A command that is requeued before its first checkpoint keeps the seed that it drew."""
    earlier = (folder.is_requeued_here() and folder.config_before_the_requeue()) or {}
    return seed if type(seed := earlier.get("train.seed")) is int else secrets.randbelow(2**31)


def _require_steps(run: Run, cfg: DictConfig, point: ResumePoint) -> None:
    if run.loop.max_epochs is not None:
        return  # max_iter is not known yet. The checkpointer checks again when training begins
    changes = []
    if point.config and not run.settings.resume.allow_changes:
        changes = differences(point.config, config_values(cfg))
        if not run.has_seed:  # the seed will be the checkpoint's
            changes = [each for each in changes if "seed" not in each.key]
    require_steps(point.path, point.steps_done, run.loop.max_iter, changes)
