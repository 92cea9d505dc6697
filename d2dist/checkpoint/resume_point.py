"""Finds the newest checkpoint that is complete, and that every rank can see."""

import logging
import os
import pickle
import re
import socket
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.utils import comm

from d2dist.checkpoint.format import RunState
from d2dist.checkpoint.run_folder import RunFolder, appears
from d2dist.compat import load_checkpoint
from d2dist.distributed.together import on_all_ranks, on_main_rank
from d2dist.errors import CheckpointError

logger = logging.getLogger(__name__)

# How reading fails on damaged bytes. None of these is how torch refuses a call.
_DAMAGED_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, struct.error)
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
    point = on_main_rank(lambda: _newest_complete(folder, resume))
    if point is not None:
        on_all_ranks(lambda: _require_visible(point))
    return point


def _newest_complete(folder: RunFolder, resume: bool) -> ResumePoint | None:
    folder.claim()
    problems = []
    for name in folder.candidates(resume):
        path = folder.path / name
        try:
            state = RunState.take_from(_read(path), path)
        except (_Corrupt, OSError) as error:
            why = "missing" if isinstance(error, FileNotFoundError) else "corrupt or unreadable"
            problems.append(f"{name} is {why}")
            continue
        if problems:
            logger.warning(f"{'; '.join(problems)}. Falling back to {name}.")
        return ResumePoint(path, path.stat().st_size, state.train_seed if state else None)
    if problems:
        raise CheckpointError(
            f"No checkpoint in {folder.path} is complete: {'; '.join(problems[:5])}. Restore one, "
            f"or start a new run without --resume."
        )
    return None


def _read(path: Path) -> dict[str, Any]:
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
        except _DAMAGED_ZIP as error:
            raise _Corrupt from error
    if damaged:
        raise _Corrupt
    return True


def _require_visible(point: ResumePoint) -> None:
    path = point.path
    if not appears(lambda: os.access(path, os.R_OK) and path.stat().st_size == point.size):
        raise CheckpointError(
            f"Rank {comm.get_rank()} on {socket.gethostname()} cannot see {point.path} as the "
            f"main rank does. Put train.output_dir on a filesystem that all nodes share."
        )
