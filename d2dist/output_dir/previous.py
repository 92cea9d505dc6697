"""`previous-N/`, where an earlier experiment's files go before a run would overwrite them."""

import filecmp
import functools
import logging
import os
import shutil
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from d2dist.output_dir.filesystem import retrying, write_atomically, writing

logger = logging.getLogger(__name__)

# What detectron2 and d2dist write beside the checkpoints. The logs stay, and are appended to.
_BESIDE_CHECKPOINTS = (
    *("last_checkpoint", "metrics.json", "events.out.tfevents.*", "bad_samples.jsonl"),
    *("scores.jsonl", "lvis_instances_results.json"),
    *("d2dist_attempts.jsonl", "d2dist_wandb.json", "d2dist_config.json"),
    *("inference", "coco_instances_results.json", "instances_predictions.pth"),
)
_NEVER_COPIED = ".*", "log.txt*", "d2dist_run.json", "events.out.tfevents.*"
_BEFORE_IT_BEGAN_S = 600  # a run writes during its start-up too, and clocks differ


@dataclass
class Move:
    """The files that go to `to`. The record holds this first, so a killed move can be finished."""

    to: str
    moved: list[str]
    copied: list[str]  # a hook may overwrite these, but they may be the new run's inputs too

    @classmethod
    def of_a_run(cls, folder: Path, own: Iterable[str], began: float | None) -> "Move":
        """Move the run's `own` files, and copy any other that it may have written."""

        def may_have_written(file: Path) -> bool:
            if file.is_symlink() or not file.is_file() or any(map(file.match, _NEVER_COPIED)):
                return False
            if began is None:
                return file.suffix == ".pth"
            return file.stat().st_mtime > began - _BEFORE_IT_BEGAN_S

        is_new = f".{socket.gethostname()}.{os.getpid()}."  # in this process's TensorBoard file
        usual = [each.name for each in matching(folder, _BESIDE_CHECKPOINTS)]
        moved = sorted({*own, *(name for name in usual if is_new not in name)})
        others = [each for each in matching(folder, ["*"]) if each.name not in moved]
        copied = retrying(folder, lambda: [each.name for each in others if may_have_written(each)])
        return cls(next_folder(folder).name, moved, copied)

    def carry_out(self, folder: Path) -> None:
        for name in [*self.moved, *self.copied]:
            keep = _move if name in self.moved else _copy
            source, destination = folder / name, folder / self.to / name
            if retrying(folder, functools.partial(_is_pending, source, destination)):
                keep(source, destination)


def set_aside(file: Path, folder: Path, destination: Path) -> None:
    """Save a file of `folder` that is about to be overwritten, unless previous-N/ has its copy."""
    if place := _place_for(file, folder, destination):
        _move(file, place)
        logger.warning(f"{file.name} is not on record as this run's. It is now {place}.")


def copy_aside(file: Path, folder: Path, destination: Path) -> Path | None:
    if place := _place_for(file, folder, destination):
        _copy(file, place)
    return place


def _place_for(file: Path, folder: Path, destination: Path) -> Path | None:
    for copy in (folder / f"previous-{number}" / file.name for number in _numbers(folder)):
        if copy.is_file() and filecmp.cmp(copy, file, shallow=False):
            return None
    return (next_folder(folder) if (destination / file.name).exists() else destination) / file.name


def next_folder(folder: Path) -> Path:
    return folder / f"previous-{max(_numbers(folder), default=0) + 1}"


def relocated(weights: str, folder: Path) -> str:
    """Where initial weights are now, if an earlier start in `folder` has moved them."""
    path = Path(weights)
    if weights and not path.exists() and path.parent.resolve() == folder.resolve():
        for number in sorted(_numbers(folder), reverse=True):
            if (moved := folder / f"previous-{number}" / path.name).exists():
                logger.warning(f"An earlier start has moved {weights}. Loading {moved}.")
                return str(moved)
    return weights


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    def look() -> list[Path]:  # `glob` would hide an error
        names = sorted(folder.iterdir()) if folder.exists() else []
        return [each for each in names if any(map(each.match, patterns)) and each.exists()]

    return retrying(folder, look)


def _is_pending(source: Path, destination: Path) -> bool:
    return source.exists() and not destination.exists()


def _move(source: Path, destination: Path) -> None:
    writing(destination, lambda: destination.parent.mkdir(parents=True, exist_ok=True))
    writing(destination, lambda: source.rename(destination))


def _copy(source: Path, destination: Path) -> None:
    """A real copy, since a hard link would change with the file."""

    def write(file: IO[bytes]) -> None:
        with source.open("rb") as original:
            shutil.copyfileobj(original, file)

    if os.access(source, os.R_OK):
        writing(destination, lambda: destination.parent.mkdir(exist_ok=True))
        write_atomically(destination, write)


def _numbers(folder: Path) -> list[int]:
    ends = (each.name.removeprefix("previous-") for each in matching(folder, ["previous-*"]))
    return [int(end) for end in ends if end.isdecimal()]
