"""The errors that d2dist raises on purpose. Each message names a cause and a fix."""

import contextlib
import difflib
import errno
import numbers
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

_COMES_WITH_DETECTRON2 = {"detectron2", "torch", "torchvision", "fvcore", "omegaconf", "numpy"}
_CLOSE = 0.66

respelt: Callable[[str], str] = str  # a script's run has its own names for the keys in a message


class D2DistError(Exception):
    """A problem that its message explains in full. The command line shows it with no traceback."""

    def __str__(self) -> str:
        return respelt(super().__str__())


class ConfigError(D2DistError, ValueError):
    """An argument, a flag or a config key has a value that cannot be used."""


class DataError(D2DistError, ValueError):
    """The dataset cannot be trained on as it is."""


class SplitError(DataError):
    """A stream would give the same items to several ranks or workers, or would lose some."""


class DataEnded(DataError, StopIteration):
    """The train loader has no more batches."""


class LaunchError(D2DistError, RuntimeError):
    """The ranks could not start together, or one of them failed."""


class CheckpointError(D2DistError, RuntimeError):
    """A checkpoint cannot be written, read or continued."""


class NonFiniteLoss(D2DistError, FloatingPointError):
    """A loss is NaN or infinite."""


class NotInstalledError(D2DistError, ImportError):
    """detectron2, or the torch under it, is missing or too old."""


class Stopped(SystemExit):
    """All ranks agreed to end the run early. It is no fault, but the exit status is not 0."""

    code = os.EX_TEMPFAIL  # SLURM would take 0 to mean that the job is complete


class StoppedEarly(BaseException):
    """The run is complete before `max_iter`. Not an `Exception`, which the trainer would log."""


@contextlib.contextmanager
def explain_missing_detectron2() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in _COMES_WITH_DETECTRON2:
            raise
        raise NotInstalledError(
            f"detectron2 is not installed for {sys.executable} ({error}). It is not on PyPI. "
            f"Run `make setup` in d2dist's checkout and use .venv/bin/python, or "
            f"`conda install -c conda-forge detectron2`, or build facebookresearch/detectron2."
        ) from None


def show_error(text: str) -> None:
    sys.stderr.write(f"d2dist: error: {respelt(text)}\n")
    sys.stderr.flush()


def mark_announced(error: BaseException) -> None:
    """Note that the user has been shown `error`, or the fault on another rank that caused it."""
    vars(error)["d2dist_announced"] = True


def was_announced(error: BaseException) -> bool:
    return vars(error).get("d2dist_announced", False)


def mark_too_large(error: BaseException, images: int) -> None:
    """Note that `error` is a lack of memory in a training pass of that many images."""
    vars(error)["d2dist_too_large"] = images


def too_large_in(error: BaseException) -> int:
    return vars(error).get("d2dist_too_large", 0)


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def did_you_mean(word: object, choices: Iterable[str], shown: str = "{!r}") -> str:
    """A sentence, after a space, that suggests one of `choices`. Empty if none is really close."""
    likeness = {each: _likeness(str(word), each) for each in choices}
    best = max(likeness, key=likeness.__getitem__, default=None)
    return f" Did you mean {shown.format(best)}?" if best and likeness[best] >= _CLOSE else ""


def _likeness(typed: str, real: str) -> float:
    """How alike two names are, from 0 to 1. Words that both start or end with do not count."""
    first, second = (re.split(r"[._/]", each.lower()) for each in (typed, real))
    for end in (0, -1):
        while len(first) > 1 < len(second) and first[end] == second[end]:
            del first[end], second[end]
    return difflib.SequenceMatcher(None, "".join(first), "".join(second)).ratio()


def first_few(items: Sequence, most: int = 4, separator: str = ", ") -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(map(str, items[:most])) + more


def printable(text: object) -> str:
    """`text` on one line, with escapes for what would move a terminal's cursor or fail to print."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def is_int(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def require_choice(name: str, value: Any, choices: Iterable[str]) -> str:
    choices = list(choices)
    if value not in choices:
        raise ConfigError(
            f"{name}={value!r} is not valid.{did_you_mean(value, choices)} "
            f"The choices are {', '.join(choices)}."
        )
    return value


def require_int(name: str, value: Any, low: int, high: int | None = None) -> int:
    if not is_int(value) or value < low or (high is not None and value > high):
        wanted = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ConfigError(f"{name} must be an integer {wanted}, but it is {value!r}.")
    return int(value)


def require_auto_or_int(name: str, value: Any) -> int | str:
    if value != "auto" and not (is_int(value) and value >= 1):
        raise ConfigError(f"{name} must be auto or an integer of at least 1, but it is {value!r}.")
    return value if value == "auto" else int(value)


def require_even_split(total_batch_size: int, world_size: int) -> int:
    """One rank's batch size. A total that the ranks do not divide is refused."""
    total = require_int("total_batch_size", total_batch_size, 1)
    if total % world_size:
        raise ConfigError(
            f"total_batch_size={total} is not divisible by the {world_size} ranks. Set it to a "
            f"multiple such as {total + -total % world_size}, or change the number of ranks."
        )
    return total // world_size
