"""scores.jsonl: a line for each evaluation, by any command. No torch."""

import contextlib
import json
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypedDict

from d2dist.output_dir.metrics import contents_of

logger = logging.getLogger(__name__)

NAME = "scores.jsonl"
_VERSION = 2
_LOCK, _LONGEST_WRITE_S = ".d2dist.scores.lock", 10


class Test(TypedDict):
    name: str  # its datasets' names, for a reader
    id: str  # a digest of its images, labels, settings and code


Tests = dict[str, Test]  # by the word that leads their metrics' names. A lone set's is empty


@dataclass(frozen=True)
class Scored:
    """An evaluation. What version 1 did not store is None or empty."""

    scores: dict[str, float | None]
    iteration: int | None
    tests: Tests = field(default_factory=dict)
    weights: str | None = None  # a digest
    checkpoint: str | None = None  # None during the training
    is_of_this_run: bool = True  # False for other weights, which were only scored here
    time: float = field(default_factory=time.time)


def test_of(metric: str, tests: Tests) -> tuple[str, Test | None]:
    """The word that leads `metric` in `tests`, and the test that gave it."""
    name = metric.removeprefix("no_ema/")
    word = max((w for w in tests if f"{name}/".startswith(f"{w}/")), key=len, default="")
    return word, tests.get(word)


def without_nan(scores: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN, so a score that cannot be computed is null."""
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}


def add_scores(folder: Path, scored: Scored) -> None:
    line = json.dumps({"version": _VERSION, **asdict(scored)}).encode()
    try:
        with _alone_in(folder), (folder / NAME).open("a+b", buffering=0) as file:
            if file.tell():
                file.seek(-1, 2)
            was_cut_short = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * was_cut_short + line + b"\n")
            os.fsync(file.fileno())
    except OSError as error:
        logger.warning(f"The scores are not in {folder / NAME}: {error.strerror}.")


def read_scores(folder: Path) -> list[Scored]:
    """The evaluations of the folder's own run, the earliest first."""
    found = []
    for line in contents_of(folder / NAME).splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):  # cut short
            stored = json.loads(line)
            if stored.pop("version") == 1 and stored["checkpoint"]:
                stored["is_of_this_run"] = (
                    Path(stored["checkpoint"]).parent.name == folder.resolve().name
                )
            found.append(Scored(**stored))
    return [scored for scored in found if scored.is_of_this_run]


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Appends by two NFS clients overwrite each other, unless each opens the file in its turn."""
    lock, seen, since = folder / _LOCK, None, time.monotonic()
    while True:
        with contextlib.suppress(FileExistsError):
            lock.mkdir()
            break
        with contextlib.suppress(FileNotFoundError):
            if (made := lock.stat().st_mtime_ns) != seen:
                seen, since = made, time.monotonic()
            elif time.monotonic() > since + _LONGEST_WRITE_S:  # its writer was killed
                lock.rmdir()
        time.sleep(0.02)
    try:
        yield
    finally:
        with contextlib.suppress(FileNotFoundError):
            lock.rmdir()
