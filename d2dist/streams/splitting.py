"""Splitting an iterable dataset, so that each item reaches one rank and one worker."""

import itertools
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from d2dist.errors import SplitError, require_choice

AXES = ("rank", "worker")


class _Pull(NamedTuple):
    """What the stages of a pipeline learn of each other while its first item is pulled.

    A context variable finds a split however deeply the user's own wrappers and generators hide it.
    """

    outer: frozenset[str]  # the axes that stages around the current one split on
    seen: set[str]  # the axes that any stage so far splits on


_pull: ContextVar[_Pull | None] = ContextVar("d2dist_pull", default=None)


class _Stage(IterableDataset):
    def __init__(self, source: Iterable, axis: str | None = None) -> None:
        self.source = source
        self.axis = axis
        self.split_axes = _declared_axes(source)
        self._rank_and_count = (0, 1)
        self._position("rank")

    def __getattr__(self, name: str) -> Any:
        # Lets `set_epoch` and `resampled` reach the source.
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)

    def __getstate__(self) -> dict[str, Any]:
        self._position("rank")  # a spawned worker has no process group to ask
        return self.__dict__

    def _position(self, axis: str) -> tuple[int, int]:
        """This consumer's number on `axis`, and how many there are."""
        if axis == "worker":
            worker = get_worker_info()
            return (worker.id, worker.num_workers) if worker else (0, 1)
        if dist.is_initialized():
            self._rank_and_count = (dist.get_rank(), dist.get_world_size())
        return self._rank_and_count

    def _open(self) -> tuple[Iterator, set[str]]:
        """All the source's items, and the axes that the whole pipeline splits on."""
        outer, seen = _pull.get() or _Pull(frozenset(), set())
        if self.axis in outer:
            raise _split_twice(self.axis)
        seen |= self.split_axes
        token = _pull.set(_Pull(outer | {self.axis} if self.axis else outer, seen))
        try:
            items = iter(self.source)
            first = list(itertools.islice(items, 1))
        finally:
            _pull.reset(token)
        return itertools.chain(first, items), seen


class _Split(_Stage):
    axis: str

    def __init__(self, source: Iterable, axis: str) -> None:
        super().__init__(source, axis)
        if axis in self.split_axes:
            raise _split_twice(axis)
        self.split_axes |= {axis}

    def __iter__(self) -> Iterator:
        number, count = self._position(self.axis)
        yield from itertools.islice(self._open()[0], number, None, count)


class _Required(_Stage):
    def __iter__(self) -> Iterator:
        items, split = self._open()
        counts = {axis: self._position(axis)[1] for axis in AXES if axis not in split}
        if missing := [axis for axis, count in counts.items() if count > 1]:
            consumers = " and ".join(f"{counts[axis]} {axis}s" for axis in missing)
            raise SplitError(
                f"Nothing splits this stream by {' or '.join(missing)}, so {consumers} would all "
                f"get the same items. Use {split_call(missing)}. If the dataset splits itself, "
                f"declare that with the attribute split_axes = {tuple(missing)!r}."
            )
        yield from items


def split_by_rank(iterable: Iterable) -> IterableDataset:
    """Every `world_size`-th item, from this rank's on. All ranks must see the same order."""
    return _Split(iterable, "rank")


def split_by_worker(iterable: Iterable) -> IterableDataset:
    """Every `num_workers`-th item, from this worker's on. All workers must see the same order."""
    return _Split(iterable, "worker")


def require_split(dataset: Iterable) -> IterableDataset:
    """`dataset`, but iterating it raises `SplitError` if ranks or workers would get the same items.

    A dataset that splits itself says so with an attribute: `split_axes = ("rank", "worker")`.
    """
    return _Required(dataset)


def split_call(axes: Iterable[str]) -> str:
    """The code that splits `dataset` on `axes`, for error messages."""
    call = "dataset"
    for axis in axes:
        call = f"d2dist.split_by_{axis}({call})"
    return call


def _declared_axes(dataset: Iterable) -> frozenset[str]:
    declared = getattr(dataset, "split_axes", ())
    declared = [declared] if isinstance(declared, str) else declared
    return frozenset(require_choice("split_axes", axis, AXES) for axis in declared)


def _split_twice(axis: str | None) -> SplitError:
    return SplitError(
        f"This stream is split by {axis} twice, so most of its items would reach no {axis}. "
        f"Remove one split_by_{axis} call."
    )
