"""The output folder, and which of its checkpoints are this experiment's."""

import contextlib
import functools
import json
import logging
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

from d2dist.cluster.job import Job
from d2dist.errors import CheckpointError, ConfigError
from d2dist.output_dir import lock, previous
from d2dist.output_dir.filesystem import remove_drafts, retrying, write_atomically

logger = logging.getLogger(__name__)

MANIFEST_VERSION = 1
_MANIFEST = "d2dist_run.json"
_POINTER = "last_checkpoint"

changing = threading.RLock()  # keeps a background write apart from another checkpointer's


@dataclass
class Manifest:
    """Tells this experiment's checkpoints from others in the folder, even corrupt ones."""

    # The SLURM jobs that have run the experiment. The last ran it most recently.
    jobs: list[str] = field(default_factory=list)
    checkpoints: list[str] = field(default_factory=list)  # file names, oldest first
    # The most recent job's restart count when it last added a checkpoint, or -1.
    progress_at: int = -1
    # The jobs of the experiments that the folder held before.
    former_jobs: list[str] = field(default_factory=list)
    version: int = MANIFEST_VERSION
    is_guessed: bool = False  # the stored manifest could not be read, and this one stands in for it


class RunFolder:
    """Reads and changes the output folder and its manifest. Only the main rank may use it."""

    def __init__(self, path: str) -> None:
        if "://" in str(path) or not path:
            raise ConfigError(
                f"train.output_dir={path!r} is not a folder on a filesystem, which atomic "
                f"checkpoints need. Give one, and copy the results afterwards."
            )
        self.path = Path(path)
        self.job = Job.from_env(os.environ)

    def claim(self, check: Callable[[], Any] = lambda: None) -> Any:
        """Lock the folder against other runs, and call `check` before anything in it changes."""
        lock.acquire(self.path, self.job)
        result = check()
        with changing:
            lock.sign(self.path, self.job)
            remove_drafts(self.path)
        return result

    def manifest(self) -> Manifest:
        try:
            stored = json.loads(retrying(self.path / _MANIFEST, (self.path / _MANIFEST).read_bytes))
            if stored["version"] <= MANIFEST_VERSION:
                return Manifest(**stored)
        except FileNotFoundError:
            return Manifest()
        except (OSError, ValueError, KeyError, TypeError):
            # With no checkpoint as its own, this run will delete none of those that are there.
            logger.warning(f"{self.path / _MANIFEST} cannot be read, so files are judged by age.")
            return Manifest(self._own_jobs, is_guessed=True)
        raise CheckpointError(
            f"{self.path / _MANIFEST} has format version {stored['version']}, and this d2dist "
            f"reads up to {MANIFEST_VERSION}. Upgrade d2dist."
        )

    def newest(self) -> str | None:
        return next(reversed(self.manifest().checkpoints), None)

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
        own = self._by_age() if manifest.is_guessed else manifest.checkpoints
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

    def is_used(self) -> bool:
        """Whether a fresh start would have to move another experiment's results away."""
        return not self.is_requeued_here() and previous.holds_results(self.path)

    def begin(self, resumed_from: str | None, files: Mapping[str, bytes], is_fresh: bool) -> None:
        """Record this job as the folder's, and write `files`. A fresh run moves old results."""
        if is_fresh and self.is_used():
            previous.move(previous.files_of_a_run(self.path, also=files), self._previous)
            previous.keep_side_files(self.path, self._previous)
            logger.warning(f"The earlier run's files are now in {self._previous}.")
        for name, contents in files.items():
            write_atomically(self.path / name, contents)
        manifest = self.manifest()
        names = manifest.checkpoints
        kept = names[: names.index(resumed_from)] if resumed_from in names else []
        manifest.checkpoints = [*kept, *filter(None, [resumed_from])]
        if not self.is_requeued_here():
            manifest.progress_at = -1
            if is_fresh:
                manifest.former_jobs, manifest.jobs = manifest.former_jobs + manifest.jobs, []
        manifest.jobs = [each for each in manifest.jobs if each not in self._own_jobs]
        manifest.jobs += self._own_jobs
        self._store(manifest)

    def add(self, name: str, write: Callable[[IO[bytes]], None]) -> None:
        """Write a checkpoint, and make it the newest."""
        manifest, path = self.manifest(), self.path / name
        if name not in manifest.checkpoints and retrying(path, path.exists):
            previous.move([path], self._previous)
            logger.warning(f"{name} is not on record as this run's. It is now in {self._previous}.")
        write_atomically(path, write)
        if name in manifest.checkpoints:
            manifest.checkpoints.remove(name)
        elif self.job:
            manifest.progress_at = self.job.restarts
        manifest.checkpoints.append(name)
        self._store(manifest)
        write_atomically(self.path / _POINTER, name.encode())

    def prune(self, prefix: str, keep: int) -> None:
        """Remove all but this experiment's newest `keep` numbered checkpoints."""
        with changing:
            names = self.manifest().checkpoints
            numbered = [name for name in names if name.removeprefix(f"{prefix}_")[:-4].isdecimal()]
            self.remove(numbered[:-keep])

    def remove(self, names: list[str]) -> None:
        """Remove those of `names` that are on record as this experiment's checkpoints."""
        with changing:
            manifest = self.manifest()
            for name in (own := [name for name in names if name in manifest.checkpoints]):
                retrying(self.path, functools.partial((self.path / name).unlink, missing_ok=True))
                manifest.checkpoints.remove(name)
            if own:
                self._store(manifest)

    @functools.cached_property
    def _previous(self) -> Path:
        return previous.next_folder(self.path)

    @property
    def _own_jobs(self) -> list[str]:
        return [self.job.name] if self.job else []

    def _pointed(self) -> str:
        path = self.path / _POINTER
        with contextlib.suppress(OSError, ValueError):
            return retrying(path, lambda: path.read_text("utf-8-sig")).strip("\0 \r\n")
        return ""

    def _by_age(self) -> list[str]:
        files = previous.matching(self.path, previous.CHECKPOINTS)
        ages = retrying(self.path, lambda: {each.name: each.lstat().st_mtime_ns for each in files})
        return sorted(ages, key=ages.__getitem__)

    def _store(self, manifest: Manifest) -> None:
        stored = {key: value for key, value in asdict(manifest).items() if key != "is_guessed"}
        write_atomically(self.path / _MANIFEST, json.dumps(stored, indent=1).encode())
