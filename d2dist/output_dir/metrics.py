"""Reads metrics.json, and says which way a metric improves. No torch."""

import contextlib
import json
import math
import re
from collections import defaultdict
from pathlib import Path

from d2dist.errors import ConfigError

Curves = dict[str, list[tuple[int, float]]]


def usual_mode(metric: str) -> str:
    """Which is better, "min" or "max". A class's name, as in "bbox/AP-hair loss", says nothing."""
    words = re.split(
        r"[\W_]+|(?<=[a-z])(?=[A-Z])", metric.partition("-")[0] if "/" in metric else metric
    )
    return "min" if {"loss", "losses"} & {word.lower() for word in words} else "max"


def read_curves(folder: Path) -> Curves:
    """Each finite number in metrics.json, by iteration."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for line in contents_of(folder / "metrics.json").splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):  # cut short
            iteration = (record := json.loads(line)).pop("iteration")
            for name, value in record.items():
                if math.isfinite(value):
                    curves[name][iteration] = value
    return {name: sorted(points.items()) for name, points in curves.items()}


def contents_of(path: Path) -> bytes:
    """Empty if there is no such file."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
