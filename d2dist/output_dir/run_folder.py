"""The owner of an output folder and its record. All of d2dist's changes there go through it."""

import contextlib
import functools
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Collection, Container, Iterator
from pathlib import Path
from typing import IO, Any

from d2dist.cluster.job import Job
from d2dist.errors import CheckpointError, ConfigError
from d2dist.output_dir import code_copy, last_checkpoint, lock, previous
from d2dist.output_dir.filesystem import remove_drafts, retrying, write_atomically, writing
from d2dist.output_dir.metrics import contents_of
from d2dist.output_dir.record import FILES_OF_VERSION_1, NAME, Record

logger = logging.getLogger(__name__)

Contents = bytes | Callable[[IO[bytes]], Any]

_STOCKS_RESULTS = "model_best.pth", "config.yaml", "config.yaml.pkl"

_changing = threading.RLock()  # keeps a background write apart from another checkpointer's
_owners: dict[Path, str] = {}  # this process's name in each folder in which its run has begun


class RunFolder:
    """Only the main rank may use this."""

    def __init__(self, path: str | Path) -> None:
        if "://" in str(path) or not path:
            raise ConfigError(
                f"train.output_dir={path!r} is not a folder on a filesystem, which atomic "
                f"checkpoints need. Give one, and copy the results afterwards."
            )
        self.path, self._key = Path(path), Path(path).resolve()
        self.job = Job.from_env(os.environ)
        self._unrecorded: set[str] = set()  # what this wrote outside a run

    # Reading.

    def record(self) -> Record:
        return Record.read(self.path)

    def is_of_this_run(self, file: Path) -> bool:
        """False for what an earlier run has left. A hook's own checkpointer keeps no record."""
        record = self.record()
        if os.path.relpath(file, self.path) in record.files:
            return True
        return file.stat().st_mtime >= (record.began or 0)

    def candidates(self, *, only_its_own: bool = False) -> list[str]:
        """The checkpoints to continue from, best first. By default `last_checkpoint` leads."""
        record = self.record()
        own = [*filter(None, [record.resumed_from]), *record.checkpoints]
        if record.is_damaged:
            logger.warning(f"{self.path / NAME} cannot be read, so files are judged by age.")
            own = last_checkpoint.by_age(self.path)
        if only_its_own or record.moving:
            return own[::-1]
        return last_checkpoint.back_from_it(self.path, own)

    def is_used(self) -> bool:
        """Whether a fresh start would have to move another run away."""
        record = self.record()
        weights = [name for name in self._results(record) if name.endswith(".pth")]
        paths = [self.path / name for name in ("metrics.json", *weights)]
        found = retrying(self.path, lambda: any(p.exists() and p.stat().st_size for p in paths))
        return found or record.latest.job is not None  # that job may be waiting in the queue

    @property
    def is_owned(self) -> bool:
        """Whether this process's run has begun here, and no other has taken the folder since."""
        with contextlib.suppress(CheckpointError):
            self.require_ownership()
            return self._key in _owners
        return False

    @property
    def may_be_lost(self) -> bool:
        """Whether this process has not kept its lock fresh, as after a freeze. It reads nothing."""
        return lock.is_stale(self._key)

    def require_ownership(self) -> None:
        if self.may_be_lost:
            with _changing:
                self._locked_record()

    # Changing.

    def claim(self) -> None:
        """Lock the folder against other runs, and finish what a kill has cut short there."""
        with _changing:
            lock.hold(self.path, self.job)
            _owners.pop(self._key, None)
            remove_drafts(self.path)
            self._finish_the_move()

    def release(self) -> None:
        """Let other runs in. A later change takes the lock again."""
        lock.release(self.path)

    def begin(self, checkpoint: Path | None, *, is_fresh: bool, inputs: Collection[str]) -> None:
        """Make the folder this process's, to train on from `checkpoint`.

        A fresh start moves the earlier run away, but leaves the names in `inputs` in place.
        """
        self.claim()
        with _changing:
            record = self._following(self.record(), inputs) if is_fresh else self.record()
            if checkpoint:
                self._go_back_to(record, checkpoint)
            record.owner = secrets.token_hex(4)
            record.write(self.path)
            _owners[self._key] = record.owner
            self._finish_the_move()
            for name in FILES_OF_VERSION_1:
                writing(self.path, functools.partial((self.path / name).unlink, missing_ok=True))

    @contextlib.contextmanager
    def editing(self) -> Iterator[Record]:
        """The record, which is written when the block ends."""
        with _changing:
            yield (record := self._locked_record())
            record.write(self.path)

    def write(self, name: str, contents: Contents) -> None:
        """Write a file that is no checkpoint to resume from. Another's of that name is kept."""
        with _changing:
            if self._key in _owners:
                with self.editing() as record:
                    if not (
                        isinstance(contents, bytes) and contents_of(self.path / name) == contents
                    ):
                        self._make_room(name, record.files)
                    record.files = sorted({*record.files, name})
            else:  # a script that converts a file may run beside the training
                self._make_room(name, self._unrecorded)
                self._unrecorded.add(name)
            writing(self.path, lambda: (self.path / name).parent.mkdir(parents=True, exist_ok=True))
            write_atomically(self.path / name, contents)

    def keep_a_copy(self, file: Path) -> None:
        if (copy := previous.copy_aside(file, self.path, self._aside)) is not None:
            logger.warning(f"{file} was chosen on another test. {copy} is its copy.")

    def add_checkpoint(self, name: str, contents: Contents, *, is_provisional: bool) -> bool:
        """Write a checkpoint, and make it the newest. Returns False if it replaces its own file."""
        with _changing:
            with self.editing() as record:
                self._make_room(name, record.checkpoints)
                record.files = sorted({*record.files, name})
            write_atomically(self.path / name, contents)
            with self.editing() as record:
                is_new, replaced = name not in record.checkpoints, record.provisional
                record.checkpoints = [*(n for n in record.checkpoints if n != name), name]
                record.provisional = name if is_provisional else None
            write_atomically(self.path / last_checkpoint.NAME, name.encode())
            if replaced and replaced != name:
                self._remove([replaced])
        return is_new

    def prune(self, prefix: str, keep: int) -> None:
        """Remove all but this run's newest `keep` numbered checkpoints and its provisional one."""
        pattern = re.compile(rf"{re.escape(prefix)}_\d{{7,}}\.pth")
        with _changing:
            record = self.record()
            numbered = filter(pattern.fullmatch, record.checkpoints)
            if surplus := [name for name in numbered if name != record.provisional][:-keep]:
                self._remove(surplus)

    def _remove(self, names: list[str]) -> None:
        with self.editing() as record:
            for name in [name for name in names if name in record.checkpoints]:
                retrying(self.path, functools.partial((self.path / name).unlink, missing_ok=True))
                record.checkpoints.remove(name)
                record.files.remove(name)

    def _locked_record(self) -> Record:
        """Raises if another run has begun here since this process's did, even if it has ended."""
        owner = _owners.get(self._key)
        if owner and (record := self.record()).owner not in (None, owner):
            raise CheckpointError(
                f"Another run took {self.path} over while this one was silent, so this one writes "
                f"no more there. Give each run its own train.output_dir."
            )
        lock.hold(self.path, self.job)
        return record if owner else self.record()

    def _make_room(self, name: str, own: Container[str]) -> None:
        if name not in own and retrying(self.path, (self.path / name).exists):
            previous.set_aside(self.path / name, self.path, self._aside)

    @functools.cached_property
    def _aside(self) -> Path:
        return previous.next_folder(self.path)

    # A start.

    def _following(self, earlier: Record, inputs: Collection[str]) -> Record:
        """The record of a run that starts where `earlier` was."""
        if not self.is_used():  # the earlier start left nothing, so this one takes its place
            return Record(time.time(), files=earlier.files)
        own = [*self._results(earlier), code_copy.NAME]
        move = previous.Move.of_a_run(self.path, own, earlier.began, inputs)
        previous.Move(move.to, [], [NAME]).carry_out(self.path)
        return Record(time.time(), moving=move)

    def _finish_the_move(self) -> None:
        if move := self.record().moving:
            move.carry_out(self.path)
            with self.editing() as record:
                record.moving = None
            logger.warning(f"The earlier run's files are now in {self.path / move.to}.")

    def _results(self, record: Record) -> list[str]:
        """The checkpoints and the config of the folder's run."""
        pointed = last_checkpoint.read(self.path)
        if record.resumed_from or (pointed and pointed not in record.files):
            return [*record.files, *_STOCKS_RESULTS, *last_checkpoint.stocks_checkpoints(self.path)]
        return record.files

    def _go_back_to(self, record: Record, checkpoint: Path) -> None:
        """Make `checkpoint` the newest. Later ones stay until a save needs their names."""
        name = os.path.relpath(checkpoint, self.path)
        if name in record.checkpoints:
            del record.checkpoints[record.checkpoints.index(name) + 1 :]
        else:
            record.checkpoints, record.resumed_from = [], name
