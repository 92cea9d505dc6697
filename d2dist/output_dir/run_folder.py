"""The owner of an output folder and its record. All of d2dist's changes there go through it."""

import contextlib
import functools
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

from d2dist.cluster.job import Job
from d2dist.errors import CheckpointError, ConfigError
from d2dist.output_dir import commands, job_notes, last_checkpoint, lock, previous, source_code
from d2dist.output_dir.filesystem import remove_drafts, retrying, write_atomically, writing
from d2dist.output_dir.last_checkpoint import is_a_checkpoint_to_resume_from
from d2dist.output_dir.record import FILES_OF_VERSION_1, NAME, Command, Record

logger = logging.getLogger(__name__)

Contents = bytes | Callable[[IO[bytes]], Any]

_RESULTS = "model_best.pth", "config.yaml", "config.yaml.pkl"

_MOST_FORMER_COMMANDS = 100

_changing = threading.RLock()  # keeps a background write apart from another checkpointer's
_begun: set[Path] = set()  # the folders in which this process's run has begun


class RunFolder:
    """Only the main rank may use this. `command` is by default this process's own command line."""

    def __init__(self, path: str | Path, command: Command | None = None) -> None:
        if "://" in str(path) or not path:
            raise ConfigError(
                f"train.output_dir={path!r} is not a folder on a filesystem, which atomic "
                f"checkpoints need. Give one, and copy the results afterwards."
            )
        self.path = Path(path)
        self.job = Job.from_env(os.environ)
        self._given = command
        self._unrecorded: set[str] = set()  # what this wrote outside a run

    # Reading.

    def record(self) -> Record:
        record = Record.read(self.path)
        if record.is_damaged and self.job:  # the job is taken to be the folder's
            record.commands = [Command(self.job.name, 0, None, None, id=self.job.name)]
        return record

    @functools.cached_property
    def command(self) -> Command:
        """This command, with the id and the history of any that it starts again."""
        job, folder = self.job, str(self.path.resolve())
        words = commands.digest([each for each in sys.argv if each != "--resume"])
        name, restart = (job.name, job.restarts) if job else (None, 0)
        now = self._given or Command(name, restart, words, None)
        now, record = replace(now, folder=folder), self.record()
        known = commands.commands_of(job, [folder]) if job and not self._given else []
        earlier = commands.earlier_start(known, lambda _: now)
        earlier = earlier or _find(now, record.commands + record.former_commands)
        if job and not earlier:
            # A script may type a new port or scratch folder in each attempt. Its run is still the
            # one that the job left unfinished here, and the checkpointer compares the configs.
            left = [each for each in record.commands[-1:] if job.is_named(each.job)]
            earlier = next((c for c in left if c.restart < now.restart and not c.is_finished), None)
        if earlier:
            return replace(now, id=earlier.id, began=earlier.began, saved_at=earlier.saved_at)
        return now

    def is_requeued_here(self) -> bool:
        """Whether an earlier attempt of this very command trained the run in this folder."""
        return bool(self.command.restart and _find(self.command, self.record().commands))

    def config_before_the_requeue(self) -> dict[str, Any] | None:
        record = self.record()
        own = _find(self.command, record.commands)
        return (own and own.untrained_config) or record.config

    def has_saved_in_this_attempt(self) -> bool:
        job, latest = self.job, self.record().commands[-1:]
        own = [each for each in latest if job and job.is_named(each.job) and not each.is_finished]
        return bool(job and own and own[0].saved_at == job.restarts)

    def is_of_this_run(self, file: Path) -> bool:
        """False for what an earlier run has left. A hook's own checkpointer keeps no record."""
        record = self.record()
        if os.path.relpath(file, self.path) in record.files:
            return True
        return file.stat().st_mtime >= (record.began or 0)

    def newest(self) -> str | None:
        return next(reversed(self.record().checkpoints), None)

    def candidates(self, resume: bool) -> list[str]:
        """The checkpoints to continue from, best first."""
        record = self.record()
        own = [*filter(None, [record.resumed_from]), *record.checkpoints]
        if record.is_damaged:
            logger.warning(f"{self.path / NAME} cannot be read, so files are judged by age.")
            own = last_checkpoint.by_age(self.path)
        if self.command.restart:
            self._refuse_if_displaced(record)
        if self.is_requeued_here() or record.moving:
            return own[::-1]
        return last_checkpoint.back_from_it(self.path, own) if resume else []

    def newest_first(self) -> list[str]:
        """The run's checkpoints, for a command that only reads them."""
        own = self.record().checkpoints
        return (
            last_checkpoint.back_from_it(self.path, own)
            if own or last_checkpoint.read(self.path)
            else []
        )

    def is_used(self) -> bool:
        """Whether a fresh start would have to move another experiment's results away."""
        weights = [name for name in self._results(self.record()) if name.endswith(".pth")]
        paths = [self.path / name for name in ("metrics.json", *weights)]
        found = retrying(self.path, lambda: any(p.exists() and p.stat().st_size for p in paths))
        return found and not self.is_requeued_here()

    # Changing.

    def claim(self) -> None:
        """Lock the folder against other runs, and finish what a kill has cut short there."""
        with _changing:
            lock.hold(self.path, self.job)
            _begun.discard(self.path.resolve())
            remove_drafts(self.path)
            self._finish_the_move()

    def release(self) -> None:
        """Let other runs in. A later change takes the lock again."""
        lock.release(self.path)

    def begin(
        self,
        resumed_from: Path | None,
        config: dict[str, Any] | None,
        *,
        is_fresh: bool,
    ) -> None:
        """Record this command as the folder's. A fresh start moves the earlier run away."""
        self.claim()
        self._refuse_to_start_over_again()
        if self.job:
            job_notes.note_folder(self.job, str(self.command.folder))
        with _changing:
            record = self._following(self.record()) if is_fresh else self.record()
            self._go_back_to(record, resumed_from)
            own = replace(self.command, untrained_config=config)
            others = [each for each in record.commands if each.job and not _repeats(own, each)]
            record.commands = [*others, own]
            record.write(self.path)
            self._finish_the_move()
            for name in FILES_OF_VERSION_1:
                writing(self.path, functools.partial((self.path / name).unlink, missing_ok=True))
            _begun.add(self.path.resolve())

    def note_training(self, step: int, files: Mapping[str, bytes]) -> None:
        """From `step` on, the run has this process's code, and the config that `files` hold."""
        for name, contents in files.items():
            self.write(name, contents)
        with self._editing() as record:
            source_code.update(record, self.command.config_files or {}, step)
            if own := _find(self.command, record.commands):
                record.config, own.untrained_config = own.untrained_config or record.config, None

    def note_finish(self) -> None:
        with self._editing() as record:
            if _find(self.command, record.commands[-1:]):
                source_code.add_late_imports(record)
            if own := _find(self.command, record.commands + record.former_commands):
                own.is_finished, own.restart, own.start = True, self.command.restart, None

    def note_wandb(self, state: dict[str, Any]) -> None:
        with self._editing() as record:
            record.wandb = state

    def write(self, name: str, contents: Contents) -> None:
        """Write a file that is no checkpoint to resume from. Another's of that name is kept."""
        with _changing:
            if self.path.resolve() in _begun:
                with self._editing() as record:
                    self._make_room(name, record.files)
                    record.files = sorted({*record.files, name})
            else:  # a script that converts a file may run beside the training
                self._make_room(name, self._unrecorded)
                self._unrecorded.add(name)
            writing(self.path, lambda: (self.path / name).parent.mkdir(parents=True, exist_ok=True))
            write_atomically(self.path / name, contents)

    def keep_a_copy(self, file: Path) -> None:
        if (copy := previous.copy_aside(file, self.path, self._aside)) is not None:
            logger.warning(f"{file} was chosen under other test settings. {copy} is its copy.")

    def add_checkpoint(self, name: str, contents: Contents) -> None:
        """Write a checkpoint, and make it the newest."""
        with _changing:
            with self._editing() as record:
                self._make_room(name, record.checkpoints)
                record.files = sorted({*record.files, name})
            write_atomically(self.path / name, contents)
            with self._editing() as record:
                own = _find(self.command, record.commands)
                if name in record.checkpoints:
                    record.checkpoints.remove(name)
                elif own:
                    own.saved_at, own.is_finished = own.restart, False
                record.checkpoints.append(name)
                source_code.add_late_imports(record)
            write_atomically(self.path / last_checkpoint.NAME, name.encode())

    def prune(self, prefix: str, keep: int) -> None:
        """Remove all but this run's newest `keep` numbered checkpoints."""
        pattern = re.compile(rf"{re.escape(prefix)}_\d{{7,}}\.pth")
        with _changing:
            if surplus := list(filter(pattern.fullmatch, self.record().checkpoints))[:-keep]:
                self.remove(surplus)

    def remove(self, names: list[str]) -> None:
        """Remove those of `names` that are on record as this run's checkpoints."""
        with self._editing() as record:
            for name in [name for name in names if name in record.checkpoints]:
                retrying(self.path, functools.partial((self.path / name).unlink, missing_ok=True))
                record.checkpoints.remove(name)
                record.files.remove(name)

    @contextlib.contextmanager
    def _editing(self) -> Iterator[Record]:
        with _changing:
            lock.hold(self.path, self.job)
            yield (record := self.record())
            record.write(self.path)

    def _make_room(self, name: str, own: Container[str]) -> None:
        if name not in own and retrying(self.path, (self.path / name).exists):
            previous.set_aside(self.path / name, self.path, self._aside)

    @functools.cached_property
    def _aside(self) -> Path:
        return previous.next_folder(self.path)

    # A start.

    def _following(self, earlier: Record) -> Record:
        """The record of a run that starts where `earlier` was."""
        retired = [replace(each, start=None, untrained_config=None) for each in earlier.commands]
        former = earlier.former_commands + ([] if earlier.is_damaged else retired)
        former = [each for each in former if each.job and not _repeats(self.command, each)]
        record = Record(time.time(), former_commands=former[-_MOST_FORMER_COMMANDS:])
        if not self.is_used():  # the earlier start left nothing, so this one takes its place
            return replace(record, files=earlier.files)
        record.moving = previous.Move.of_a_run(self.path, self._results(earlier), earlier.began)
        previous.Move(record.moving.to, [], [NAME]).carry_out(self.path)
        return record

    def _finish_the_move(self) -> None:
        if move := self.record().moving:
            move.carry_out(self.path)
            with self._editing() as record:
                record.moving = None
            logger.warning(f"The earlier run's files are now in {self.path / move.to}.")

    def _results(self, record: Record) -> list[str]:
        """The checkpoints and the config of the folder's run."""
        own = [n for n in record.files if n in _RESULTS or is_a_checkpoint_to_resume_from(n)]
        pointed = last_checkpoint.read(self.path)
        if record.resumed_from or (pointed and pointed not in record.files):
            own += [*_RESULTS, *last_checkpoint.stocks_checkpoints(self.path)]
        return own

    def _refuse_if_displaced(self, record: Record) -> None:
        own = _find(self.command, record.commands)
        is_overtaken = own and own.is_finished and own is not record.commands[-1]
        if is_overtaken or _find(self.command, record.former_commands):
            raise CheckpointError(
                f"Another experiment has started in {self.path} since this command last ran there. "
                f"Going on would overwrite its files. Give each run its own train.output_dir."
            )

    def _refuse_to_start_over_again(self) -> None:
        """Refuse a third start from step 0 beside two runs that the job has not come back to."""
        job, now = self.job, self.command
        if not (job and now.restart) or self.is_requeued_here():
            return
        noted = {each: _parent_without_times(each) for each in job_notes.folders_of(job)}
        beside = [each for each in noted if noted[each] == _parent_without_times(str(now.folder))]
        left = [each for each in commands.commands_of(job, beside) if not each.is_finished]
        if len({each.restart for each in left if each.restart < now.restart}) > 1:
            raise CheckpointError(
                f"Each attempt of this job has started from scratch in a new folder, the last in "
                f"{left[-1].folder}. Give a train.output_dir that is the same in every attempt."
            )

    def _go_back_to(self, record: Record, checkpoint: Path | None) -> None:
        """Make `checkpoint` the newest. Later ones stay until a save needs their names."""
        name = os.path.relpath(checkpoint, self.path) if checkpoint else None
        if name in record.checkpoints:
            del record.checkpoints[record.checkpoints.index(name) + 1 :]
        else:
            record.checkpoints, record.resumed_from = [], name


def _parent_without_times(folder: str) -> str:
    return commands.without_times(str(Path(folder).parent))


def _find(command: Command, among: list[Command]) -> Command | None:
    return next((each for each in among if each.id == command.id), None)


def _repeats(command: Command, other: Command) -> bool:
    """Whether `command` takes the place of `other`, as its restart or as a script's second try."""
    identity = attrgetter("job", "words", "values_digest")
    is_alike = identity(command) == identity(other)
    return command.id == other.id or (is_alike and not other.is_finished)
