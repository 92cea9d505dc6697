"""Loaders that d2dist does not plan: naming their bad samples, and going on after a resume."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from detectron2.data.build import worker_init_reset_seed
from detectron2.data.common import AspectRatioGroupedDataset, ToIterableDataset
from detectron2.utils import comm
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from d2dist import d2compat
from d2dist.errors import DataError
from d2dist.loader.annotations import problem_with_annotations
from d2dist.loader.bad_samples import BadSample, name_of, problem_behind
from d2dist.loader.sampling import length_of, steps_in_a_pass
from d2dist.streams.loader import StreamLoader

logger = logging.getLogger(__name__)

_LONGEST_SKIP_S = 120
_TOO_MANY_TO_READ = 20_000  # a count and not a time, so that all ranks and workers agree


class NamingMapper:
    """A mapper whose error on a bad sample names it."""

    def __init__(self, mapper: Callable) -> None:
        self._mapper, self._rank = mapper, comm.get_rank()

    def __call__(self, record: Any) -> Any:
        name = name_of(record)
        try:
            return self._mapper(record)
        except Exception as error:
            problem = problem_behind(error, name) or problem_with_annotations(record, self._mapper)
            if problem is None:
                raise
            sample = BadSample(name, problem, self._rank)
            raise DataError(f"{sample} Repair it, or remove it from the dataset.") from None


def batches_after(loader: Iterable, steps: int) -> Iterator:
    """`loader`'s batches from `steps` on, skipped as near to their source as can be reached.

    That is the indices of a sampler, or a stream's items before the mapper, or else whole batches.
    """
    with contextlib.ExitStack() as undo:  # so that a later pass over the loader is whole
        batches = iter(loader) if _seek(loader, steps, undo) else _skipped(loader, steps)
        first = list(itertools.islice(batches, 1))
    # If no batch is left, the run had gone round a finite loader, so start the loader again.
    yield from itertools.chain(first, batches) if first else loader


def steps_per_epoch_of(loader: Any) -> int | None:
    """An epoch's steps: by a stock loader's sampler, or its dataset, or the loader's length."""
    inner, size = _data_loader_in(loader)
    if inner is None or not isinstance(inner.dataset, IterableDataset):
        return length_of(loader)
    source, size, ranks = inner.dataset, size * (inner.batch_size or 1), comm.get_world_size()
    if isinstance(source, ToIterableDataset):
        if steps := steps_in_a_pass(source.sampler, size, ranks):
            return steps
        source = source.dataset
    samples = length_of(source)
    return samples and max(1, samples // (size * ranks))


def workers_of(loader: Any) -> int | None:
    inner, _ = _data_loader_in(loader)
    return None if inner is None else inner.num_workers


def _data_loader_in(loader: Any) -> tuple[DataLoader | None, int]:
    """The DataLoader inside `loader`, if any, and how many of its items make one batch."""
    loader, size = loader.loader if isinstance(loader, StreamLoader) else loader, 1
    loader = getattr(loader, d2compat.source_of_mapped_stream(loader) or "", loader)  # collate_fn
    if isinstance(loader, AspectRatioGroupedDataset):
        loader, size = loader.dataset, loader.batch_size
    return loader if type(loader) is DataLoader else None, size


def _seek(loader: Any, count: int, undo: contextlib.ExitStack) -> bool:
    def replace(owner: Any, name: str, value: Any) -> bool:  # a DataLoader refuses setattr
        undo.callback(vars(owner).__setitem__, name, vars(owner)[name])
        vars(owner)[name] = value
        return True

    loader, items = _data_loader_in(loader)
    if loader is None:
        return False
    count *= items
    if not isinstance(loader.dataset, IterableDataset):
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        return replace(loader, name, _LaterIndices(getattr(loader, name), count))
    if loader.worker_init_fn not in (None, worker_init_reset_seed):
        return False  # that function may split the stream, through `get_worker_info().dataset`
    owner, name, size = loader, "dataset", loader.batch_size or 1
    while inner := d2compat.source_of_mapped_stream(getattr(owner, name)):
        owner, name = getattr(owner, name), inner
    if isinstance(source := getattr(owner, name), ToIterableDataset) and source.shard_sampler:
        return replace(source, "sampler", _LaterIndices(source.sampler, count * size))
    _reshuffle_if_far(source, count * size)
    return replace(owner, name, _LaterItems(source, count, size))


class _LaterIndices:
    def __init__(self, sampler: Iterable, count: int) -> None:
        self._sampler, self._count = sampler, count % (length_of(sampler) or count + 1)

    def __iter__(self) -> Iterator:
        return itertools.islice(self._sampler, self._count, None)


class _LaterItems(IterableDataset):
    """A stream after `count` batches of `size`, which its workers gave in turn."""

    def __init__(self, stream: Iterable, count: int, size: int) -> None:
        self._stream, self._count, self._size = stream, count, size

    def __iter__(self) -> Iterator:
        worker = get_worker_info()
        turns = range(worker.id, self._count, worker.num_workers) if worker else range(self._count)
        return read_past(self._stream, len(turns) * self._size)


def _skipped(loader: Any, steps: int) -> Iterator:
    _reshuffle_if_far(loader, steps)
    steps %= length_of(loader) or steps + 1
    # A loader that calls collectives needs all ranks to stop at the same batch.
    return read_past(loader, steps, agree=lambda is_late: any(comm.all_gather(is_late)))


def _reshuffle_if_far(source: Any, count: int) -> None:
    source = getattr(source, "source", source)  # unwrap the split guard's `Fingerprinted`
    if count > _TOO_MANY_TO_READ and hasattr(source, "set_epoch"):
        source.set_epoch(count)


def read_past(source: Iterable, count: int, agree: Callable[[bool], bool] = bool) -> Iterator:
    items, deadline = iter(source), time.monotonic() + _LONGEST_SKIP_S
    for done in range(count):
        if done % 16 == 0 and agree(time.monotonic() > deadline):
            logger.warning(
                f"Reading up to the resumed step takes over {_LONGEST_SKIP_S} s, so it ends after "
                f"{done} of {count}. If this data comes in a fixed order, some of it now repeats. "
                f"Give it a set_epoch method that reshuffles it."
            )
            break
        next(items, None)
    return items
