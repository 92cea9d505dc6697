"""Keeps a script that only runs to be scored from destroying files, as at a training's start."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from d2dist.compat import patched

_REMOVALS = "os.remove", "os.rename", "os.rmdir", "os.truncate", "shutil.rmtree"


class WouldDestroy(BaseException):
    """It holds the path. A script's handlers of an `Exception` let it through."""


@contextlib.contextmanager
def sparing(is_spared: Callable[[Path], bool]) -> Iterator[None]:
    """Raise `WouldDestroy` before a path that exists and `is_spared` is removed or overwritten."""
    is_on, save = True, torch.save

    def check(*paths: Any) -> None:
        for path in (Path(os.fsdecode(p)) for p in paths if isinstance(p, str | bytes | Path)):
            if path.exists() and "__pycache__" not in path.parts and is_spared(path.resolve()):
                raise WouldDestroy(path)

    def audit(event: str, args: tuple) -> None:
        if is_on and event in _REMOVALS:
            check(*args[:2])
        elif is_on and event == "open" and args[2] & os.O_TRUNC:
            check(args[0])

    def checked_save(value: Any, f: Any, *args: Any, **kwargs: Any) -> None:  # it opens `f` in C++
        check(f if is_on else None)
        save(value, f, *args, **kwargs)

    sys.addaudithook(audit)  # which cannot be removed
    try:
        with patched(torch, save=checked_save):
            yield
    finally:
        is_on = False
