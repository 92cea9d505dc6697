"""Tells which of its commands a requeued job is running again.

SLURM runs the whole batch script anew, and says only how often it has done so.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from d2dist.cluster.job import Job
from d2dist.output_dir.record import Command, Record

_SIGNS = "folder", "values_digest"  # among several that fit, these decide, and then the order
_DIGITS_OF_A_TIME = {False: 4, True: 6}  # by whether the earlier command has finished
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_TIME = re.compile(rf"(?:{_MONTH}[_-]?)?\d(?:[\d_:./T-]|{_MONTH}){{2,}}\d")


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


def earlier_start(known: Iterable[Command], as_now: Callable[[Command], Command]) -> Command | None:
    """The one of a job's `known` commands that is starting again, if any.

    `as_now` gives the starting command as it would be with a known one's config files. So an edit
    never shows, and what differs is due to the command line, the environment or the clock.
    """
    found = [(earlier, now) for earlier in known if _starts_again(now := as_now(earlier), earlier)]
    found.sort(key=lambda pair: [getattr(pair[0], k) != getattr(pair[1], k) for k in _SIGNS])
    return found[0][0] if found else None


def _starts_again(now: Command, earlier: Command) -> bool:
    same_folder = now.folder in (None, earlier.folder)
    same_values = now.values_digest == earlier.values_digest
    if not now.restart or earlier.words not in (None, now.words):
        return False
    if earlier.words is None:
        return same_folder
    if earlier.restart == now.restart:  # this attempt has run it, so the script is trying again
        return not earlier.is_finished and same_folder and same_values
    # A script may skip what has finished. So it takes more to pass for a finished command.
    digits = _DIGITS_OF_A_TIME[earlier.is_finished]
    is_in_place = same_folder or _differ_by_a_time(str(now.folder), str(earlier.folder), digits)
    return is_in_place and (same_values or not earlier.is_finished)


def _differ_by_a_time(one: str, other: str, fewest_digits: int) -> bool:
    """Whether two paths differ as `$(date ...)` makes them, and not as run1 and run2 do."""
    differing = set(Path(one).parts) ^ set(Path(other).parts)
    is_long = all(sum(map(str.isdigit, each)) >= fewest_digits for each in differing)
    return is_long and without_times(one) == without_times(other)


def without_times(text: str) -> str:
    return _TIME.sub("TIME", text)
