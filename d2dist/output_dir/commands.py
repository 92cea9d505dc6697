"""Tells which of its commands a requeued job is running again.

SLURM runs the whole batch script anew, and says only how often it has done so.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from d2dist.cluster.job import Job
from d2dist.output_dir.record import Command, Record

_FEWEST_DIGITS_OF_A_TIME = 4


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def commands_of(job: Job, folders: Iterable[str]) -> list[Command]:
    """The commands with which `job` has begun to train in `folders`, the earliest first."""
    found = []
    for folder in dict.fromkeys(folders):
        record = Record.read(Path(folder))
        own = [each for each in record.former_commands + record.commands if job.is_named(each.job)]
        found += [replace(each, folder=folder) for each in own]
    return sorted(found, key=lambda each: each.began)


def earlier_start(now: Command, known: Iterable[Command]) -> Command | None:
    """The one of a job's `known` commands that `now` starts again, if any."""
    found = [each for each in known if now.restart and _starts_again(now, each)]
    return min(
        found,
        key=lambda each: (each.folder != now.folder, each.values_digest != now.values_digest),
        default=None,
    )


def _starts_again(now: Command, earlier: Command) -> bool:
    same_folder = now.folder in (None, earlier.folder)
    same_values = now.values_digest == earlier.values_digest
    if earlier.words is None:
        return same_folder
    if earlier.words != now.words:
        return False
    if earlier.restart == now.restart:  # this attempt has run it, so the script is trying again
        return not earlier.is_finished and same_folder and same_values
    is_dated = not same_folder and _differ_by_a_time(str(now.folder), str(earlier.folder))
    if not earlier.is_finished:
        return same_folder or is_dated or not now.folder_is_typed
    # The script may skip what has finished, and give the next stage its values by the environment.
    is_edited = now.files_digest != earlier.files_digest
    is_in_place = same_folder or (not now.folder_is_typed and (is_dated or is_edited))
    return is_in_place and (same_values or is_edited)


def _differ_by_a_time(one: str, other: str) -> bool:
    """Whether two paths differ as `$(date ...)` makes them, and not as run1 and run2 do."""
    differing = set(Path(one).parts) ^ set(Path(other).parts)
    is_long = all(sum(map(str.isdigit, each)) >= _FEWEST_DIGITS_OF_A_TIME for each in differing)
    return is_long and without_times(one) == without_times(other)


def without_times(text: str) -> str:
    return re.sub(r"\d[\d_:./T-]{2,}\d", "TIME", text)
