"""d2dist_attempts.jsonl: a line for each time that a run began to train. No torch."""

import contextlib
import json
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from d2dist.errors import CheckpointError

NAME = "d2dist_attempts.jsonl"
VERSION = 1


@dataclass
class Attempt:
    """One line of the file. Durations are in seconds, dates in Unix time, and None is unknown."""

    # start_step and end_step: how many steps were done when the attempt began, and are done now.
    start_step: int
    end_step: int
    saved_step: int | None = None  # how many steps the newest checkpoint holds
    max_iter: int | None = None
    # "running" until the attempt has ended as "stopped", "failed" or "finished".
    state: str = "running"
    reason: str | None = None
    job: str | None = None
    restart: int | None = None
    nodes: list[str] = field(default_factory=list)
    ranks: int | None = None
    started: float | None = None
    updated: float | None = None
    # The time spent on "training", "data", "saving" and "evaluating".
    seconds: dict[str, float] = field(default_factory=dict)
    # The names of the scores in metrics.json, from releases that had not all in scores.jsonl.
    metrics: list[str] = field(default_factory=list)
    best: dict[str, str] | None = None  # the `metric` and `mode` of `train.best_checkpoint`
    # Lines that release 0.2 wrote lack the rest.
    seed: int | None = None  # the config on record hides one that comes from the environment
    data: str | None = None  # digests of a planned loader's images and annotations
    # The old and the new value of each setting that differs from the resumed checkpoint's.
    changes: dict[str, list] = field(default_factory=dict)
    micro_batch_size: int | None = None  # the images in a pass, split or not
    slow_ranks: list[dict[str, Any]] | None = None  # as last judged. None if it never was
    data_wait: dict[str, Any] | None = None  # the `share` of the time, and `advice`, if it is long
    too_large: int | None = None  # the images in a pass that ran out of memory, and so ended it
    # By a check's name: a digest of its `input`, and its `warnings`. A resume carries them over.
    checks: dict[str, dict[str, Any]] = field(default_factory=dict)


class AttemptLine:
    """This attempt's line, rewritten in place, quickly enough for each step. It ignores OSError."""

    def __init__(self, folder: Path) -> None:
        self._file: int | None = None
        self._start = self._length = 0
        with contextlib.suppress(OSError):
            self._file = os.open(folder / NAME, os.O_RDWR | os.O_CREAT, 0o666)
            self._start = os.fstat(self._file).st_size
            if self._start and os.pread(self._file, 1, self._start - 1) != b"\n":  # cut short
                self._start += os.pwrite(self._file, b"\n", self._start)

    def write(self, attempt: Attempt, *, sync: bool = False) -> None:
        line = json.dumps({"version": VERSION, **vars(attempt)}).encode().ljust(self._length)
        self._length = len(line)
        with contextlib.suppress(OSError):
            if self._file is not None:
                os.pwrite(self._file, line + b"\n", self._start)
                if sync:
                    os.fsync(self._file)

    def close(self) -> None:
        file, self._file = self._file, None
        with contextlib.suppress(OSError):
            if file is not None:
                os.close(file)


def too_large_since(folder: Path, step: int) -> int | None:
    """The fewest images in a pass that has run out of memory, at `step` or later."""
    sizes = [each.too_large for each in read_attempts(folder) if each.end_step >= step]
    return min(filter(None, sizes), default=None)


def read_attempts(folder: Path) -> list[Attempt]:
    path, attempts = folder / NAME, []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # cut short, or damaged
            record = json.loads(line)
            if record["version"] > VERSION:
                raise CheckpointError(f"{path} is from a later d2dist. Upgrade this one.")
            known = record.keys() & {each.name for each in fields(Attempt)}
            attempt = Attempt(**{name: record[name] for name in known})
            if 0 <= attempt.start_step <= attempt.end_step:
                attempts.append(attempt)
    return attempts
