"""Gathers what `plan_start` needs, for `d2dist train`, `doctor` and scripts alike."""

import logging
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf

from d2dist.checkpoint.resume_point import newest_complete, require_visible
from d2dist.config import overrides
from d2dist.config.changes import Values, places_in_the_output_dir
from d2dist.config.secrets import concealed
from d2dist.config.train_settings import given_seed
from d2dist.config.values import config_values, keys_following
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.output_dir import code_copy
from d2dist.output_dir.record import Command
from d2dist.output_dir.run_folder import RunFolder
from d2dist.settings import read_settings
from d2dist.start.history import History
from d2dist.start.plan import Experiment, Mode, ResumePoint, StartPlan, plan_start
from d2dist.user_code import Code

logger = logging.getLogger(__name__)

_WHY = "as when this command started"


def describe_config(
    cfg: DictConfig, config_file: str, typed: Sequence[str], variables: Mapping[str, str] = {}
) -> dict[str, Any]:
    """`decide`'s arguments for a LazyConfig, which has read those `variables` as it loaded."""
    open_keys = []
    max_iter = OmegaConf.select(cfg, "train.max_iter")
    if given_seed(cfg) is None:
        open_keys += keys_following(cfg, "train.seed")
    if OmegaConf.select(cfg, "train.max_epochs") is not None:
        max_iter, open_keys = None, open_keys + keys_following(cfg, "train.max_iter")
    return {
        "output_dir": OmegaConf.select(cfg, "train.output_dir"),
        "command": Command(
            config_file=absolute(config_file),
            overrides=list(typed),
            environment=concealed("environment", sorted(variables.items()))["digest"],
            config=config_values(cfg),
            seed_keys=keys_following(cfg, "train.seed", exactly=True),
        ),
        "allow_changes": read_settings(cfg).resume.allow_changes,
        "max_iter": max_iter if type(max_iter) is int else None,
        "open_keys": open_keys,
    }


def absolute(config_file: str) -> str:
    return config_file if "://" in config_file else os.path.abspath(config_file)


def decide(
    output_dir: str,
    command: Command,
    code: Code,
    resume: bool,
    *,
    claims: bool = True,
    **asked: Any,
) -> StartPlan:
    """The main rank's plan, on every rank. `asked` are further fields of `Experiment`.

    If it `claims`, the plan's folder is locked against other runs, but nothing in it changes.
    """

    def plan() -> StartPlan:
        job, folder = RunFolder(output_dir).job if claims else None, Path(output_dir).resolve()
        command.job, command.ranks = job.attempt if job else None, comm.get_world_size()
        command.directory = command.directory or os.getcwd()
        command.sources = code_copy.entries_of(code.sources())
        experiment = Experiment(folder, command, secrets.randbelow(2**31), **asked)
        return plan_start(History.read(job, folder), experiment, resume, newest_in)

    def newest_in(place: Path, mode: Mode) -> ResumePoint | None:
        # As it was typed, since nodes may reach one folder by a relative path alone.
        folder = RunFolder(output_dir if place == Path(output_dir).resolve() else place)
        if claims:
            folder.claim()
        is_requeued = mode is Mode.REQUEUE
        point = None if mode is Mode.FRESH else newest_complete(folder, only_its_own=is_requeued)
        if not (point or is_requeued) and folder.is_used():
            logger.warning(
                f"This run starts at iteration 0, but {folder.path} holds an earlier run's files. "
                f"They will move to previous-N/ there when training begins."
                + (" To continue that run, end this one now and add --resume." * (not resume))
            )
        return point

    decided = on_main_rank(plan)
    require_visible(decided.checkpoint)
    return decided


def apply_to_config(cfg: DictConfig, plan: StartPlan) -> None:
    """Give `cfg` the plan's folder and seed, and the values that a requeue puts back."""
    own: Values = config_values(cfg)
    for change in plan.undone:
        if own.get(change.key) == change.new:  # or else it depends on the rank
            overrides.change(cfg, change.key, change.old, _WHY)
    if Path(cfg.train.output_dir).resolve() != plan.folder:
        for key, rest in ({"train.output_dir": ""} | places_in_the_output_dir(own)).items():
            overrides.change(cfg, key, f"{plan.folder}{rest}", _WHY)
    if given_seed(cfg) is None:
        why = "from the checkpoint" if plan.checkpoint else "drawn, and the same on all ranks"
        overrides.change(cfg, "train.seed", plan.seed, why)
