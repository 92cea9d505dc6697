"""The checkpoint's format, and finding the newest whole file. docs/preemption.md describes both."""

import logging
import os
import pickle
import re
import socket
import struct
import time
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.utils import comm
from omegaconf import ListConfig

from d2dist.checkpoint.run_folder import RunFolder
from d2dist.compat import globals_that_load_refuses, load_checkpoint
from d2dist.distributed.together import on_all_ranks, on_main_rank
from d2dist.errors import CheckpointError

logger = logging.getLogger(__name__)

KEY = "d2dist"
VERSION = 1
_APPEARS_WITHIN_S = 5  # a network filesystem may show a new file late

# How reading fails on damaged bytes. None of these is how torch refuses a call.
_DAMAGED_ARCHIVE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    RuntimeError,
    struct.error,
)
_DAMAGED_PICKLE = (pickle.UnpicklingError, EOFError, IndexError, struct.error)
_DAMAGED_FOR_TORCH = re.compile(r"PytorchStreamReader|inline_container|unexpected EOF")
_LEGACY_HEADER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)  # before torch 1.6


class _Corrupt(Exception):
    """A file does not hold the bytes that were written to it."""


@dataclass(frozen=True)
class ResumePoint:
    path: Path
    size: int
    train_seed: int | None


def find_resume_point(output_dir: str, resume: bool) -> ResumePoint | None:
    """Claim the folder, and agree on the checkpoint to continue from. Every rank must call this."""
    folder = RunFolder(output_dir)
    point = on_main_rank(lambda: _newest_whole(folder, resume))
    if point is not None:
        on_all_ranks(lambda: _require_visible(point))
    return point


def plain(state: Any) -> Any:
    """`state` in the types that `torch.load(weights_only=True)` accepts."""
    if isinstance(state, Mapping):
        converted = {plain(key): plain(value) for key, value in state.items()}
        return Counter(converted) if isinstance(state, Counter) else converted
    if isinstance(state, list | ListConfig | tuple):
        return (tuple if isinstance(state, tuple) else list)(map(plain, state))
    if isinstance(state, np.generic):
        return state.item()
    if isinstance(state, np.ndarray):
        return torch.tensor(state) if state.dtype.kind in "biufc" else plain(state.tolist())
    return state


def warn_if_unloadable(path: Path) -> None:
    """Say now what would otherwise show only when the job comes back."""
    if refused := globals_that_load_refuses(path):
        logger.warning(
            f"{path} holds {', '.join(refused)}, which torch.load will refuse on resume. Have "
            f"state_dict return only numbers, strings, tensors, lists and dicts."
        )


def _newest_whole(folder: RunFolder, resume: bool) -> ResumePoint | None:
    folder.claim()
    problems = []
    for name in folder.candidates(resume):
        path = folder.path / name
        try:
            part = _read_whole(path).get(KEY, {})
        except (_Corrupt, OSError) as error:
            why = "is missing" if isinstance(error, FileNotFoundError) else "is torn or unreadable"
            problems.append(f"{name} {why}")
            continue
        if part.get("version", VERSION) > VERSION:
            raise CheckpointError(
                f"{path} has format version {part['version']}, and this d2dist reads up to version "
                f"{VERSION}. Upgrade d2dist, or start from its weights with train.init_checkpoint."
            )
        if problems:
            logger.warning(f"{'; '.join(problems)}. Falling back to {name}.")
        return ResumePoint(path, path.stat().st_size, part.get("train_seed"))
    if problems:
        raise CheckpointError(
            f"No checkpoint in {folder.path} is whole: {'; '.join(problems[:5])}. Restore one, or "
            f"start a new run without --resume."
        )
    return None


def _read_whole(path: Path) -> dict[str, Any]:
    is_archive = _verify(path)
    try:
        return load_checkpoint(path, mmap=is_archive)
    except _DAMAGED_PICKLE as error:
        if "weights_only" in str(error):
            raise CheckpointError(
                f"{path} holds objects, or has a format, that torch.load refuses. If you trust it, "
                f"set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
            ) from None
        if not is_archive:  # the legacy format has no checksums
            raise _Corrupt from error
        raise
    except RuntimeError as error:
        if _DAMAGED_FOR_TORCH.search(str(error)):  # in a header field that zipfile does not read
            raise _Corrupt from error
        raise


def _verify(path: Path) -> bool:
    """Whether it is a zip archive. If so, its checksums are verified, which torch.load omits."""
    with path.open("rb") as file:
        if file.read(len(_LEGACY_HEADER)) == _LEGACY_HEADER:
            return False
        try:
            with zipfile.ZipFile(file) as archive:
                damaged = archive.testzip()
        except _DAMAGED_ARCHIVE as error:
            raise _Corrupt from error
    if damaged:
        raise _Corrupt
    return True


def _require_visible(point: ResumePoint) -> None:
    deadline = time.monotonic() + _APPEARS_WITHIN_S
    while not (os.access(point.path, os.R_OK) and point.path.stat().st_size == point.size):
        if time.monotonic() > deadline:
            raise CheckpointError(
                f"Rank {comm.get_rank()} on {socket.gethostname()} cannot see {point.path} as the "
                f"main rank does. Put train.output_dir on a filesystem that all nodes share."
            )
        time.sleep(0.2)
