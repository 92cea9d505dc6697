"""The predictions of an evaluation in progress, so that one that is stopped goes on from there.

Each process appends to a file of its own, and any number of ranks can take the files over.
"""

import contextlib
import json
import secrets
import shutil
from pathlib import Path
from typing import IO

from d2dist.user_code import digest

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


def name_for(*decisive: object) -> str:
    """A name for the predictions that follow from these values."""
    return digest(json.dumps(decisive, sort_keys=True).encode())


def folder_for(output_dir: str, owner: str) -> Path:
    """`owner` keeps the training's journals apart from those of a command beside it."""
    return Path(output_dir, _NAME, owner)


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.parent.rmdir()
