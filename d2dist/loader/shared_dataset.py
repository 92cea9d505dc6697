"""Dataset dicts held once on each node, in memory that all its ranks and workers map."""

import contextlib
import ctypes
import io
import logging
import mmap
import os
import pickle
import tempfile
from array import array
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from detectron2.data import MetadataCatalog, get_detection_dataset_dicts

from d2dist.compat import collectives_raising
from d2dist.distributed import identity
from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.loader.catalog import collector_paused, dataset_errors_explained, require_registered
from d2dist.loader.census import Census
from d2dist.loader.sizes import Survey, fill_in_sizes, survey

logger = logging.getLogger(__name__)

_CLOSE_ON_EXEC = 1


class Records(Sequence):
    """A read-only list of dicts, pickled into one buffer. Each access gives a fresh copy."""

    def __init__(
        self, buffer: Any, count: int, digests: tuple[str, str], census: Census | None = None
    ) -> None:
        self._buffer = buffer
        self.census = census  # which only the process that has stored the records has
        self.is_mapped = isinstance(buffer, mmap.mmap)
        self._offsets = np.frombuffer(buffer, np.int64, count + 1)
        sizes = np.frombuffer(buffer, np.int32, 2 * count, self._offsets.nbytes)
        self.survey = Survey(sizes.reshape(-1, 2), *digests)
        self.digests = digests

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        if isinstance(index, range):
            return [self[each] for each in index]
        return pickle.loads(self._buffer[self._offsets[index] : self._offsets[index + 1]])

    def __reduce__(self) -> tuple:  # for spawned workers, which inherit no mapping
        return Records, (bytes(self._buffer), len(self), self.digests)


class _Offer(NamedTuple):
    """How the other ranks of a node can map the file that its first rank wrote."""

    path: str
    inode: tuple[int, int]
    length: int
    digests: tuple[str, str]
    metadata: bytes


def pack(dicts: Sequence, *, read_headers: bool = True) -> Records:
    """`dicts` as `Records` for this process and its workers."""
    with _anonymous_file() as file:
        return _store(file, dicts, read_headers)


@collector_paused()  # until the dicts are packed and freed, so that it never walks them
def load_once_per_node(load: Callable[[], Any], *, read_headers: bool = True) -> Any:
    """What `load` gives, as `Records` if it is a list. Every rank must call this.

    One rank on each node loads and writes. The others map its file, which has no name in any
    folder: it takes no room in /dev/shm, and goes with its last user however that ends.
    """
    mine, several = None, identity.is_distributed()

    def lead() -> _Offer | bool | None:
        nonlocal mine
        if identity.get_local_rank() > 0:
            return None
        before = _metadata()
        try:
            # A dataset's function may call a collective, or give each rank samples of its own.
            alone = collectives_raising(_NeedsAllRanks, "get_rank")
            with alone if several else contextlib.nullcontext():
                mine = load()
        except _NeedsAllRanks:
            return False
        if not isinstance(mine, list):
            return None
        mine = _store(file, mine, read_headers)
        if not mine.is_mapped:
            return None
        # Loading COCO is what sets its class names, and the other ranks will not load it.
        metadata = {key: value for key, value in _metadata().items() if key not in before}
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        return _Offer(path, _inode(path), len(mine), mine.digests, pickle.dumps(metadata))

    def follow(offer: Any) -> None:
        nonlocal mine
        if mine is None and offer is not None:
            mine = _accept(offer)
        if mine is None and isinstance(mine := load(), list):
            logger.warning("This rank cannot map its node's dataset, so it keeps its own copy.")
            mine = pack(mine, read_headers=read_headers)

    with _anonymous_file() as file:
        here = identity.get_node_rank()
        offers = on_all_ranks(lambda: (here, lead()))
        if any(offer is False for _, offer in offers):  # then all must load, as in stock
            loaded = load()
            if len(set(on_all_ranks(lambda: isinstance(loaded, list) and str(survey(loaded))))) > 1:
                return loaded
            return load_once_per_node(lambda: loaded, read_headers=read_headers)
        on_all_ranks(lambda: follow(next(offer for node, offer in offers if node == here)))
    return mine


def get_shared_dataset_dicts(names: Any, *, read_headers: bool = True, **options: Any) -> Any:
    """detectron2's `get_detection_dataset_dicts`, loaded and held once on each node."""

    def load() -> Any:
        require_registered(names)
        with dataset_errors_explained():
            return get_detection_dataset_dicts(names, **options)

    return load_once_per_node(load, read_headers=read_headers)


class _NeedsAllRanks(BaseException):
    """Loading needs all ranks. Not an `Exception`, so that the user's handlers let it through."""


def _anonymous_file() -> IO[bytes]:
    # memfd_create is called through libc, because conda's Python is built without os.memfd_create.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor = create(b"d2dist-dataset", _CLOSE_ON_EXEC) if create else -1
    return open(descriptor, "w+b", 0) if descriptor >= 0 else tempfile.TemporaryFile(buffering=0)


def _store(file: IO[bytes], dicts: Sequence, read_headers: bool) -> Records:
    buffer: Any
    try:
        with open(file.fileno(), "wb", 2**20, closefd=False) as buffered:
            found, census = _write(buffered, dicts, read_headers)
        buffer = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    except OSError:  # the file has no room, so the records stay in this process's own memory
        found, census = _write(private := io.BytesIO(), dicts, read_headers)
        buffer = private.getvalue()
    return Records(buffer, len(dicts), (found.digest, found.annotations), census)


def _write(file: IO[bytes], dicts: Sequence, read_headers: bool) -> tuple[Survey, Census]:
    """Write the records' offsets, their image sizes and their pickles, and count what they hold."""
    offsets = array("q", [file.seek(8 * (len(dicts) + 1) + 8 * len(dicts))])
    census = Census()

    def write(record: Any) -> None:
        offsets.append(offsets[-1] + file.write(pickle.dumps(record, pickle.HIGHEST_PROTOCOL)))
        census.add(record)

    found = survey(dicts, write)
    if read_headers:
        fill_in_sizes(dicts, found.sizes)
    file.seek(0)
    file.writelines([offsets.tobytes(), found.sizes.tobytes()])
    return found, census


def _accept(offer: _Offer) -> Records | None:
    try:
        if _inode(offer.path) != offer.inode:  # in another container, that pid is someone else's
            return None
        with open(offer.path, "rb") as file:
            buffer = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    except OSError:
        return None
    for (dataset, key), value in pickle.loads(offer.metadata).items():
        if not hasattr(MetadataCatalog.get(dataset), key):
            MetadataCatalog.get(dataset).set(**{key: value})
    return Records(buffer, offer.length, offer.digests)


def _inode(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _metadata() -> dict[tuple[str, str], Any]:
    return {
        (dataset, key): value
        for dataset, metadata in MetadataCatalog.items()
        for key, value in metadata.as_dict().items()
    }
