"""Samples that cannot be read: what counts as one, and how many may be replaced."""

import errno
import json
import logging
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from detectron2.data.detection_utils import SizeMismatchError, read_image
from PIL import Image

from d2dist.errors import DataError

logger = logging.getLogger(__name__)

FILE_NAME = "bad_samples.jsonl"
_VERSION = 1
_UNREADABLE = (EOFError, zipfile.BadZipFile, zlib.error, Image.DecompressionBombError)
# These errnos are the file's fault. Any other is the filesystem's or the network's, and may pass.
_OF_THE_FILE = (None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EACCES, errno.EINVAL)
_PHOTOGRAPHS = (".jpg", ".jpeg", ".png", ".bmp", ".webp")


class BadSample(NamedTuple):
    name: str
    problem: str
    rank: int
    sample: int | None = None  # the dataset index, since many samples may share a file
    step: int = 0

    @property
    def key(self) -> tuple:
        return self.name, self.sample

    def __str__(self) -> str:
        return f"Rank {self.rank} cannot use {self.name}: {self.problem}."


def name_of(record: Any, index: int | None = None) -> str:
    if isinstance(record, Mapping) and record.get("file_name"):
        return str(record["file_name"])
    return "a sample" if index is None else f"sample {index}"


def problem_behind(error: Exception, name: str) -> str | None:
    """What is wrong with the sample on which a mapper raised, or None if it may not be at fault."""
    if isinstance(error, SizeMismatchError):
        sizes = str(error).rpartition(", got ")[2].partition(" Please")[0].rstrip(".")
        return (
            f"its (width, height) is not its record's: got {sizes}. If they are swapped, the "
            f"annotations ignore its EXIF rotation"
        )
    if isinstance(error, Image.UnidentifiedImageError):
        return "it is not an image"
    if isinstance(error, FileNotFoundError):
        return f"{error.filename or error} is missing".replace(name, "it")
    if isinstance(error, OSError):
        is_lasting = error.errno in _OF_THE_FILE
        is_network = isinstance(error, ConnectionError | TimeoutError)
        return str(error).rstrip(".") if is_lasting and not is_network else None
    if isinstance(error, _UNREADABLE):
        return str(error).rstrip(".")
    if isinstance(error, KeyError) and name in str(error):
        return str(error.args[0]) if error.args[0] != name else "the mapper finds no such key"
    return _problem_with_file(Path(name))


def _problem_with_file(path: Path) -> str | None:
    """Check the file itself: OpenCV gives None for a bad one, and a mapper may fail in any way."""
    if not (path.suffix and path.parent.name and path.parent.is_dir()):
        return None
    if not path.exists():
        return "it is missing"
    try:
        if path.suffix.lower() in _PHOTOGRAPHS:
            read_image(str(path))
        elif path.suffix == ".npy":
            np.load(path, mmap_mode="r")
        elif not path.stat().st_size:
            return "it is empty"
    except OSError as cause:
        return problem_behind(cause, str(path))
    except (SyntaxError, ValueError, EOFError) as cause:  # Pillow raises the first for a broken PNG
        return str(cause).rstrip(".")
    return None


class BadSamples:
    """The bad samples that a run has replaced. Each counts once, however often it is drawn."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        # The samples that count towards `limit`, by `BadSample.key`.
        self.known: dict[tuple, BadSample] = {}
        # The samples that this rank has found, and the other ranks have not heard of.
        self.unshared: list[BadSample] = []
        self._warned_of: set[tuple] = set()

    def add(self, found: Iterable[BadSample], *, is_own: bool = True) -> None:
        """Count the samples in `found`. If that would exceed the limit, raise and count none."""
        found = list(found)
        new = list({each.key: each for each in found if each.key not in self.known}.values())
        if found and len(self.known) + len(new) > self.limit:
            raise self._too_many((new or found)[max(0, self.limit - len(self.known))], len(new))
        for each in new:
            self.known[each.key] = each
            if each.key not in self._warned_of:
                self._warned_of.add(each.key)
                logger.warning(f"{each} Another takes its place, as up to {self.limit} may.")
        self.unshared += new * is_own

    def take_unshared(self) -> list[BadSample]:
        """Remove and return `unshared`. They count again once added with the other ranks' finds."""
        own, self.unshared = self.unshared, []
        return [self.known.pop(each.key) for each in own]

    def state(self) -> list[list]:
        return [list(each) for each in self.known.values()]

    def load(self, state: Iterable[list]) -> None:
        samples = (BadSample(*each) for each in state)
        self.known, self.unshared = {each.key: each for each in samples}, []

    def as_lines(self) -> bytes:
        records = ({"version": _VERSION, **BadSample(*each)._asdict()} for each in self.state())
        return "".join(f"{json.dumps(each)}\n" for each in records).encode()

    def _too_many(self, sample: BadSample, new: int) -> DataError:
        wanted = f"d2dist.data.max_bad_samples={max(len(self.known) + new, 2 * self.limit, 10)}"
        if not self.limit:
            fix = f"set {wanted} to have that many replaced"
        else:
            fix = f"set {wanted}: the {self.limit} that may be replaced are used up"
        return DataError(f"{sample} Repair it, or {fix}.")
