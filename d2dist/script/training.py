"""Takes a script's trainer over when it begins to train, however it was built."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from detectron2.utils import comm

from d2dist import d2compat, signals
from d2dist.checkpoint.checkpointer import RunCheckpointer
from d2dist.cluster.detect import detect
from d2dist.config.roles import SEEDS
from d2dist.errors import CheckpointError, LaunchError
from d2dist.hooks.saving import Saver
from d2dist.launcher.log_lines import logging_like_detectron2
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.shapes import padding_of
from d2dist.output_dir.filesystem import write_atomically
from d2dist.run.checks.checker import run_checks
from d2dist.run.checks.classes import heads_of
from d2dist.run.checks.declared import Stage
from d2dist.script import saving
from d2dist.script.checked import ScriptRun
from d2dist.script.configs import Yacs
from d2dist.script.hooks import replace_hooks
from d2dist.script.parts import Loads, Parts
from d2dist.script.spelling import keys_of_heads
from d2dist.script.start import plan_for
from d2dist.script.step import replace_step
from d2dist.start.plan import StartPlan
from d2dist.training.ddp import bare, fix_buckets

logger = logging.getLogger(__name__)


def train(parts: Parts, stocks: Callable, trainer: Any, start_iter: int, max_iter: int) -> None:
    """The replacement of `TrainerBase.train`."""
    trainer.max_iter = max_iter
    if (planned := _take_over(parts, trainer, start_iter)) is None:
        return
    stocks(trainer, planned, max_iter)
    parts.undo.close()
    if parts.stopper and not signals.received():  # the script may go on to other work
        parts.idle.enter_context(parts.stopper.at_any_moment())


def before_train(parts: Parts, stocks: Callable, trainer: Any) -> None:
    """The same for a trainer that has a copy of `train` of its own, which has chosen its start."""
    if _take_over(parts, trainer, trainer.start_iter) != trainer.start_iter:
        raise CheckpointError(
            f"{type(trainer).__name__}'s own loop starts at iteration {trainer.start_iter}, where "
            f"the run does not go on. Have the script call resume_or_load(resume=True)."
        )
    trainer.iter = trainer.start_iter
    stocks(trainer)


def leave_alone(parts: Parts, why: str = "it has a training loop of its own") -> None:
    """Let a script that d2dist cannot take over train as it does under stock, and say so."""
    if parts.has_begun_to_train:
        return
    parts.has_begun_to_train = True
    _require_a_launch()
    parts.idle.close()
    if parts.stopper:
        parts.stopper.close()
    signals.stop_listening()
    for loads in list(parts.checkpointers.values()):
        if loads.finish:
            loads.finish()
    if comm.is_main_process() and (config := parts.config) and config.output_dir:
        for name, contents in config.files.items():
            with contextlib.suppress(OSError):  # the folder may be a URL
                write_atomically(Path(config.output_dir, name), contents)
    parts.early_files.clear()
    logger.warning(
        f"This script gets only the launch and any planned batches, since {why}. It does not get "
        f"the save on a stop, the requeue, an exact resume, the speed-ups or the checks. Give it "
        f"--resume, or a job that SLURM requeues starts from scratch."
    )


def _take_over(parts: Parts, trainer: Any, start_iter: int) -> int | None:
    """Plan, check and load, as `d2dist train` does.

    Returns the iteration to start from, or None if the run has gone on to a later call of `train`.
    """
    savers = [hook.checkpointer for hook in d2compat.hooks_of(trainer) if isinstance(hook, Saver)]
    if any(isinstance(own, RunCheckpointer) for own in savers):  # by the API, or an earlier call
        parts.has_begun_to_train = True
        parts.idle.close()
        return start_iter
    _require_a_launch()
    parts.undo.enter_context(logging_like_detectron2(comm.is_main_process()))  # as a launch does
    parts.note_config_of(trainer)
    checkpointer = hasattr(trainer, "model") and saving.checkpointer_of(parts, trainer)
    if not checkpointer:
        leave_alone(parts, "its trainer has no model or no output folder")
        return start_iter
    parts.has_begun_to_train = True
    loads = parts.checkpointers.get(checkpointer, Loads())
    plan = plan_for(parts, checkpointer, loads.has_resumed, start_iter)
    if plan.checkpoint and plan.checkpoint.steps_done > trainer.max_iter and not plan.changes:
        logger.warning(f"{plan.checkpoint.path} is past this training's {trainer.max_iter} steps.")
        return None
    plan.require_steps(trainer.max_iter)

    is_planned = _fit_the_loader(parts, trainer, plan, start_iter)
    about_its_step = replace_step(parts, trainer)
    fix_buckets(trainer.model, parts.settings.resume.fixed_buckets)

    model = bare(trainer.model)
    run = ScriptRun(parts, plan, trainer, model, 0 if loads.finish else start_iter)
    parts.classes = run.trained_classes
    if isinstance(parts.config, Yacs):
        parts.spelling.keys |= keys_of_heads(heads_of(model), run.values)
    run_checks(run, Stage.CONFIG, Stage.PARTS, Stage.WEIGHTS, training=True)

    saving.take_over(parts, checkpointer, trainer, plan, run.checked)
    replace_hooks(parts, trainer, checkpointer)
    checkpointer.start_iter, loads.finish = start_iter, None
    checkpointer.load_as_planned(None)
    saving.resume_other_loaders(parts, trainer)
    run_checks(run, Stage.READY, training=True)

    if not (plan.checkpoint and plan.checkpoint.command):
        _say_what_it_gets(is_planned, about_its_step)
    comm.synchronize()
    parts.idle.close()
    return checkpointer.start_iter


def _fit_the_loader(parts: Parts, trainer: Any, plan: StartPlan, start_iter: int) -> bool:
    """Tell it what was not known when it was built. Returns whether it is planned."""
    if not isinstance(loader := getattr(trainer, "data_loader", None), PlannedLoader):
        return False
    parts.undo.enter_context(loader)
    if any(change.key in SEEDS and change.new != -1 for change in plan.changes):
        loader.seed_was_drawn = False
    if parts.is_unchanged:  # a `DefaultTrainer`'s plans stay those of its earlier releases
        loader.pad_as(padding_of(bare(trainer.model)))
    if not plan.checkpoint:
        loader.load_state_dict({"step": start_iter})
    return True


def _require_a_launch() -> None:
    if not dist.is_initialized() and (tasks := detect(os.environ).world_size) > 1:
        raise LaunchError(
            f"This is one of {tasks} tasks, but the script trains without detectron2's `launch`, "
            f"so each would train alone, in one folder. Have it call launch(main, 1), or start one "
            f"task."
        )


def _say_what_it_gets(is_planned: bool, about_its_step: str | None) -> None:
    gets = ["the launch", "the checks", "the save on a stop", "the requeue"]
    gets += ["planned batches", "an exact resume"] * is_planned
    gets += ["micro-batches", "the speed-ups"] * (not about_its_step)
    logger.info(f"This script gets {', '.join(gets)} and the fast scoring of COCO and LVIS.")
    if about_its_step:
        logger.info(about_its_step)
    if not is_planned:
        logger.warning(
            "Its batches are not planned, so a resume reads past the earlier ones, and is not "
            "exact. d2dist plans a loader that the trainer gets straight from "
            "build_detection_train_loader, unless a line above says why not."
        )
