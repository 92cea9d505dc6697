"""Keeps a second live run out of an output folder, with a lock that ends with its process."""

import contextlib
import fcntl
import logging
import os
import re
import socket
import struct
from pathlib import Path
from typing import IO

from d2dist.cluster.job import Job
from d2dist.errors import CheckpointError, ConfigError
from d2dist.output_dir.filesystem import retrying

logger = logging.getLogger(__name__)

_NAME = ".d2dist.lock"
_FLOCK = "hhqqi4x"  # C's struct flock

_held: dict[Path, IO[str]] = {}  # open for as long as this process lives


def acquire(folder: Path, job: Job | None) -> None:
    key, path = folder.resolve(), folder / _NAME
    if key in _held:
        return
    file = _open(path)
    owner = _lock(file)
    if job and owner and _is_earlier_attempt(owner, job):
        # NFSv3 keeps a crashed node's lock until that node is back, but not on a new file.
        logger.warning(f"Taking {folder} over from this job's earlier attempt ({owner}).")
        file.close()
        retrying(path, lambda: path.unlink(missing_ok=True))
        owner = _lock(file := _open(path))
    if owner is not None:
        file.close()
        raise CheckpointError(
            f"{folder} is in use by another live run ({owner}). Choose another train.output_dir, "
            f"or end that run. If its node has crashed, delete {path}."
        )
    _held[key] = file


def sign(folder: Path, job: Job | None) -> None:
    """Write into the lock who holds it, for the message of a run that is kept out."""
    owner = f"job {job.id}, restart {job.restarts}, " if job else ""
    owner += f"process {os.getpid()} on {socket.gethostname()}"
    file = _held[folder.resolve()]
    with contextlib.suppress(OSError):  # a full disk gets a better message from the first save
        file.truncate(0)
        os.write(file.fileno(), owner.encode())


def holder(folder: Path) -> str | None:
    """Who holds the lock, if anyone. The query takes no lock, so it keeps no starting run out."""
    query = struct.pack(_FLOCK, fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    with contextlib.suppress(OSError), (folder / _NAME).open(errors="replace") as file:
        if struct.unpack(_FLOCK, fcntl.fcntl(file, fcntl.F_GETLK, query))[0] != fcntl.F_UNLCK:
            return file.read() or "a run"
    return None


def _open(path: Path) -> IO[str]:
    try:
        retrying(path, lambda: path.parent.mkdir(parents=True, exist_ok=True))
        return retrying(path, lambda: path.open("a+"))
    except OSError as error:
        raise ConfigError(f"Cannot write to train.output_dir: {error}. Set another.") from None


def _lock(file: IO[str]) -> str | None:
    """Try to take the lock. If another process holds it, return what that one wrote into it."""

    def attempt() -> str | None:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, forks do not keep it
        except (BlockingIOError, PermissionError):
            file.seek(0)
            return file.read()
        return None

    try:
        return retrying(Path(file.name), attempt)
    except OSError as error:
        logger.warning(
            f"{file.name} cannot be locked ({error}). A second run could use its folder."
        )
    return None


def _is_earlier_attempt(owner: str, job: Job) -> bool:
    found = re.match(r"job (\S+), (?:restart (\d+), )?", owner)  # 0.1.0 wrote no restart
    return bool(found and found[1] == job.id and int(found[2] or 0) < job.restarts)
