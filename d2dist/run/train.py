"""What each rank does under `d2dist train`: load the config, plan, build, check and train."""

import argparse
import contextlib
import logging
from pathlib import Path

from detectron2.utils import comm
from omegaconf import DictConfig

from d2dist import d2compat
from d2dist.compat import noting_the_environment
from d2dist.config import nodes, overrides
from d2dist.config.loading import load_config, typed_keys
from d2dist.config.preview import Preview
from d2dist.config.unread import require_effects
from d2dist.errors import StoppedEarly
from d2dist.output_dir import job_notes
from d2dist.output_dir.run_folder import RunFolder
from d2dist.preemption.stopper import Stopper
from d2dist.run import start
from d2dist.run.build import Run, build_run
from d2dist.run.checks.checker import run_checks
from d2dist.run.checks.declared import Stage
from d2dist.start.plan import Mode, StartPlan
from d2dist.user_code import Code

logger = logging.getLogger(__name__)


def train(args: argparse.Namespace, launched_with: Preview, code: Code) -> None:
    """Train to the end, or until a stop. `args` are those of detectron2's own parser."""
    with Stopper(launched_with.settings.preemption) as stopper, code.importing():
        with stopper.at_any_moment():
            with noting_the_environment() as variables:
                cfg = load_config(args.config_file, args.opts, code.config_texts)
            plan = _plan(cfg, args, code, variables)
            if plan.mode is Mode.FINISHED:
                logger.info(f"This command finished before its job was requeued, in {plan.folder}.")
                return
            run = build_run(cfg, plan, code=code)
            check_run(run, launched_with, stopper, training=True)
            d2compat.default_setup(cfg, args, code.config_texts)
            _prepare(run, stopper)
            comm.synchronize()
        with contextlib.suppress(StoppedEarly):
            run.trainer.train(run.checkpointer.start_iter, run.loop.max_iter)


def _plan(
    cfg: DictConfig, args: argparse.Namespace, code: Code, variables: dict[str, str]
) -> StartPlan:
    nodes.require_keys(cfg, "model", "dataloader", "train.device", "train.output_dir")
    overrides.adapt_to_cpu(cfg)
    require_effects(cfg, typed_keys(args.opts))
    asked = start.describe_config(cfg, args.config_file, args.opts, variables)
    plan = start.decide(code=code, resume=args.resume, **asked)
    if comm.is_main_process() and (job := RunFolder(plan.folder).job):
        job_notes.note_command(job, plan.folder, plan.command.id)
        if "train.output_dir" in typed_keys(args.opts):
            _link(Path(cfg.train.output_dir), plan.folder)
    return plan


def _link(typed: Path, folder: Path) -> None:
    """Have a new dated name lead to the run, for the rest of the job's script."""
    if typed.resolve() != folder:
        with contextlib.suppress(OSError):  # the script has put files of its own there
            typed.parent.mkdir(parents=True, exist_ok=True)
            if typed.is_dir():
                typed.rmdir()
            typed.symlink_to(folder)
            logger.info(f"{typed} is now a link to {folder}, where this command started.")


def check_run(run: Run, launched_with: Preview, stopper: Stopper, *, training: bool) -> None:
    stopper.settings = run.settings.preemption
    if run.settings.launch != launched_with.settings.launch:
        logger.warning(
            "The d2dist.launch keys in this config could not be read before the ranks started, so "
            "they have no effect. Give them as overrides."
        )
    run_checks(run, Stage.CONFIG, training=training)


def _prepare(run: Run, stopper: Stopper) -> None:
    """Build the trainer and its hooks, and load the weights, with the checks of each stage."""
    run_checks(run, Stage.PARTS, training=True)
    logging.getLogger("detectron2").info(f"Model:\n{run.model}")
    run.trainer.register_hooks(run.hooks(stopper))
    run_checks(run, Stage.WEIGHTS, training=True)
    run.checkpointer.load_as_planned(None)
    run_checks(run, Stage.READY, training=True)
