"""Keeps the meaning of a config's sampler, in an order that the planner can seek in."""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from d2dist import d2compat
from d2dist.batching.order import EpochOrder, Order, SamplerOrder
from d2dist.errors import ConfigError, require_even_split

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampling:
    """A sampler, as the planner needs it."""

    order_for: Callable[[int], Order]  # makes the order from a seed
    batch_size: int  # the batch size of that order
    # rank and ranks: this rank's number, and how many ranks share each of the order's batches.
    rank: int
    ranks: int
    description: str  # a text that changes when the order would
    seed: int | None = None  # the sampler's own seed, if it has one
    shuffles: bool = True
    # The sampler is not one of detectron2's, so its steps may have a meaning.
    is_users: bool = False
    # The seeds that the sampler drew for itself, by attribute name.
    drawn_seeds: dict[str, int] = field(default_factory=dict)
    # Makes this sampling again, as if the sampler had drawn the given seeds.
    reseeded: Callable[[dict[str, int]], "Sampling"] | None = None

    def recalling(self, saved: dict[str, int]) -> "Sampling":
        """This sampling, with the `saved` seeds in place of those that the sampler drew now."""
        seeds = {name: saved.get(name, seed) for name, seed in self.drawn_seeds.items()}
        return self.reseeded(seeds) if self.reseeded and seeds != self.drawn_seeds else self


def interpret(sampler: Any, size: int, total: int, rank: int, world_size: int) -> Sampling:
    """What `sampler`, or none, means for a dataset of `size` and steps of `total` samples."""
    if sampler is not None and d2compat.stock_sampler_arguments(sampler) is None:
        logger.warning(
            f"d2dist cannot seek in {type(sampler).__qualname__}, so each rank keeps the samples "
            f"that it gives. Batches then depend on the number of ranks, and a resume replays the "
            f"indices."
        )

    def with_seeds(seeds: dict[str, int]) -> Sampling:
        if seeds:
            d2compat.reseed_sampler(sampler, seeds)
        plain = _interpret(sampler, size, total, rank, world_size)
        return replace(plain, drawn_seeds=seeds, reseeded=with_seeds)

    return with_seeds(d2compat.drawn_seeds_of(sampler))


def steps_in_a_pass(sampler: Any, batch_size: int, world_size: int) -> int | None:
    """How many whole batches of `batch_size` a rank gets in a pass of `sampler`, if it says."""
    if (own := length_of(sampler)) is not None:
        return max(1, own // batch_size)
    shared = d2compat.draws_in_a_pass(sampler)
    return None if shared is None else max(1, int(shared // (batch_size * world_size)))


def length_of(source: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(source)
    return None


def _interpret(sampler: Any, size: int, total: int, rank: int, world_size: int) -> Sampling:
    arguments: Any = {"size": size, "shuffle": True}
    if sampler is not None:
        arguments = d2compat.stock_sampler_arguments(sampler)
    if arguments is None:
        name = type(sampler).__qualname__
        batch_size = require_even_split(total, world_size)
        passes = partial(_one_pass, sampler)
        place = {"rank": rank, "world_size": world_size}
        steps = steps_in_a_pass(sampler, batch_size, world_size)
        own = partial(SamplerOrder, passes, size, batch_size, **place, steps_per_epoch=steps)
        return Sampling(own, batch_size, 0, 1, f"{name} on {world_size} ranks", is_users=True)

    seed = arguments.pop("seed", None)
    _check(arguments, size)
    if not arguments["shuffle"]:
        logger.info("The sampler does not shuffle. Its order is kept unless window_steps is set.")
    return Sampling(
        lambda seed: EpochOrder(batch_size=total, seed=seed, **arguments),
        total,
        rank,
        world_size,
        ", ".join(f"{key} {_shown(value)}" for key, value in arguments.items()),
        seed,
        bool(arguments["shuffle"]),
    )


def _check(arguments: dict[str, Any], size: int) -> None:
    if arguments["size"] > size:
        raise ConfigError(
            f"The sampler is for {arguments['size']} samples, but the dataset has {size}. "
            f"Build both from the same dataset."
        )
    factors = arguments.get("repeat_factors")
    if factors is not None and not (factors.min() >= 0 and 0 < factors.sum() < np.inf):
        raise ConfigError(
            f"The sampler's repeat factors run from {factors.min()} to {factors.max()}. They must "
            f"be finite, at least 0, and not all 0."
        )


def _shown(value: Any) -> Any:
    return hashlib.blake2b(value, digest_size=8).hexdigest() if np.ndim(value) else value


def _one_pass(sampler: Any, epoch: int) -> Iterable[int]:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    return sampler
