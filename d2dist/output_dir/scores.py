"""scores.jsonl: a line for each evaluation, by any command."""

import json
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path

logger = logging.getLogger(__name__)

NAME = "scores.jsonl"
_VERSION = 1


def without_nan(scores: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN, so a score that cannot be computed is null."""
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}


def add_scores(
    folder: Path, scores: Mapping[str, float], iteration: int | None, checkpoint: str | None = None
) -> None:
    """Append the line in one write, since an evaluation may run beside the training."""
    line = {"version": _VERSION, "time": time.time(), "checkpoint": checkpoint}
    text = json.dumps({**line, "iteration": iteration, "scores": without_nan(scores)})
    try:
        with (folder / NAME).open("a+b", buffering=0) as file:
            if file.tell():
                file.seek(-1, 2)
            was_cut_short = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * was_cut_short + text.encode() + b"\n")
    except OSError as error:
        logger.warning(f"The scores are not in {folder / NAME}: {error.strerror}.")
