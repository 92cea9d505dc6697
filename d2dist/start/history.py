"""What a requeued job has trained in its earlier attempts."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from d2dist.cluster.job import Job, JobAttempt
from d2dist.config.changes import Change, differences, has_new_source
from d2dist.config.roles import IGNORE, role_of
from d2dist.output_dir import job_notes, previous
from d2dist.output_dir.record import Command, Record


@dataclass(frozen=True)
class JobRun:
    """A command with which the job has trained, and what has become of its run."""

    folder: Path
    command: Command
    record: Record  # the one that holds the command
    place: Path  # where that record lies: in `folder`, or in a previous-N/ there
    is_reached: bool = False  # this attempt has already come to the command

    @property
    def is_displaced(self) -> bool:
        return self.place != self.folder

    def changes_to(self, now: Command, open_keys: Iterable[str] = ()) -> list[Change]:
        """How `now` would change a result of this run, apart from the `open_keys`."""
        then = self.command if self.command.is_finished else self.record.latest
        changes = differences(then.config, now.config)
        return [c for c in changes if c.role.decides_a_result and c.key not in open_keys]

    def has_the_inputs_of(self, now: Command) -> bool:
        """Whether a value that differs for a command typed alike can only be from a clock."""
        then = self.command
        inputs = [(command.config_file, command.environment) for command in (then, now)]
        return inputs[0] == inputs[1] and not now.edited_since(then)

    def is_the_experiment_of(self, now: Command, open_keys: Iterable[str]) -> bool:
        """For a command that is typed alike."""
        changes = self.changes_to(now, open_keys)
        can_drift = now.environment is not None and self.has_the_inputs_of(now)
        return all(can_drift and (c.is_plain or has_new_source(c)) for c in changes)

    def is_typed_like(self, now: Command) -> bool:
        """Whether the command lines agree in all that can change a result."""
        then = self.command
        if then.overrides is None or now.overrides is None:  # an earlier release stored none
            return True
        keys = {word.partition("=")[0] for word in {*then.overrides} ^ {*now.overrides}}
        changed = {c.key for c in differences(then.config, now.config) if c.role.decides_a_result}
        unchanged = ((then.config or {}).keys() & (now.config or {}).keys()) - changed
        ignored = (now.config or then.config or {}).get(IGNORE) or ()
        return not any(role_of(key, ignored).decides_a_result for key in keys - unchanged)


@dataclass(frozen=True)
class History:
    """The job's commands, the earliest first within a folder. It is empty until a requeue."""

    runs: tuple[JobRun, ...] = ()
    used_folders: frozenset[Path] = frozenset()  # they hold a run, or the job has named them before

    @classmethod
    def read(cls, job: Job | None, own_folder: Path | None) -> "History":
        if job is None or not job.restarts:
            return cls()
        notes = job_notes.read(job)[::-1]
        attempts = [note.attempt for note in notes]
        reached = {note.command for note in notes if note.attempt.restart == job.restarts}
        noted = [Path(note.folder) for note in notes if note.folder]
        runs, used = [], set(noted)
        for folder in dict.fromkeys([*noted, *filter(None, [own_folder])]):
            for place in [*previous.folders_in(folder), folder]:
                record = Record.read(place)
                if record.is_damaged and place == own_folder:  # the checkpoint's config will tell
                    record.commands = [Command(JobAttempt(job.name, 0))]
                for command in record.commands:
                    used.add(folder)
                    then = command.job
                    if then and job.is_named(then.name) and then.is_among(job.attempt, attempts):
                        is_reached = command.id in reached or then.restart == job.restarts
                        runs.append(JobRun(folder, command, record, place, is_reached))
        return cls(tuple(runs), frozenset(used))

    def run_to_load(self, now: Command, folder: Path | None, is_typed: bool) -> JobRun | None:
        """The run whose code a requeued command loads, to find out whether it is that run's.

        `folder` is the one that the user's files name by now, or that `is_typed` as an override.
        """

        def may_be_it(run: JobRun) -> bool:
            is_finished, is_alike = run.command.is_finished, run.is_typed_like(now)
            if run.folder == folder and not is_finished:
                return is_alike or not run.is_reached
            is_in_place = run.folder == folder or not (is_typed and is_finished)
            return is_alike and is_in_place and not run.is_reached

        def unlikeness(run: JobRun) -> tuple[bool, ...]:
            return not run.is_typed_like(now), run.folder != folder, run.is_reached

        same_file = [run for run in self.runs if run.command.config_file == now.config_file]
        return min(filter(may_be_it, same_file), key=unlikeness, default=None)
