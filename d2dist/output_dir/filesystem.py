"""Reading and writing on a shared filesystem, which may fail for a moment or show a file late."""

import contextlib
import errno
import functools
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

from d2dist.errors import CheckpointError, D2DistError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DRAFT = ".d2dist.{}.partial"
_RETRY_FOR_S = 30
_APPEARS_WITHIN_S = 5
_TRANSIENT = (
    *(errno.ESTALE, errno.EIO, errno.EREMOTEIO, errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT),
    *(errno.ENOTCONN, errno.ESHUTDOWN, errno.ECOMM, errno.EHOSTDOWN, errno.EHOSTUNREACH),
)


def os_error_behind(error: BaseException | None) -> OSError | None:
    """The `OSError` that caused `error`, if any. zipfile and torch hide it in their own errors."""
    if isinstance(error, RuntimeError) and not isinstance(error, D2DistError):
        for number in _TRANSIENT:
            if os.strerror(number) in str(error):
                return OSError(number, os.strerror(number))
    if error is None or isinstance(error, D2DistError):
        return None
    return error if isinstance(error, OSError) else os_error_behind(error.__context__)


def retrying(path: Path, work: Callable[[], T]) -> T:
    """The result of `work`, which is run again while the filesystem of `path` is failing."""
    deadline, pause = time.monotonic() + _RETRY_FOR_S, 0.0
    while True:
        try:
            return work()
        except Exception as error:
            cause = os_error_behind(error)
            if cause is None or cause.errno not in _TRANSIENT:
                raise
        if time.monotonic() >= deadline:
            raise CheckpointError(
                f"The filesystem has been failing on {path} for {_RETRY_FOR_S} s: {cause}. "
                f"Once it works again, continue with --resume."
            )
        if not pause:
            logger.warning(f"{path}: {cause}. Trying again for up to {_RETRY_FOR_S} s.")
        time.sleep(pause := min(2 * pause + 0.1, 2))


def reading(weights: str, load: Callable[[], T]) -> T:
    """Call `load` with retries, unless `weights` is a URL, whose errors aren't the filesystem's."""
    return load() if "://" in weights else retrying(Path(weights), load)


def appears(is_there: Callable[[], bool]) -> bool:
    """Wait briefly for a file that another node wrote."""
    deadline = time.monotonic() + _APPEARS_WITHIN_S
    while not is_there() and time.monotonic() < deadline:
        time.sleep(0.2)
    return is_there()


def writing(path: Path, write: Callable[[], object]) -> None:
    """Call `write`, with retries, and with one clear error if the disk is full."""
    try:
        retrying(path, write)
    except (OSError, RuntimeError) as error:
        if (cause := os_error_behind(error)) is None:
            raise
        raise cannot_write(path, cause) from None


def cannot_write(path: Path, cause: OSError) -> CheckpointError:
    return CheckpointError(
        f"Cannot write {path}: {cause}. Earlier checkpoints are intact. If the disk or quota is "
        f"full, free some space, and continue with --resume."
    )


def write_atomically(path: Path, contents: bytes | Callable[[IO[bytes]], Any]) -> None:
    """Write to a temporary file, which takes the name `path` once it is complete and on disk."""
    draft = path.with_name(_DRAFT.format(path.name))

    def write() -> None:
        try:
            with draft.open("wb") as file:
                contents(file) if callable(contents) else file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink(missing_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        with contextlib.suppress(OSError):  # some network filesystems cannot sync a folder
            os.fsync(folder)
        os.close(folder)

    writing(path, write)


def remove_drafts(folder: Path) -> None:
    """Delete the temporary files that `write_atomically` left when a run was killed."""
    for draft in retrying(folder, lambda: list(folder.glob(_DRAFT.format("*")))):
        retrying(draft, functools.partial(draft.unlink, missing_ok=True))
