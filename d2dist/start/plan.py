"""`plan_start`: whether a command starts a run, goes on with one, or has nothing left to do.

Nothing here reads a file, a clock or the environment.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from d2dist.config.changes import (
    UNSET,
    Change,
    Values,
    differences,
    has_new_source,
    listed,
    with_role,
)
from d2dist.config.roles import INITIAL_WEIGHTS, Role
from d2dist.errors import CheckpointError, first_few
from d2dist.output_dir.record import Command
from d2dist.start.history import History, JobRun

_NAME_IT_BY_THE_JOB = (
    "If the folder's name holds the time, use $SLURM_JOB_ID in its place, which is the same in "
    "every attempt"
)
_IGNORE_IT = (
    "If a key changes no result, as a token or a port does, list it in d2dist.resume.ignore"
)
_NONE = "", None, UNSET


class Mode(enum.Enum):
    FRESH = "a new run"
    RESUME = "the user continues a run"
    REQUEUE = "a job continues its own run"
    FINISHED = "a job passes a run that it has finished"


@dataclass(frozen=True)
class ResumePoint:
    path: Path
    steps_done: int = 0
    train_seed: int | None = None
    command: str | None = None  # the id of the one that trained it
    config: Values | None = None
    size: int = 0


@dataclass(frozen=True)
class Experiment:
    """What a command asks for."""

    folder: Path  # with no link in it
    command: Command
    spare_seed: int = 0  # for a run that has none
    max_iter: int | None = None  # None until the data or the trainer gives it
    open_keys: Sequence[str] = ()  # their values wait for the seed or for `max_iter`
    allow_changes: bool = False


@dataclass(frozen=True)
class StartPlan:
    folder: Path
    mode: Mode
    command: Command  # as the record is to hold it
    checkpoint: ResumePoint | None = None
    seed: int | None = None  # for a config that gives none
    changes: Sequence[Change] = ()  # since the checkpoint
    undone: Sequence[Change] = ()  # a requeue puts their old values back
    allow_changes: bool = False
    asked_to_resume: bool = False

    @property
    def has_other_test_settings(self) -> bool:
        """Whether this attempt's scores cannot be compared with those before the resume."""
        return bool(with_role(self.changes, Role.SCORING))

    def require_steps(self, max_iter: int, more_changes: Sequence[Change] = ()) -> None:
        """Refuse a resume that has no step to train, unless it is of the same experiment."""
        if (point := self.checkpoint) and point.steps_done > max_iter:
            raise CheckpointError(
                f"max_iter is {max_iter}, but {point.path} has already trained for "
                f"{point.steps_done} steps. Raise it, or choose another train.output_dir for a "
                f"shorter run."
            )
        if point and point.steps_done == max_iter:
            self.require_same_training("leaves no step to train", more_changes)

    def require_same_training(self, why_it_ends: str, more_changes: Sequence[Change]) -> None:
        """Refuse to pass the checkpoint's result off as this config's."""
        found = with_role([*self.changes, *more_changes], Role.TRAINING)
        if found and self.checkpoint and not self.allow_changes:
            raise CheckpointError(
                f"{self.checkpoint.path} {why_it_ends}, and was trained differently: "
                f"{listed(found)}. Choose another train.output_dir for a new experiment, or set "
                f"d2dist.resume.allow_changes=true to evaluate that checkpoint. {_IGNORE_IT}."
            )


def plan_start(
    history: History,
    experiment: Experiment,
    resume: bool,
    newest_in: Callable[[Path, Mode], ResumePoint | None],
) -> StartPlan:
    """Decide how a command starts, or raise if that is unclear or would mix two experiments.

    `newest_in` gives a folder's checkpoint for a start of that mode. It is called at most once.
    """
    run = _own_run_here(history, experiment, resume) or _own_run_elsewhere(history, experiment)
    command, is_a_script = experiment.command, experiment.command.config_file is None
    if run is not None:
        _require_in_place(run, history, is_a_script)
        if run.command.is_finished and not is_a_script:  # a script runs on, and so evaluates again
            return StartPlan(run.folder, Mode.FINISHED, run.command)
        command = replace(command, id=run.command.id, has_saved=run.command.has_saved)
    folder = run.folder if run else experiment.folder
    point = newest_in(folder, Mode.REQUEUE if run else Mode.RESUME if resume else Mode.FRESH)
    undone = _changes_to_undo(run, experiment, point) if run else []
    config = command.config and command.config | {change.key: change.old for change in undone}
    changes = differences(point.config if point else None, config)
    # A resume needs no initial weights, and a requeue does not look at them.
    changes = [c for c in changes if c.key not in INITIAL_WEIGHTS or not (run or c.new in _NONE)]
    seeds = point and point.train_seed, run and (run.command.config or {}).get("train.seed")
    plan = StartPlan(
        folder,
        Mode.REQUEUE if run else Mode.RESUME if point else Mode.FRESH,
        replace(command, config=config),
        checkpoint=point,
        seed=next((s for s in seeds if type(s) is int and s >= 0), experiment.spare_seed),
        changes=[change for change in changes if change.key not in experiment.open_keys],
        undone=[change for change in undone if change.is_plain],
        allow_changes=experiment.allow_changes,
        asked_to_resume=resume,
    )
    if experiment.max_iter is not None:
        plan.require_steps(experiment.max_iter)
    return plan


def _own_run_here(history: History, experiment: Experiment, resume: bool) -> JobRun | None:
    """The job's run in the command's own folder, if the command is starting it again."""
    now, open_keys = experiment.command, experiment.open_keys
    here = [run for run in history.runs if run.folder == experiment.folder]
    # A command that this attempt has finished is being run a second time.
    alike = [
        r for r in here if r.is_typed_like(now) and not (r.is_reached and r.command.is_finished)
    ]
    if same := [run for run in alike if run.is_the_experiment_of(now, open_keys)]:
        exact = [run for run in same if not run.changes_to(now, open_keys)]
        return min(exact or same, key=lambda run: (run.is_displaced, run.command.is_finished))
    for run in (run for run in here if run.command.is_finished and not run.is_reached):
        # The script may have skipped that stage. But then this one would not be typed so like it.
        is_lost_to_it = not (resume or run.is_displaced) and _keys_of(run.command) == _keys_of(now)
        if run.command.config_file == now.config_file and (run in alike or is_lost_to_it):
            raise CheckpointError(
                f"This job has finished this command in {run.folder}, but with another config: "
                f"{listed(run.changes_to(now, open_keys))}. For a new experiment, give "
                f"another train.output_dir. {_IGNORE_IT}."
            )
    # A fresh start would move the job's unfinished run away, so that one must fit or be refused.
    left = [run for run in here if not (run.is_reached or run.command.is_finished)]
    return next((run for run in left if run in alike or not run.is_displaced), None)


def _own_run_elsewhere(history: History, experiment: Experiment) -> JobRun | None:
    """The job's unfinished run of exactly this command, if only the folder's name is new."""
    now = experiment.command
    if experiment.folder in history.used_folders:
        return None
    left = [
        r for r in history.runs if not r.is_reached and r.command.config_file == now.config_file
    ]
    unfinished = [run for run in left if not run.command.is_finished]
    alike = [run for run in left if run.is_typed_like(now)]
    same = [
        run for run in alike if now.config and run.is_the_experiment_of(now, experiment.open_keys)
    ]
    unclear = [run for run in alike if run in same or run in unfinished]
    can_go_back = now.config_file or now.script  # a script that uses the API keeps its own folder
    if len(unclear) == 1 and unclear[0] in same and unclear[0] in unfinished and can_go_back:
        return unclear[0]
    # Commands that differ in each attempt would start from scratch for ever.
    if not unclear and len({run.command.job and run.command.job.restart for run in unfinished}) > 1:
        unclear = unfinished
    if unclear:
        raise CheckpointError(
            f"This job was requeued, and {experiment.folder} is new. The command may be a new run, "
            f"or the one that the job began in {first_few([run.folder for run in unclear])}. "
            f"{_NAME_IT_BY_THE_JOB}. If it is a new run, type a train.seed of its own."
        )
    return None


def _require_in_place(run: JobRun, history: History, is_a_script: bool) -> None:
    """Refuse a run whose folder has gone to another experiment, other than the job's next one."""
    if not run.command.is_finished:
        is_in_place = not run.is_displaced
    elif is_a_script:
        is_in_place = not run.is_displaced and run.command is run.record.latest
    else:
        is_in_place = any(r.folder == run.folder and not r.is_displaced for r in history.runs)
    if not is_in_place:
        raise CheckpointError(
            f"Another experiment has started in {run.folder} since this command last ran there. "
            f"Going on would overwrite its files. Give each run its own train.output_dir."
        )


def _changes_to_undo(
    run: JobRun, experiment: Experiment, point: ResumePoint | None
) -> list[Change]:
    """The values that a requeue puts back. Raises if the training would change all the same.

    With the same code and command line, a value can only have come from a clock or the like.
    """
    now, then = experiment.command, run.record.latest
    changes, edited = run.changes_to(now, experiment.open_keys), now.edited_since(then)
    if then.config is None and point:  # the record is damaged, or from release 0.2
        changes = [
            c for c in differences(point.config, now.config) if c.key not in experiment.open_keys
        ]
    if point:
        changes = [change for change in changes if change.key not in INITIAL_WEIGHTS]
    is_as_started = then is run.command and then.config_file and run.is_typed_like(now)
    can_undo = is_as_started and not edited and then.ranks == now.ranks
    undone = [
        change
        for change in changes
        if can_undo and change.is_plain and change.key not in _keys_of(now)
    ]
    if run.has_the_inputs_of(now):  # a function may read a variable that holds the time
        undone += filter(has_new_source, changes)
    found = [str(change) for change in with_role(changes, Role.TRAINING) if change not in undone]
    found += [f"{name} was edited" for name in edited]
    if found and not experiment.allow_changes:
        raise CheckpointError(
            f"This job was requeued, and is no longer the experiment in {run.folder}: "
            f"{first_few(found, 8, '; ')}. The run is intact. Continue it in a new job with "
            f"--resume, as it was or as it is now. {_IGNORE_IT}."
        )
    return undone


def _keys_of(command: Command) -> set[str]:
    return {word.partition("=")[0] for word in command.overrides or ()}
