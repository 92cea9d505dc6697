"""The output folder: who may write to it, how files are written, and which are this run's."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO

from d2dist.cluster.job import Job
from d2dist.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

MANIFEST_VERSION = 1
_MANIFEST = "d2dist_run.json"
_POINTER = "last_checkpoint"
_LOCK = ".d2dist.lock"
_APPEARS_WITHIN_S = 5

_locks: dict[Path, IO[str]] = {}  # open for as long as this process lives


@dataclass
class Manifest:
    """Tells this experiment's checkpoints from others in the folder, even corrupt ones.

    Attributes:
        jobs: the SLURM jobs that have run the experiment. The last ran it most recently.
        checkpoints: file names, oldest first.
        progress_at: the last restart of that job in which a checkpoint was added.
        former_jobs: those of the experiments that the folder held before.
    """

    jobs: list[str] = field(default_factory=list)
    checkpoints: list[str] = field(default_factory=list)
    progress_at: int = -1
    former_jobs: list[str] = field(default_factory=list)
    version: int = MANIFEST_VERSION


def appears(is_there: Callable[[], bool]) -> bool:
    """Wait briefly for a file that another node wrote. A network filesystem may show it late."""
    deadline = time.monotonic() + _APPEARS_WITHIN_S
    while not is_there() and time.monotonic() < deadline:
        time.sleep(0.2)
    return is_there()


class RunFolder:
    """For the main rank's use."""

    def __init__(self, path: str) -> None:
        if "://" in str(path) or not path:
            raise ConfigError(
                f"train.output_dir={path!r} is not a folder on a filesystem, which atomic "
                f"checkpoints need. Give one, and copy the results afterwards."
            )
        self.path = Path(path)
        self.job = Job.from_env(os.environ)

    def claim(self) -> None:
        """Refuse a folder that a live run writes to. The lock goes however that run ends."""
        key = self.path.resolve()
        if key in _locks:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / _LOCK).open("a+")
        except OSError as error:
            raise ConfigError(f"Cannot write to train.output_dir: {error}. Set another.") from None
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, forks do not keep it
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                lock.seek(0)
                raise CheckpointError(
                    f"{self.path} is in use by another live run ({lock.read()}). Choose another "
                    f"train.output_dir, or end that run."
                ) from None
            logger.warning(f"{self.path} cannot be locked ({error}). A second run could use it.")
        _locks[key] = lock
        owner = f"job {self.job.id}, " if self.job else ""
        owner += f"process {os.getpid()} on {socket.gethostname()}"
        with contextlib.suppress(OSError):  # a full disk gets a better message from the first save
            lock.truncate(0)
            os.write(lock.fileno(), owner.encode())
        for draft in self.path.glob(".*.partial"):
            draft.unlink()

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """A file that takes its name only once it is complete and on the disk."""
        draft = self.path / f".{name}.partial"
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path / name)
            folder = os.open(self.path, os.O_RDONLY)
            with contextlib.suppress(OSError):  # some network filesystems cannot sync a folder
                os.fsync(folder)
            os.close(folder)
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            if not isinstance(cause, OSError):
                raise
            raise CheckpointError(
                f"Cannot write {self.path / name}: {cause}. Earlier checkpoints are intact. If "
                f"the disk or quota is full, free some space, and continue with --resume."
            ) from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink(missing_ok=True)

    def manifest(self) -> Manifest:
        try:
            stored = json.loads((self.path / _MANIFEST).read_bytes())
            if stored["version"] <= MANIFEST_VERSION:
                return Manifest(**stored)
        except FileNotFoundError:
            return Manifest()
        except (OSError, ValueError, KeyError, TypeError):
            logger.warning(f"{self.path / _MANIFEST} cannot be read, so files are judged by age.")
            return Manifest(self._own_jobs, self._by_age())
        raise CheckpointError(
            f"{self.path / _MANIFEST} has format version {stored['version']}, and this d2dist "
            f"reads up to {MANIFEST_VERSION}. Upgrade d2dist."
        )

    def is_requeued_here(self) -> bool:
        """Whether an earlier attempt of this very job trained in this folder."""
        return bool(self.job and self.job.restarts and self.job.is_among(self.manifest().jobs))

    def stalled_attempts(self) -> int:
        """How many attempts of this job in a row, this one included, have saved nothing."""
        manifest = self.manifest()
        if self.job is None:
            return 0
        ran_last = self.job.is_among(manifest.jobs[-1:])
        return self.job.restarts - (manifest.progress_at if ran_last else -1)

    def candidates(self, resume: bool) -> list[str]:
        """The checkpoints to continue from, best first."""
        manifest = self.manifest()
        own = manifest.checkpoints
        if self.is_requeued_here():
            return own[::-1]
        if self.job and self.job.restarts and self.job.is_among(manifest.former_jobs):
            raise CheckpointError(
                f"Another experiment has started in {self.path} since this job last ran there. "
                f"Going on would overwrite its files. Give each run its own train.output_dir."
            )
        if not resume:
            return []
        pointed = self._pointed()
        if pointed and pointed not in own and (self.path / _MANIFEST).exists():
            logger.warning(f"{_POINTER} names {pointed}, which the latest run here did not write.")
        history = own if pointed in own or (own and not pointed) else self._by_age()
        if pointed in history:  # the user may have pointed it back
            history = history[: history.index(pointed)]
        elif not pointed and history:
            logger.warning(f"{self.path / _POINTER} is missing or empty. Trying the newest file.")
        return [*filter(None, [pointed]), *reversed(history)]

    def begin(self, resumed_from: str | None) -> None:
        """Make the folder this job's. A fresh start disowns the checkpoints that are there."""
        manifest = self.manifest()
        names = manifest.checkpoints
        kept = names[: names.index(resumed_from)] if resumed_from in names else []
        manifest.checkpoints = [*kept, *filter(None, [resumed_from])]
        if not self.is_requeued_here():
            manifest.progress_at = -1
            if resumed_from is None:
                manifest.former_jobs, manifest.jobs = manifest.former_jobs + manifest.jobs, []
        manifest.jobs = [each for each in manifest.jobs if each not in self._own_jobs]
        manifest.jobs += self._own_jobs
        self._store(manifest)

    def record(self, name: str) -> None:
        """Make a complete checkpoint the newest."""
        manifest = self.manifest()
        if name in manifest.checkpoints:
            manifest.checkpoints.remove(name)
        elif self.job:
            manifest.progress_at = self.job.restarts
        manifest.checkpoints.append(name)
        self._store(manifest)
        with self.writing(_POINTER) as file:
            file.write(name.encode())

    def prune(self, prefix: str, keep: int) -> None:
        """Remove all but this experiment's newest `keep` numbered checkpoints."""
        manifest = self.manifest()
        names = manifest.checkpoints
        numbered = [name for name in names if name.removeprefix(f"{prefix}_")[:-4].isdecimal()]
        for name in numbered[:-keep]:
            (self.path / name).unlink(missing_ok=True)
            names.remove(name)
        if numbered[:-keep]:
            self._store(manifest)

    @property
    def _own_jobs(self) -> list[str]:
        return [self.job.name] if self.job else []

    def _pointed(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            return (self.path / _POINTER).read_text("utf-8-sig").strip("\0 \r\n")
        return ""

    def _by_age(self) -> list[str]:
        files = [*self.path.glob(f"*_{'[0-9]' * 7}.pth"), *self.path.glob("*_final.pth")]
        return [each.name for each in sorted(files, key=lambda f: (f.lstat().st_mtime_ns, f.name))]

    def _store(self, manifest: Manifest) -> None:
        with self.writing(_MANIFEST) as file:
            file.write(json.dumps(asdict(manifest), indent=1).encode())
