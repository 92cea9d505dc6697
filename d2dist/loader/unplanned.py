"""Loaders that d2dist does not plan: naming their bad samples, and going on after a resume."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from detectron2.data.build import worker_init_reset_seed
from detectron2.data.common import AspectRatioGroupedDataset, ToIterableDataset
from detectron2.utils import comm
from torch.utils.data import DataLoader, IterableDataset

from d2dist import d2compat
from d2dist.errors import DataError
from d2dist.loader.annotations import problem_with_annotations
from d2dist.loader.bad_samples import BadSample, name_of, problem_behind
from d2dist.loader.sampling import length_of, steps_in_a_pass
from d2dist.streams.loader import StreamLoader

logger = logging.getLogger(__name__)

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
    The skip happens when the first batch is asked for, so it is timed and stopped as that step is.
    """
    logger.warning(
        f"Reading the data up to step {steps}. That counts as part of the first step, so slow data "
        f"may need a higher d2dist.launch.timeout_s. Part of a batch may repeat under "
        f"aspect_ratio_grouping, and so do as many items as a stream's mapper has dropped."
    )
    with contextlib.ExitStack() as undo:  # so that a later pass over the loader is whole
        batches = read_past(loader, steps - _seek(loader, steps, undo))
        first = list(itertools.islice(batches, 1))
    yield from itertools.chain(first, batches)


def read_past(source: Iterable, batches: int, size: int = 1) -> Iterator:
    """`source`'s items after `batches` of `size`. Raises `DataError` if it ends before that.

    But a source of whole batches that ends at its stated length is one that the run has gone round.
    """
    items, count = iter(source), batches * size
    found = sum(1 for _ in itertools.islice(items, count))
    if found == count:
        return items
    if size == 1 and 0 < found == length_of(source):
        return read_past(source, count % found)
    raise DataError(
        f"Cannot go on where the run stopped: its data ended after {found} of the {count} items "
        f"that the resume has to skip. If the data has changed, restore it. Otherwise make the "
        f"stream or sampler repeat endlessly."
    )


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


def _seek(whole: Any, steps: int, undo: contextlib.ExitStack) -> int:
    """Have a loader skip up to `steps` before its mapper, until `undo` closes. Returns how many."""

    def replace(owner: Any, name: str, value: Any) -> None:  # a DataLoader refuses setattr
        undo.callback(vars(owner).__setitem__, name, vars(owner)[name])
        vars(owner)[name] = value

    loader, items = _data_loader_in(whole)
    if loader is None:
        return steps if _reshuffled(whole, steps) else 0
    replace(loader, "persistent_workers", False)  # any that have started would skip nothing
    if not isinstance(loader.dataset, IterableDataset):
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        replace(loader, name, _Later(getattr(loader, name), steps * items))
        return steps
    if loader.worker_init_fn not in (None, worker_init_reset_seed):
        return 0  # that function may split the stream, through `get_worker_info().dataset`
    # Workers take turns from the first one on, so only whole rounds keep their order.
    workers, size = loader.num_workers or 1, loader.batch_size or 1
    rounds = steps // workers
    owner, name = loader, "dataset"
    while inner := d2compat.source_of_mapped_stream(getattr(owner, name)):
        owner, name = getattr(owner, name), inner
    if isinstance(source := getattr(owner, name), ToIterableDataset) and source.shard_sampler:
        replace(source, "sampler", _Later(source.sampler, rounds * workers * items, size))
    elif _reshuffled(source, steps * items * size):
        return steps
    else:
        replace(owner, name, _Later(source, rounds * items, size))
    return rounds * workers


def _reshuffled(source: Any, count: int) -> bool:
    """Start a new epoch of a source that offers one, if `count` items are too many to read."""
    source = getattr(source, "source", source)  # unwrap the split guard's `Fingerprinted`
    if count <= _TOO_MANY_TO_READ or not hasattr(source, "set_epoch"):
        return False
    logger.warning(f"The data goes on with set_epoch({count}), in the place of skipping that many.")
    source.set_epoch(count)
    return True


class _Later(IterableDataset):
    """A sampler or a stream, without its first `batches` of `size`."""

    def __init__(self, source: Iterable, batches: int, size: int = 1) -> None:
        self._source, self._batches, self._size = source, batches, size

    def __iter__(self) -> Iterator:
        yield from read_past(self._source, self._batches, self._size)
