"""Length grouping for detectron2's own train loader."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from detectron2.utils import comm
from torch.utils.data import Sampler, get_worker_info

from d2dist import d2compat
from d2dist.batching.grouping import ByLength
from d2dist.batching.order import EpochOrder
from d2dist.batching.planner import Planner
from d2dist.errors import require_even_split, require_int
from d2dist.samplers.epoch import as_lengths


class LengthGroupedTrainingSampler(Sampler[int]):
    """An endless sampler, like detectron2's `TrainingSampler`, whose batches hold similar lengths.

    Pass it to `build_detection_train_loader` with the same `total_batch_size`, and with
    `aspect_ratio_grouping=False`. With no process group it acts as the only rank.

    Args:
        lengths: one number for each sample.
        window_batches: how many steps are sorted together. 1 is a plain shuffle.
    """

    def __init__(
        self, lengths: Any, total_batch_size: int, *, window_batches: int = 50, seed: int = 0
    ) -> None:
        lengths = as_lengths(lengths)
        require_even_split(total_batch_size, comm.get_world_size())
        require_int("window_batches", window_batches, 1)
        order = EpochOrder(len(lengths), total_batch_size, seed)
        self._planner = Planner(order, ByLength(lengths), window_batches, seed)
        self._rank_slice = slice(comm.get_rank(), None, comm.get_world_size())

    def __iter__(self) -> Iterator[int]:
        batches = (batch.indices[self._rank_slice] for batch in self._planner.batches())
        worker = get_worker_info()
        workers, run = 1, 1
        if worker is not None and (dealt := d2compat.indices_dealt_at_once(worker.dataset)):
            workers, run = worker.num_workers, dealt
        # Each worker runs this whole stream and keeps its turns of `run` indices. So one batch
        # for each worker is laid out in such turns, and each worker picks up exactly its batch.
        while True:
            batch_of_each = np.stack(list(itertools.islice(batches, workers)))
            yield from batch_of_each.reshape(workers, -1, run).swapaxes(0, 1).ravel().tolist()
