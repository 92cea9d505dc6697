"""`previous-N/`, where an earlier experiment's files go before a run would overwrite them."""

import filecmp
import functools
import logging
import os
import shutil
import socket
from collections.abc import Collection, Iterable, Iterator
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
_STAY = ".*", "log.txt*", "d2dist_run.json", "events.out.tfevents.*", "previous-*"
_SIGNS_OF_A_RUN = "d2dist_run.json", "config.yaml"
_BEFORE_IT_BEGAN_S = 600  # a run writes during its start-up too, and clocks differ


@dataclass
class Move:
    """The files that go to `to`. The record holds this first, so a killed move can be finished."""

    to: str
    moved: list[str]
    copied: list[str]  # a hook may overwrite these, but they may be the new run's inputs too

    @classmethod
    def of_a_run(
        cls, folder: Path, own: Iterable[str], began: float | None, inputs: Collection[str]
    ) -> "Move":
        """Move the run's `own` files and the subfolders that it has filled, except `inputs`.

        Copy any other file that it may have written. Stock does not record when it `began`.
        """
        is_new = f".{socket.gethostname()}.{os.getpid()}."  # in this process's TensorBoard file
        usual = [path.name for path in matching(folder, _BESIDE_CHECKPOINTS)]
        moved = sorted({*own, *(name for name in usual if is_new not in name)})
        times = [path.lstat().st_mtime for path in matching(folder, ["*"]) if path.name in moved]
        first, last = began or min(times, default=0), max(times, default=0)
        move = cls(next_folder(folder).name, list(moved), [])
        for entry in (path for path in matching(folder, ["*"]) if path.name not in moved):
            written = retrying(folder, lambda: dict(_files_at(entry, folder)))  # noqa: B023
            is_filled = entry.is_dir() and all(first <= time <= last for time in written.values())
            if is_filled and entry.name not in inputs:
                move.moved += written
            elif began is None and entry.suffix == ".pth":
                move.copied += written
            else:
                move.copied += [
                    n for n, time in written.items() if time > first - _BEFORE_IT_BEGAN_S
                ]
        return move

    def carry_out(self, folder: Path) -> None:
        for names, keep in (self.moved, _move), (self.copied, _copy):
            for name in names:
                source, destination = folder / name, folder / self.to / name
                if retrying(folder, functools.partial(_is_pending, source, destination)):
                    keep(source, destination)


def _files_at(path: Path, folder: Path) -> Iterator[tuple[str, float]]:
    """The name within `folder` and the time of each file, but for links and other runs' files."""
    if path.is_symlink() or any(map(path.match, _STAY)) or not os.access(path, os.R_OK):
        return
    if path.is_file():
        yield str(path.relative_to(folder)), path.stat().st_mtime
    elif path.is_dir() and not any((path / name).exists() for name in _SIGNS_OF_A_RUN):
        for child in path.iterdir():
            yield from _files_at(child, folder)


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
    for copy in (place / file.name for place in folders_in(folder)):
        if copy.is_file() and filecmp.cmp(copy, file, shallow=False):
            return None
    return (next_folder(folder) if (destination / file.name).exists() else destination) / file.name


def folders_in(folder: Path) -> list[Path]:
    """Each previous-N/, the oldest first."""
    return [folder / f"previous-{number}" for number in sorted(_numbers(folder))]


def next_folder(folder: Path) -> Path:
    return folder / f"previous-{max(_numbers(folder), default=0) + 1}"


def relocated(weights: str, folder: Path) -> str:
    """Where initial weights are now, if an earlier start in `folder` has moved them."""
    path = Path(weights)
    if weights and not path.exists() and path.resolve().is_relative_to(folder.resolve()):
        for place in reversed(folders_in(folder)):
            if (moved := place / path.resolve().relative_to(folder.resolve())).exists():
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
        writing(destination, lambda: destination.parent.mkdir(parents=True, exist_ok=True))
        write_atomically(destination, write)


def _numbers(folder: Path) -> list[int]:
    ends = (each.name.removeprefix("previous-") for each in matching(folder, ["previous-*"]))
    return [int(end) for end in ends if end.isdecimal()]
