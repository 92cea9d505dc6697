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
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from d2dist.cluster.job import Job, JobAttempt
from d2dist.user_code import digest

logger = logging.getLogger(__name__)

_NAME = ".d2dist-jobs"
_VERSION = 2
_KEPT_FOR_S = 90 * 24 * 3600

_have_saved: set[Job] = set()  # in this process, which knows that even if no note can be written


@dataclass(frozen=True)
class Note:
    attempt: JobAttempt
    folder: str | None = None
    command: str | None = None  # the id of the command that the attempt has run there
    has_saved: bool | None = None  # False if it stopped with nothing saved


def note_command(job: Job, folder: Path, command: str) -> None:
    if not _add(job, Note(job.attempt, str(folder), command)):
        logger.warning(
            f"{_NAME}/ can be written neither where this job was submitted nor in your home. So a "
            f"requeue finds this run only if the config still names {folder}."
        )


def note_progress(job: Job) -> None:
    if job not in _have_saved:
        _have_saved.add(job)
        _add(job, Note(job.attempt, has_saved=True))


def count_stalled_attempts(job: Job) -> int:
    """Note that this attempt stops. Returns how many in a row have stopped with nothing saved."""
    if job in _have_saved:
        return 0
    if not _add(job, Note(job.attempt, has_saved=False)):
        return job.restarts + 1
    notes = read(job)
    stalled = {note.attempt.restart for note in notes if note.has_saved is False}
    stalled -= {note.attempt.restart for note in notes if note.has_saved}
    return len(list(itertools.takewhile(stalled.__contains__, range(job.restarts, -1, -1))))


def read(job: Job) -> list[Note]:
    """The notes of this job, without those of an earlier one that had its id."""
    notes = []
    for path in itertools.chain(*map(_files_in, _places(job))):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # cut short by a kill
            stored = json.loads(path.read_bytes())
            if stored.pop("version") == 1:  # it had only folders
                notes.append(Note(JobAttempt(job.name, 0), stored["folder"]))
            else:
                notes.append(Note(JobAttempt(**stored.pop("attempt")), **stored))
    notes.sort(key=lambda note: note.attempt.submitted or note.attempt.started or 0, reverse=True)
    own: list[Note] = []
    for note in notes:
        if note.attempt.is_among(job.attempt, [later.attempt for later in own]):
            own.append(note)
    return own


def _places(job: Job) -> list[Path]:
    parents = os.environ.get("SLURM_SUBMIT_DIR", "."), os.path.expanduser("~")
    return [Path(parent, _NAME, job.name.replace("/", "-").lstrip("-")) for parent in parents]


def _files_in(place: Path) -> list[Path]:
    with contextlib.suppress(OSError):  # it may be a colleague's
        return list(place.iterdir())
    return []


def _add(job: Job, note: Note) -> bool:
    text = json.dumps({"version": _VERSION, **asdict(note)}).encode()
    for place in _places(job):
        with contextlib.suppress(OSError):
            place.parent.mkdir(exist_ok=True)
            place.mkdir(exist_ok=True)
            (place.parent / ".gitignore").write_text("*\n")
            (place / f"{digest(text)}.json").write_bytes(text)
            os.utime(place)
            _remove_old_jobs(place.parent)
            return True
    return False


def _remove_old_jobs(folder: Path) -> None:
    for place in folder.iterdir():
        with contextlib.suppress(OSError):  # another job may be doing the same
            if place.is_dir() and place.stat().st_mtime < time.time() - _KEPT_FOR_S:
                shutil.rmtree(place)
