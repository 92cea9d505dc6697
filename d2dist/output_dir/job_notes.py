"""What a job's next attempt must know before it has found a folder.

The notes are where the job was submitted, or else in the user's home. Each is a file of its own,
since a job's commands may run at once on several nodes.
"""

import contextlib
import itertools
import json
import logging
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from d2dist.cluster.job import Job
from d2dist.output_dir.commands import digest, without_times

logger = logging.getLogger(__name__)

_NAME = ".d2dist-jobs"
_VERSION = 1
_KEPT_FOR_S = 90 * 24 * 3600


def note_folder(job: Job, folder: str) -> None:
    if not _add(job, {"folder": folder}):
        logger.warning(
            f"{_NAME}/ can be written neither where this job was submitted nor in your home. So a "
            f"requeue finds this run only if the config still names {folder}."
        )


def folders_of(job: Job) -> list[str]:
    """The folders in which the job has begun to train."""
    return [each["folder"] for each in _read(job) if "folder" in each]


def count_stalled_attempt(job: Job) -> int:
    """Note that this command stops with nothing saved. Returns how often in a row it has."""
    command = digest(without_times(str(sys.argv)))
    if not _add(job, {"stalled": command, "restart": job.restarts}):
        return job.restarts + 1
    stalled = {each["restart"] for each in _read(job) if each.get("stalled") == command}
    return len(list(itertools.takewhile(stalled.__contains__, range(job.restarts, -1, -1))))


def _places(job: Job) -> list[Path]:
    parents = os.environ.get("SLURM_SUBMIT_DIR", "."), os.path.expanduser("~")
    return [Path(each, _NAME, job.name.replace("/", "-").lstrip("-")) for each in parents]


def _add(job: Job, note: dict[str, Any]) -> bool:
    for place in _places(job):
        with contextlib.suppress(OSError):
            place.parent.mkdir(exist_ok=True)
            place.mkdir(exist_ok=True)
            (place.parent / ".gitignore").write_text("*\n")
            (place / f"{digest(note)}.json").write_text(json.dumps({"version": _VERSION, **note}))
            os.utime(place)
            _remove_old_jobs(place.parent)
            return True
    return False


def _read(job: Job) -> list[dict[str, Any]]:
    notes = []
    for path in (each for place in _places(job) for each in sorted(place.glob("*.json"))):
        with contextlib.suppress(OSError, ValueError):  # cut short by a kill
            notes.append(json.loads(path.read_bytes()))
    return notes


def _remove_old_jobs(folder: Path) -> None:
    for each in folder.iterdir():
        with contextlib.suppress(OSError):  # another job may be doing the same
            if each.is_dir() and each.stat().st_mtime < time.time() - _KEPT_FOR_S:
                shutil.rmtree(each)
