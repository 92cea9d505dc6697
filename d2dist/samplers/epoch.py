"""Length-grouped samplers that give one epoch at a time, for any torch DataLoader."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from d2dist.batching.grouping import cut_batches
from d2dist.batching.shuffle import derive, permutation
from d2dist.errors import ConfigError, require_int


def as_lengths(lengths: Any) -> np.ndarray:
    """`lengths` as a flat array of finite numbers, or an error that shows the offender."""
    try:
        array = np.asarray(lengths if hasattr(lengths, "__array__") else list(lengths), np.float64)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"lengths must hold one number for each sample: {error}") from None
    if array.ndim != 1 or not len(array):
        raise ConfigError(
            f"lengths must hold one number for each of at least 1 sample, but its shape is "
            f"{array.shape}."
        )
    if len(bad := np.flatnonzero(~np.isfinite(array))):
        raise ConfigError(f"lengths[{bad[0]}] is {array[bad[0]]}. Give every sample a length.")
    return array


class LengthGroupedSampler(Sampler[int]):
    """Every index once an epoch, in an order where each batch holds similar lengths.

    The sampler shuffles, sorts each window by length, cuts it into batches and shuffles those. A
    partial batch comes last. Give the DataLoader the same `batch_size`, and call `set_epoch`
    before each epoch for a new order.

    Args:
        lengths: one number for each sample.
        window_batches: how many batches are sorted together. 1 is a plain shuffle.
    """

    def __init__(
        self, lengths: Any, batch_size: int, *, window_batches: int = 50, seed: int = 0
    ) -> None:
        self.lengths = as_lengths(lengths)
        self.batch_size = require_int("batch_size", batch_size, 1)
        self.window_batches = require_int("window_batches", window_batches, 1)
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = require_int("epoch", epoch, 0)

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        return iter(np.concatenate(self._plan(self.batch_size)).tolist())

    def _plan(self, step_size: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the epoch's full steps, and the random few that are left over."""
        indices = permutation(derive(self.seed, "epoch", self.epoch), len(self.lengths))
        full, rest = np.split(indices, [len(indices) - len(indices) % step_size])
        span = self.window_batches * step_size
        for start in range(0, len(full), span):
            window = full[start : start + span]
            order = np.argsort(self.lengths[window], kind="stable")
            key = derive(self.seed, "steps", self.epoch, start)
            window[:] = window[cut_batches(order, window, step_size, key).ravel()]
        return full, rest


class DistributedLengthGroupedSampler(LengthGroupedSampler):
    """One rank's shard of a length-grouped epoch.

    The shards are disjoint and equally long, and the ranks of one step get similar lengths.
    Samples that do not fill a last step on all ranks are dropped, at random, anew each epoch.

    Args:
        batch_size: the number of samples that one rank takes in a step.
        num_replicas, rank: by default, those of the process group.
    """

    def __init__(
        self,
        lengths: Any,
        batch_size: int,
        *,
        num_replicas: int | None = None,
        rank: int | None = None,
        window_batches: int = 50,
        seed: int = 0,
    ) -> None:
        super().__init__(lengths, batch_size, window_batches=window_batches, seed=seed)
        if num_replicas is not None:
            require_int("num_replicas", num_replicas, 1)
        if (num_replicas is None or rank is None) and not dist.is_initialized():
            raise RuntimeError(
                "DistributedLengthGroupedSampler found no process group. Build it after launch, "
                "or pass both num_replicas and rank. For one process, use LengthGroupedSampler."
            )
        self.num_replicas = dist.get_world_size() if num_replicas is None else num_replicas
        rank = dist.get_rank() if rank is None else rank
        self.rank = require_int("rank", rank, 0, self.num_replicas - 1)
        if not len(self):
            raise ConfigError(
                f"{len(self.lengths)} samples cannot fill one step of {self.num_replicas} ranks x "
                f"batch_size={batch_size}, so every epoch would be empty. Lower batch_size."
            )

    def __len__(self) -> int:
        return len(self.lengths) // (self.batch_size * self.num_replicas) * self.batch_size

    def __iter__(self) -> Iterator[int]:
        steps, _ = self._plan(self.batch_size * self.num_replicas)
        # Samples are dealt to the ranks in turn, so that no rank always holds a step's longest.
        return iter(steps[self.rank :: self.num_replicas].tolist())
