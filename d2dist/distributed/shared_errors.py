"""Work that one rank may fail at, arranged so that all ranks fail together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from d2dist.distributed import identity, world
from d2dist.errors import D2DistError

T = TypeVar("T")


def on_all_ranks(work: Callable[[], T]) -> list[T]:
    """Every rank's result of `work`. If any raises a `D2DistError`, they all raise the first."""
    try:
        outcome: T | D2DistError = work()
    except D2DistError as error:
        outcome = error
    outcomes: list[Any] = [outcome] * identity.get_world_size()
    if identity.is_distributed():
        dist.all_gather_object(outcomes, outcome, world.own_group())
    for each in outcomes:
        if isinstance(each, D2DistError):
            raise each
    return outcomes


def on_main_rank(work: Callable[[], T]) -> T:
    """The main rank's result of `work`, or its `D2DistError`, on every rank."""
    return on_all_ranks(work if identity.get_rank() == 0 else lambda: None)[0]  # type: ignore


def on_each_rank(work: Callable[[], T]) -> T:
    """This rank's result of `work`, which is not sent. Errors are shared as in `on_all_ranks`."""
    own: list[T] = []
    on_all_ranks(lambda: own.append(work()))
    return own[0]
