"""`previous-N/`, where an earlier experiment's files go before a run would overwrite them."""

import functools
import logging
import os
import shutil
import socket
from collections.abc import Iterable
from pathlib import Path

from d2dist.output_dir.filesystem import retrying, writing

logger = logging.getLogger(__name__)

CHECKPOINTS = (f"*_{'[0-9]' * 7}.pth", "*_final.pth")
_RESULTS = (*CHECKPOINTS, "model_best.pth", "metrics.json")
_BESIDE_THEM = (
    *("last_checkpoint", "events.out.tfevents.*", "bad_samples.jsonl"),
    *("d2dist_attempts.jsonl", "d2dist_wandb.json"),
    *("inference", "coco_instances_results.json", "instances_predictions.pth"),
)


def holds_results(folder: Path) -> bool:
    return retrying(folder, lambda: any(f.stat().st_size for f in matching(folder, _RESULTS)))


def files_of_a_run(folder: Path, also: Iterable[str]) -> list[Path]:
    """A run's files, except the logs, which are appended to, and this process's TensorBoard log."""
    own = f".{socket.gethostname()}.{os.getpid()}."
    found = matching(folder, (*_RESULTS, *_BESIDE_THEM, *also))
    return [each for each in found if own not in each.name]


def next_folder(folder: Path) -> Path:
    return folder / f"previous-{max(_numbers(folder), default=0) + 1}"


def move(files: Iterable[Path], destination: Path) -> None:
    writing(destination, lambda: destination.mkdir(exist_ok=True))
    for file in files:
        writing(destination, lambda: file.rename(destination / file.name))  # noqa: B023


def keep_side_files(folder: Path, destination: Path) -> None:
    """Link or copy each `.pth` that is left. A hook may overwrite it, but an input has to stay."""

    def keep(file: Path) -> None:
        try:
            os.link(file, destination / file.name)
        except OSError:  # a filesystem without hard links
            shutil.copy2(file, destination)

    for file in filter(Path.is_file, matching(folder, ["*.pth"])):
        writing(destination, functools.partial(keep, file))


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


def _numbers(folder: Path) -> list[int]:
    ends = (each.name.removeprefix("previous-") for each in matching(folder, ["previous-*"]))
    return [int(end) for end in ends if end.isdecimal()]
