"""Reads metrics.json, and says which way a metric improves. No torch."""

import contextlib
import functools
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from d2dist.errors import ConfigError

Curves = dict[str, list[tuple[int, float]]]

# The metrics of detectron2's evaluators, and a few that every field reads alike.
_HIGHER_IS_BETTER = re.compile(
    r"m?A[PR](\d+|[smlrcf])?(@\d+)?|[PSR]Q(_th|_st)?|(m|fw|i|B)?IoU(_sup)?|[mp]?ACC"
    r"|(?i:score|accuracy|f1|precision|recall|dice)"
)
_IN_NUMBERS = b"0123456789.e+-"


@functools.cache
def known_mode(metric: str) -> str | None:
    """Give "min" or "max", if it is known. A class's name, as in "AP-hair loss", says nothing."""
    name = metric.partition("-")[0] if "/" in metric else metric
    words = re.split(r"[\W_]+|(?<=[a-z]{2})(?=[A-Z])", name)
    if {"loss", "losses"} & {word.lower() for word in words}:
        return "min"
    return "max" if _HIGHER_IS_BETTER.fullmatch(name.rpartition("/")[2]) else None


def mode_for(metric: str, key: str) -> str:
    """The mode of a metric that was given none. `key` is where to give one."""
    if mode := known_mode(metric):
        return mode
    raise ConfigError(
        f"It is not known whether a higher {metric} is better. Set the mode of {key} to max or min."
    )


def read_curves(
    folder: Path, is_wanted: Callable[[str], bool] | None = None, points: int = 1
) -> Curves:
    """The numbers in metrics.json, by name and iteration. One that is not finite is NaN.

    With `is_wanted`, only the curves that it accepts are whole. The others keep their last point,
    and about `points` more.
    """
    text = contents_of(folder / "metrics.json")
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for line in _lines_for(text, is_wanted, points) if is_wanted else text.split(b"\n"):
        iteration = (record := _parsed(line)).pop("iteration", 0)
        for name, value in record.items():
            curves[name][iteration] = value if math.isfinite(value) else math.nan
    return {name: sorted(points.items()) for name, points in curves.items()}


def contents_of(path: Path) -> bytes:
    """Empty if there is no such file."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def _lines_for(text: bytes, is_wanted: Callable[[str], bool], points: int) -> list[bytes]:
    """The lines that hold a wanted name, the last line of each other kind, and an even sample.

    A long run has thousands of lines with the same names, and parsing them all would take most of
    the time of `d2dist status`. Without their numbers, such lines are equal.
    """
    lines = io.BytesIO(text).readlines()  # several times as fast as `split`
    kinds = io.BytesIO(text.translate(None, _IN_NUMBERS)).readlines()
    last = {kind: number for number, kind in enumerate(kinds)}
    wanted = {kind for kind, n in last.items() if any(map(is_wanted, _parsed(lines[n])))}
    numbers = {*last.values(), *(number for number, kind in enumerate(kinds) if kind in wanted)}
    numbers.update(range(0, len(lines), max(1, len(lines) // points)))
    return [lines[number] for number in sorted(numbers)]


def _parsed(line: bytes) -> dict[str, Any]:
    """Empty if a kill has cut the line short, or if it is another program's."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if type((record := json.loads(line))["iteration"]) is int:
            return {name: v for name, v in record.items() if type(v) in (float, int)}
    return {}
