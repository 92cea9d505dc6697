"""Finds the newest checkpoint that is complete, and that every rank can see."""

import contextlib
import errno
import logging
import os
import pickle
import re
import socket
import struct
import time
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from detectron2.utils import comm

from d2dist.checkpoint.format import RunState
from d2dist.compat import load_checkpoint
from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.errors import CheckpointError
from d2dist.output_dir.filesystem import appears, os_error_behind, retrying
from d2dist.output_dir.record import Record
from d2dist.output_dir.run_folder import RunFolder
from d2dist.start.plan import ResumePoint

logger = logging.getLogger(__name__)

# The errors that damaged bytes cause. torch raises none of these when it only refuses a call.
_DAMAGED_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, struct.error)
_DAMAGED_PICKLE = (pickle.UnpicklingError, EOFError, IndexError, struct.error)
_DAMAGED_FOR_TORCH = re.compile(r"PytorchStreamReader|inline_container|unexpected EOF")
# EINVAL is here since a damaged archive can ask to seek before its start, or beyond any file's end.
_NO_SUCH_CHECKPOINT = (errno.ENOENT, errno.EISDIR, errno.ENAMETOOLONG, errno.EINVAL)
_SECOND_READ_AFTER_S = 1
_LEGACY_HEADER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)  # before torch 1.6


class _Corrupt(Exception):
    """A file does not hold the bytes that were written to it."""


def newest_complete(folder: RunFolder, *, only_its_own: bool = False) -> ResumePoint | None:
    """The first of the folder's candidates that is not corrupt. None if there is no candidate."""
    problems = []
    for name in folder.candidates(only_its_own=only_its_own):
        path = folder.path / name
        try:
            point = retrying(path, lambda: _point_at(path))  # noqa: B023
        except (_Corrupt, OSError) as error:
            cause = os_error_behind(error)
            if cause and cause.errno not in _NO_SUCH_CHECKPOINT:
                raise CheckpointError(f"Cannot read {path}: {cause}. Mend that first.") from None
            why = "missing" if isinstance(error, FileNotFoundError) else "corrupt"
            problems.append(f"{name} is {why}")
            continue
        if problems:
            logger.warning(f"{'; '.join(problems)}. Falling back to {name}.")
        return point
    if problems:
        raise CheckpointError(
            f"No checkpoint in {folder.path} is complete: {'; '.join(problems[:5])}. Restore one, "
            f"or start a new run without --resume."
        )
    return None


def read_checkpoint(path: Path, shown_as: Path | None = None) -> dict[str, Any]:
    try:
        return retrying(path, lambda: _read(path))
    except (_Corrupt, OSError) as error:
        why = os_error_behind(error) or "it is corrupt, or no checkpoint"
        raise CheckpointError(
            f"Cannot read {shown_as or path}: {why}. Give another file."
        ) from None


def _point_at(path: Path) -> ResumePoint:
    contents = _read(path)
    point = ResumePoint(path, contents.get("iteration", -1) + 1, size=path.stat().st_size)
    if (state := RunState.take_from(contents, path)) is None:
        return point
    command = Record.read(path.parent).command(state.command)  # it has the config's texts too
    config = command.config if command else state.config
    return replace(point, train_seed=state.train_seed, command=state.command, config=config)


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
        if "file read failed" in str(error) and is_archive:
            time.sleep(_SECOND_READ_AFTER_S)  # torch does not say whether the filesystem failed
            with contextlib.suppress(RuntimeError):
                return load_checkpoint(path, mmap=True)
        if _DAMAGED_FOR_TORCH.search(str(error)):  # in a header field that zipfile does not read
            raise _Corrupt from error
        raise


def _verify(path: Path) -> bool:
    """Whether `path` is a zip archive. If so, verify its checksums, which torch.load does not."""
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


def require_visible(point: ResumePoint | None) -> None:
    """Raise on all ranks if one does not see the main rank's file. Every rank must call this."""

    def check(path: Path, size: int) -> None:
        if not appears(lambda: os.access(path, os.R_OK) and path.stat().st_size == size):
            raise CheckpointError(
                f"Rank {comm.get_rank()} on {socket.gethostname()} cannot see {path} as the "
                f"main rank does. Put train.output_dir on a filesystem that all nodes share."
            )

    if point is not None:
        on_all_ranks(lambda: retrying(point.path, lambda: check(point.path, point.size)))
