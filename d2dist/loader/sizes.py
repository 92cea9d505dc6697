"""Reads sizes and lengths from dataset dicts, as messy as real ones are."""

import hashlib
import io
import math
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from PIL import Image
from tqdm import tqdm

from d2dist.errors import DataError, nearest

_EXIF_ORIENTATION = 274
_ON_ITS_SIDE = (5, 6, 7, 8)
_HEADERS_AT_ONCE = 4096
_LABELS = "category_id", "bbox", "segmentation", "keypoints", "iscrowd"


@dataclass(frozen=True)
class Survey:
    """What one pass over a dataset found.

    Attributes:
        sizes: (height, width) of each sample; zeros where the dict does not say.
        digest: changes when the samples or their order do, but not when their folder moves.
        annotations: changes when their classes, boxes, masks or keypoints do.
    """

    sizes: np.ndarray
    digest: str
    annotations: str

    def __str__(self) -> str:
        return f"{len(self.sizes)} samples, digest {self.digest}"


class _Labels(pickle.Pickler):
    """A checksum of annotations by value. Pickling is the quickest way through their polygons."""

    def __init__(self) -> None:
        self._bytes, self.checksum = io.BytesIO(), 0
        super().__init__(self._bytes, protocol=4)
        self.fast = True  # or equal values would differ by which of them are one object

    def add(self, record: Mapping) -> None:
        for key in ("annotations", "segments_info"):
            if isinstance(objects := record.get(key), list | tuple):
                self.dump([[*map(each.get, _LABELS)] for each in objects if isinstance(each, dict)])
        self.checksum = zlib.crc32(self._bytes.getvalue(), self.checksum)
        self._bytes.seek(0)
        self._bytes.truncate()

    def reducer_override(self, value: Any) -> Any:
        """An array or a tensor counts by its values, and any other object not at all."""
        if value is tuple:
            return NotImplemented
        has_values = hasattr(value, "tolist") and not isinstance(value, type)
        return tuple, ([value.tolist() if has_values else None],)


def describes_images(record: Any) -> bool:
    """Whether `record` says what an image's size is, without being that image."""
    described = isinstance(record, Mapping) and ("file_name" in record or "height" in record)
    return described and "image" not in record


def survey(dataset: Any) -> Survey:
    sizes = np.zeros((len(dataset), 2), np.int32)
    digest, labels = hashlib.blake2b(digest_size=8), _Labels()
    for index, record in _records(dataset):
        if not isinstance(record, Mapping):
            continue
        height, width = record.get("height"), record.get("width")
        if height not in (None, "") and width not in (None, ""):
            sizes[index] = _edge(record, index, "height"), _edge(record, index, "width")
        name = str(record.get("file_name")).rpartition("/")[2]
        labels.add(record)
        digest.update(f"{name}\0".encode(errors="replace"))
    digest.update(sizes.data)
    return Survey(sizes, digest.hexdigest(), f"{labels.checksum:08x}")


def fill_in_sizes(dataset: Any, sizes: np.ndarray) -> None:
    """Read the sizes that are missing from the files' headers, unless a sample has no file."""
    missing = np.flatnonzero(sizes[:, 0] == 0)
    if not len(missing):
        return
    progress = tqdm(total=len(missing), desc="Reading image sizes", disable=comm.get_rank() != 0)
    # Threads, because a network filesystem's latency is what takes the time.
    with progress, ThreadPoolExecutor(16) as pool:
        for start in range(0, len(missing), _HEADERS_AT_ONCE):
            indices = missing[start : start + _HEADERS_AT_ONCE]
            records = [dataset[index] for index in indices.tolist()]
            if not all(isinstance(each, Mapping) and "file_name" in each for each in records):
                return
            sizes[indices] = list(pool.map(_size_on_disk, (each["file_name"] for each in records)))
            progress.update(len(indices))


def read_lengths(dataset: Any, length: str | Callable[[Any], float]) -> np.ndarray:
    """Each sample's length: a number, or something that has a `len`, such as `annotations`."""
    lengths = np.empty(len(dataset))
    for index, record in _records(dataset):
        if callable(length):
            value = length(record)
        elif length in record:
            value = record[length]
        else:
            raise DataError(
                f"d2dist.sampler.length={length!r} is not a key of {_describe(record, index)}. "
                f"Did you mean {nearest(length, [*map(str, record), 'width'])!r}? "
                f"Its keys are {', '.join(map(str, record))}."
            )
        lengths[index] = len(value) if isinstance(value, list | tuple) else _number(value)
        if not math.isfinite(lengths[index]):
            raise DataError(
                f"The length of {_describe(record, index)} is {value!r}. "
                f"d2dist.sampler.length must give a number or a list for every sample."
            )
    return lengths


def _records(dataset: Any) -> Iterator[tuple[int, Any]]:
    # By index: a torch Dataset need not raise IndexError at its end.
    return ((index, dataset[index]) for index in range(len(dataset)))


def _edge(record: Mapping, index: int, key: str) -> int:
    number = _number(record[key])
    if not (0 < number < 2**19 and number.is_integer()):
        raise DataError(
            f"The {key} of {_describe(record, index)} is {record[key]!r}, which is not a size in "
            f"pixels. Correct it, or leave it out to have it read from the file."
        )
    return int(number)


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _describe(record: Mapping, index: int) -> str:
    return f"sample {index}" + (f" ({record['file_name']})" if "file_name" in record else "")


def _size_on_disk(file_name: str) -> tuple[int, int]:
    """(height, width) as detectron2's `read_image` will give it, with EXIF rotation applied."""
    try:
        with PathManager.open(str(file_name), "rb") as file, Image.open(file) as image:
            width, height = image.size
            try:
                turned = image.getexif().get(_EXIF_ORIENTATION) in _ON_ITS_SIDE
            except Exception:  # read_image ignores broken EXIF too
                turned = False
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(
            f"Cannot read the size of {file_name}: {error}. Repair the image, or remove it from "
            f"the dataset."
        ) from None
    return (width, height) if turned else (height, width)
