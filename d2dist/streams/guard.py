"""Judges from a stream's first items whether several ranks or workers get the same ones."""

import hashlib
import itertools
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from d2dist.errors import SplitError
from d2dist.streams.splitting import AXES, split_call

SAMPLES = 256
_IDENTITY_KEYS = ("file_name", "image_id", "__key__", "__url__")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Fingerprinted(IterableDataset):
    """A stream that reads its first items ahead, and shows the main process their fingerprints."""

    def __init__(self, source: Iterable, num_workers: int) -> None:
        self.source = source
        self._prints = torch.zeros(max(1, num_workers), SAMPLES, dtype=torch.int64).share_memory_()
        self._counts = torch.full((len(self._prints),), -1).share_memory_()

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator:
        worker = get_worker_info()
        row = worker.id if worker else 0
        head, prints = [], []
        try:
            items = iter(self.source)
            for item in itertools.islice(items, SAMPLES):
                head.append(item)
                prints.append(fingerprint(item))
        finally:  # also after an error, which the DataLoader reports; nobody may wait for this row
            self._prints[row, : len(prints)] = torch.tensor(prints, dtype=torch.int64)
            self._counts[row] = len(prints)
        head.reverse()
        while head:
            yield head.pop()
        yield from items

    def fingerprints(self) -> list[list[int]]:
        """Each worker's fingerprints. This waits for them, so call it once the loader has begun."""
        while (self._counts < 0).any():
            time.sleep(0.01)
        return [row[:n].tolist() for row, n in zip(self._prints, self._counts, strict=True)]


def fingerprint(item: Any) -> int:
    """A hash of the item's name if it has one, or else of all that it holds."""
    if isinstance(item, Mapping) and ("image_id" in item or "__key__" in item):
        item = {key: item[key] for key in _IDENTITY_KEYS if key in item}
    elif isinstance(item, Mapping) and "file_name" in item:  # tiles and frames have one file name
        item = {k: v for k, v in item.items() if isinstance(v, int | str | PurePath)}
    digest = hashlib.blake2b(digest_size=8)
    for part in _parts(item):
        digest.update(part + b"\0")
    return int.from_bytes(digest.digest(), "little", signed=True)


def _parts(value: Any, depth: int = 0) -> Iterator[bytes]:
    """The content of `value`, with nothing that differs between processes, such as an address."""
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        yield flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, bytes | bytearray | PurePath):
        yield bytes(value)
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != np.dtype(object):
        yield value.tobytes()  # arrays and PIL images
    elif depth > 8:  # objects can hold themselves
        return
    elif isinstance(value, Mapping):
        yield from _parts(sorted(value.items(), key=lambda pair: repr(pair[0])), depth + 1)
    elif isinstance(value, list | tuple | np.ndarray | set | frozenset):
        for member in sorted(value, key=repr) if isinstance(value, set | frozenset) else value:
            yield from _parts(member, depth + 1)
    else:
        fields = getattr(value, "__dict__", None)
        yield from _parts(fields, depth + 1) if fields else [_ADDRESS.sub("", repr(value)).encode()]


def refuse_overlap(prints: list[list[list[int]]]) -> None:
    """Raise `SplitError` if an item repeats, given fingerprints by rank and worker.

    A correct stream repeats too, once it has gone round, and may then deal its items anew. But
    then no new item comes any more. So a repeat counts only if it is in the first half of the
    stretch that brings new items. The other half is slack for shards of unequal length.
    """
    reads = sorted(
        (position, rank, worker, item)
        for rank, workers in enumerate(prints)
        for worker, items in enumerate(workers)
        for position, item in enumerate(items)
    )
    first_seen = {item: position for position, _, _, item in reversed(reads)}
    horizon = max(first_seen.values(), default=0)
    holders: dict[int, list[tuple[int, int]]] = {}
    examples: dict[str, str] = {}
    for position, rank, worker, item in reads:
        if 2 * position > horizon:
            break
        for other_rank, other_worker in holders.setdefault(item, []):
            if other_rank != rank:
                examples.setdefault("rank", f"ranks {other_rank} and {rank}")
            elif other_worker != worker:
                examples.setdefault("worker", f"workers {other_worker} and {worker} of rank {rank}")
        if examples:  # later repeats may only be the stream going round, and blame the wrong axis
            horizon = min(horizon, 2 * position + 2)
        if len(holders[item]) < 64:  # enough for an example, and it keeps this linear
            holders[item].append((rank, worker))
    if examples:
        axes = [axis for axis in AXES if axis in examples]
        raise SplitError(
            f"The training stream gives the same items to "
            f"{', and to '.join(examples[axis] for axis in axes)}. Split it with "
            f"{split_call(axes)}, and shuffle with one seed everywhere before the split. If it "
            f"resamples on purpose, give it the attribute resampled = True, or set "
            f"d2dist.split_guard=false."
        )
