"""The predictions of an evaluation in progress, so that one that is stopped goes on from there.

Each process appends to a file of its own, and any number of ranks can take the files over.
"""

import contextlib
import secrets
import shutil
from pathlib import Path
from typing import IO

_NAME = ".d2dist.predictions"
_VERSION = 1

has_grown = False  # whether this process has added a line, which counts as progress


class Journal:
    """One evaluator's lines. It ignores OSError, since the evaluation needs none of them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None

    def lines(self) -> list[bytes]:
        found = []
        for path in sorted(self._folder.glob(f"*.v{_VERSION}.jsonl")):
            with contextlib.suppress(OSError):
                found += path.read_bytes().split(b"\n")[:-1]  # a kill may have cut the last short
        return found

    def append(self, line: bytes) -> None:
        global has_grown
        with contextlib.suppress(OSError):
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                path = self._folder / f"{secrets.token_hex(4)}.v{_VERSION}.jsonl"
                self._file = path.open("wb", buffering=0)
            self._file.write(line + b"\n")
            has_grown = True

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def folder_for(output_dir: str, owner: str) -> Path:
    """`owner` keeps the training's journals apart from those of a command beside it."""
    return Path(output_dir, _NAME, owner)


def remove(*folders: Path) -> None:
    """Also remove the folders of journals above them, once those are empty."""
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
        for parent in (path for path in folder.parents[:2] if _NAME in path.parts[-2:]):
            with contextlib.suppress(OSError):
                parent.rmdir()
