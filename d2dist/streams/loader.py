"""The stock loader over an iterable dataset, with the checks that a stream needs."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from d2dist.distributed import identity
from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.distributed.step_message import exchange
from d2dist.errors import DataError
from d2dist.streams.guard import Fingerprinted, refuse_overlap

_END = object()


class StreamLoader:
    """Gives the stock loader's batches in the stock order. All ranks must iterate it in step."""

    def __init__(
        self, stream: Any, build: Callable[[Any], Iterable], num_workers: int, guard: bool
    ) -> None:
        several = identity.get_world_size() > 1 or num_workers > 1
        guard = guard and several and not getattr(stream, "resampled", False)
        self._unchecked = Fingerprinted(stream, num_workers) if guard else None
        self.loader = build(stream if self._unchecked is None else self._unchecked)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader)
        for step in itertools.count():
            batch = next(batches, _END)
            if self._unchecked is not None:
                refuse_overlap(on_all_ranks(self._unchecked.fingerprints))
                self._unchecked = None
            # A rank that ran dry alone would leave the others waiting for its gradients.
            ended = exchange(ended=batch is _END)["ended"].nonzero()[0].tolist()
            if len(ended) == identity.get_world_size():
                return
            if ended:
                raise DataError(
                    f"The training stream of rank {', '.join(map(str, ended))} ended after {step} "
                    f"batches, while other ranks have more. Make the stream repeat endlessly, or "
                    f"give every rank the same number of items."
                )
            yield batch
