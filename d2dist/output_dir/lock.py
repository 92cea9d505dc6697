"""Keeps a second live run out of an output folder.

The kernel's locks cannot do that. Some shared filesystems lock within one node only, and others
keep a crashed node's lock. So the lock is a file that names its owner, who keeps touching it. A run
takes a dead owner's place by creating the file with the next number, which only one run can do.
"""

import contextlib
import json
import multiprocessing.util
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from d2dist import processes
from d2dist.cluster import scontrol
from d2dist.cluster.job import Job
from d2dist.errors import CheckpointError, ConfigError, LaunchError
from d2dist.output_dir.filesystem import retrying

_PREFIX = ".d2dist.lock."
_VERSION = 1
_TOUCH_EVERY_S = 2
_WATCH_S = 10
_LONG_AGO_S = 600  # more than two nodes' clocks differ by

Owner = dict[str, Any]


class _Lock(NamedTuple):
    path: Path
    owner: Owner
    release: Callable[[], object]


_held: dict[Path, _Lock] = {}  # by folder
_touched: dict[Path, float] = {}  # when this process last found its lock there, and touched it


def hold(folder: Path, job: Job | None) -> None:
    """Take the lock, or check that this process still has it."""
    key = folder.resolve()
    try:
        retrying(folder, lambda: folder.mkdir(parents=True, exist_ok=True))
        while True:
            path = retrying(folder, lambda: _newest(key))
            owner = _owner_in(path) if path else {}
            if key in _held and _held[key][:2] == (path, owner):
                return
            if path and _is_alive(path, owner, job):
                raise CheckpointError(
                    f"{folder} is in use by another live run ({_described(owner)}). Choose another "
                    f"train.output_dir, or end that run."
                )
            if path and key in _held and not _is_a_copy(path, owner):
                raise CheckpointError(
                    f"Another run ({_described(owner)}) took {folder} over while this one was "
                    f"silent. Give each run its own train.output_dir."
                )
            release(key)
            _take(key, path, job)
    except OSError as error:
        raise ConfigError(f"Cannot write to train.output_dir: {error}. Set another.") from None


def release(folder: Path) -> None:
    """The process's end does this too."""
    if own := _held.pop(folder.resolve(), None):
        own.release()


def is_stale(folder: Path) -> bool:
    """Whether this process's lock on a resolved `folder` has missed some touches."""
    return folder in _held and time.time() > _touched[folder] + 2 * _TOUCH_EVERY_S


def is_held(folder: Path) -> bool:
    """Whether a live run seems to have the lock. This answers at once, and changes nothing."""
    with contextlib.suppress(OSError):
        if (path := _newest(folder.resolve())) and not _is_a_copy(path, owner := _owner_in(path)):
            known = _process_lives(owner)
            return time.time() - _touched_at(path) < _WATCH_S if known is None else known
    return False


def _take(folder: Path, former: Path | None, job: Job | None) -> None:
    path = folder / f"{_PREFIX}{_number_of(former) + 1 if former else 1}"
    try:
        retrying(path, lambda: path.touch(exist_ok=False))
    except FileExistsError:  # another run was first
        return
    owner = {
        **{"version": _VERSION, "folder": str(folder), "inode": folder.stat().st_ino},
        **{"host": socket.gethostname(), "kernel": _kernel(), "pid": os.getpid()},
        **{"born": _born(os.getpid()), "job": job and job.id, "restart": job and job.restarts},
        "step": _own_step(),
    }
    with contextlib.suppress(OSError):  # a full disk gets a better message from the first save
        path.write_text(json.dumps(owner))
    if former:
        former.unlink(missing_ok=True)
    owner, released = _owner_in(path), threading.Event()
    _touched[folder] = time.time()
    thread = processes.in_background(lambda: _keep_touching(path, owner, released))
    # Unlike `atexit`, this also runs in a process that multiprocessing has started, and in no fork.
    finalizer = multiprocessing.util.Finalize(
        None, _remove, (path, owner, released, thread), exitpriority=0
    )
    _held[folder] = _Lock(path, owner, finalizer)


def _keep_touching(path: Path, owner: Owner, released: threading.Event) -> None:
    while not released.wait(_TOUCH_EVERY_S):
        with contextlib.suppress(OSError, CheckpointError):
            if _owner_in(path) == owner:
                os.utime(path)
                _touched[path.parent] = time.time()


def _remove(path: Path, owner: Owner, released: threading.Event, thread: threading.Thread) -> None:
    released.set()
    thread.join(_TOUCH_EVERY_S)
    with contextlib.suppress(OSError):
        if _owner_in(path) == owner:
            path.unlink()


def _is_alive(path: Path, owner: Owner, job: Job | None) -> bool:
    is_own_job = job is not None and owner.get("job") == job.id
    if _is_a_copy(path, owner) or (job and is_own_job and owner["restart"] < job.restarts):
        return False
    if (known := _process_lives(owner)) is not None:
        return known
    # A suspended job touches nothing, and nor does a process in which C code holds the GIL.
    with contextlib.suppress(LaunchError):
        step = owner.get("step")
        if step not in (None, _own_step()) and "StepId" in scontrol.show("step", step, tries=1):
            return True
    with contextlib.suppress(FileNotFoundError):
        last, deadline = _touched_at(path), time.monotonic() + _WATCH_S
        while time.monotonic() < deadline and time.time() < last + _LONG_AGO_S:
            time.sleep(0.2)
            if _touched_at(path) != last:
                return True
    return False


def _is_a_copy(path: Path, owner: Owner) -> bool:
    """Whether the lock came with a copy of its folder. Nodes may differ in one of the two facts."""
    folder = path.parent
    return bool(owner) and owner["folder"] != str(folder) and owner["inode"] != folder.stat().st_ino


def _process_lives(owner: Owner) -> bool | None:
    """None if the owner's process cannot be seen from here."""
    if not owner.get("kernel") or owner["kernel"] != _kernel():
        return None
    try:
        os.kill(owner["pid"], 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # /proc may hide another user's processes
        return None
    return _born(owner["pid"]) == owner["born"]


def _kernel() -> str | None:
    """A name that all processes share to which a process id means the same."""
    with contextlib.suppress(OSError):
        if Path("/proc/self").readlink().name == str(os.getpid()):
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return f"{boot} {Path('/proc/self/ns/pid').stat().st_ino}"
    return None


def _born(pid: int) -> int | None:
    """When a live process started, which tells it from a later one with the same id."""
    with contextlib.suppress(OSError):
        stat = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if stat[0] == b"Z" else int(stat[19])
    return None


def _own_step() -> str | None:
    job = os.environ.get("SLURM_JOB_ID")
    return job and f"{job}.{os.environ.get('SLURM_STEP_ID', 'batch')}"


def _newest(folder: Path) -> Path | None:
    found = [each for each in folder.iterdir() if each.name.startswith(_PREFIX)]
    return max(
        (each for each in found if each.suffix[1:].isdecimal()), key=_number_of, default=None
    )


def _number_of(path: Path) -> int:
    return int(path.suffix[1:])


def _owner_in(path: Path) -> Owner:
    """Empty if the lock has just been made or released."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return json.loads(retrying(path, path.read_bytes))
    return {}


def _touched_at(path: Path) -> float:
    with path.open("rb") as file:  # NFS may answer a bare `stat` from its cache
        return os.fstat(file.fileno()).st_mtime


def _described(owner: Owner) -> str:
    job = f"job {owner['job']}, " if owner.get("job") else ""
    return f"{job}process {owner['pid']} on {owner['host']}" if owner else "which has just started"
