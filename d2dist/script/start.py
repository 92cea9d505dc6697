"""Turns what a script has done before its training into a question for `plan_start`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from d2dist.config.changes import Values
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import CheckpointError
from d2dist.output_dir.record import Command
from d2dist.run.start import decide
from d2dist.script.parts import Parts
from d2dist.start.plan import Mode, StartPlan
from d2dist.user_code import is_the_users

logger = logging.getLogger(__name__)


def plan_for(parts: Parts, checkpointer: Any, has_resumed: bool, start_iter: int) -> StartPlan:
    """Every rank must call this. `checkpointer` and the config get the plan's folder.

    A script asks for a resume by `--resume`, by loading its last checkpoint, or by its start.
    """
    script, values, folder = parts.script, parts.values, checkpointer.save_dir
    command = Command(
        overrides=_overrides(script.command_line, values),
        script=script.command_line if is_the_users(script.path) or parts.is_unchanged else None,
        directory=script.directory,
        config=values or None,
    )
    has_resumed, start_iter = on_main_rank(lambda: (has_resumed, start_iter))
    is_typed = "--resume" in script.words and Path(folder).resolve() not in parts.folders
    resume = is_typed or ((has_resumed or start_iter > 0) and not parts.resumes_for_its_job)
    allowed = parts.settings.resume.allow_changes
    plan = decide(folder, command, script.code, resume, allow_changes=allowed)
    if has_resumed and not plan.checkpoint:
        raise CheckpointError(
            f"The script has loaded a checkpoint in {folder} that is not of this job's run. Add "
            f"--resume to go on from it, or give another train.output_dir."
        )
    if on_main_rank(lambda: plan.folder != Path(folder).resolve()):
        logger.warning(f"This command goes on in {plan.folder}. {folder} gets only its logs.")
        checkpointer.save_dir = str(plan.folder)
        if parts.config:
            parts.config.redirect_output(checkpointer.save_dir)
    has_chosen_another = plan.checkpoint and start_iter not in (0, plan.checkpoint.steps_done)
    if has_chosen_another and not has_resumed and plan.mode is Mode.RESUME:
        return replace(plan, checkpoint=None, changes=())
    return plan


def _overrides(words: Sequence[str], values: Values) -> list[str]:
    """The words, with each of yacs's pairs as `KEY=VALUE`."""
    joined: list[str] = []
    for word in words:
        joined.append(f"{joined.pop()}={word}" if joined and joined[-1] in values else word)
    return joined
