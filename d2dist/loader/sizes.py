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

from d2dist.errors import DataError, did_you_mean

_EXIF_ORIENTATION = 274
_ON_ITS_SIDE = (5, 6, 7, 8)
_HEADERS_AT_ONCE = 4096
_LONGEST_EDGE = 2**19


@dataclass(frozen=True)
class Survey:
    """What one pass over a dataset found."""

    # (height, width) of each sample; 0 where that is not known, and -1 where the dict gives an
    # invalid size.
    sizes: np.ndarray
    digest: str  # changes when the samples or their order do, but not when their folder moves
    annotations: str  # a checksum that changes when the classes, boxes, masks or keypoints do

    def __str__(self) -> str:
        return f"{len(self.sizes)} samples, digest {self.digest}"


class _Labels(pickle.Pickler):
    """A checksum of annotations by value."""

    def __init__(self) -> None:
        self._bytes, self.checksum = io.BytesIO(), 0
        super().__init__(self._bytes, protocol=4)
        self.fast = True  # or equal values would differ by which of them are one object

    def add(self, record: Mapping) -> None:
        for key in ("annotations", "segments_info"):
            if isinstance(objects := record.get(key), list | tuple):
                self.dump([_labels_of(each) for each in objects if isinstance(each, dict)])
        self.checksum = zlib.crc32(self._bytes.getvalue(), self.checksum)
        self._bytes.seek(0)
        self._bytes.truncate()

    def reducer_override(self, value: Any) -> Any:
        """An array or a tensor counts by its values, and any other object not at all."""
        if value is tuple:
            return NotImplemented
        has_values = hasattr(value, "tolist") and not isinstance(value, type)
        return tuple, ([value.tolist() if has_values else None],)


def _labels_of(annotation: dict) -> tuple:
    """The labels to checksum. Polygons are summed, which takes a third of the time of pickling."""
    get, mask = annotation.get, annotation.get("segmentation")
    try:
        if type(mask) is list and type(mask[0]) is list:
            mask = int(1000 * sum(map(sum, mask)) + 0.3)  # its last bits depend on the Python
    except (IndexError, OverflowError, TypeError, ValueError):
        pass
    return get("category_id"), get("bbox"), mask, get("keypoints"), get("iscrowd")


def describes_images(record: Any) -> bool:
    """Whether `record` says what an image's size is, without being that image."""
    described = isinstance(record, Mapping) and ("file_name" in record or "height" in record)
    return described and "image" not in record and not any(map(_is_pixels, record.values()))


def _is_pixels(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 2


def with_plain_size(record: Any, size: list[int]) -> Any:
    """`record` with an int height and width, as the stock mapper refuses "640" and None."""
    if not (isinstance(record, dict) and "height" in record and "width" in record):
        return record
    given = _size_in(record)
    height, width = given if any(given) else size
    return {**record, "height": height, "width": width} if height > 0 else record


def problem_with_size(record: Any, index: int) -> str:
    """Why a sample's size is not known."""
    for key in ("height", "width"):
        if _size_in(record)[0] < 0 and _edge(record[key]) < 0:
            return (
                f"The {key} of {_describe(record, index)} is {record[key]!r}, which is not a size "
                f"in pixels. Correct it, or leave it out to have it read from the file."
            )
    if not (isinstance(record, Mapping) and "file_name" in record):
        return f"Sample {index} has neither a size nor a file_name."
    try:
        _size_on_disk(record["file_name"])
    except Exception as error:
        return (
            f"Cannot read the size of {record['file_name']}: {error}. Repair the image, or give "
            f"its height and width in the dataset."
        )
    return f"The dict of {_describe(record, index)} has no height and width."


def survey(dataset: Any, also: Callable[[Any], None] = lambda _: None) -> Survey:
    """Read the sizes and digests in one pass. `also` gets each record while it is in CPU cache."""
    sizes = np.zeros((len(dataset), 2), np.int32)
    digest, labels = hashlib.blake2b(digest_size=8), _Labels()
    for index, record in _records(dataset):
        also(record)
        if not isinstance(record, Mapping):
            continue
        sizes[index] = _size_in(record)
        name = str(record.get("file_name")).rpartition("/")[2]
        labels.add(record)
        digest.update(f"{name}\0".encode(errors="replace"))
    digest.update(sizes.data)
    return Survey(sizes, digest.hexdigest(), f"{labels.checksum:08x}")


def fill_in_sizes(dataset: Any, sizes: np.ndarray) -> None:
    """Read the sizes that are missing from the files' headers, where Pillow can."""
    missing = np.flatnonzero(sizes[:, 0] == 0)
    if not len(missing):
        return
    progress = tqdm(total=len(missing), desc="Reading image sizes", disable=comm.get_rank() != 0)
    # Threads, because a network filesystem's latency is what takes the time.
    with progress, ThreadPoolExecutor(16) as pool:
        for start in range(0, len(missing), _HEADERS_AT_ONCE):
            indices = missing[start : start + _HEADERS_AT_ONCE]
            sizes[indices] = list(pool.map(_size_if_any, [dataset[n] for n in indices.tolist()]))
            if not sizes[indices].any():  # the names are keys, or Pillow lacks the format
                return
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
                f"d2dist.sampler.length={length!r} is not a key of {_describe(record, index)}."
                f"{did_you_mean(length, map(str, record))} "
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


def _size_in(record: Any) -> tuple[int, int]:
    if not isinstance(record, Mapping):
        return 0, 0
    edges: Any = record.get("height"), record.get("width")
    if type(edges[0]) is type(edges[1]) is int and 0 < min(edges) <= max(edges) < _LONGEST_EDGE:
        return edges
    if any(each is None or (isinstance(each, str) and not each) for each in edges):
        return 0, 0
    height, width = map(_edge, edges)
    return (height, width) if min(height, width) > 0 else (-1, -1)


def _edge(value: Any) -> int:
    number = _number(value)
    return int(number) if 0 < number < _LONGEST_EDGE and number.is_integer() else -1


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _describe(record: Mapping, index: int) -> str:
    return f"sample {index}" + (f" ({record['file_name']})" if "file_name" in record else "")


def _size_if_any(record: Any) -> tuple[int, int]:
    try:
        return _size_on_disk(record["file_name"])
    except Exception:  # the mapper may still be able to read it
        return 0, 0


def _size_on_disk(file_name: str) -> tuple[int, int]:
    """(height, width) as detectron2's `read_image` will give it, with EXIF rotation applied."""
    with PathManager.open(str(file_name), "rb") as file, Image.open(file) as image:
        width, height = image.size
        try:
            turned = image.getexif().get(_EXIF_ORIENTATION) in _ON_ITS_SIDE
        except Exception:  # read_image ignores broken EXIF too
            turned = False
    return (width, height) if turned else (height, width)
