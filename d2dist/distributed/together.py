"""Work that one rank may fail at, arranged so that all ranks fail together."""

from collections.abc import Callable
from typing import TypeVar

from detectron2.utils import comm

from d2dist.errors import D2DistError
from d2dist.launcher import lifecycle

T = TypeVar("T")


def on_all_ranks(work: Callable[[], T]) -> list[T]:
    """Every rank's result of `work`. If any raises a `D2DistError`, they all raise the first."""
    try:
        outcome: T | D2DistError = work()
    except D2DistError as error:
        outcome = error
    outcomes = comm.all_gather(outcome, lifecycle.own_group())
    for each in outcomes:
        if isinstance(each, D2DistError):
            raise each
    return outcomes


def on_main_rank(work: Callable[[], T]) -> T:
    """The main rank's result of `work`, or its `D2DistError`, on every rank."""
    return on_all_ranks(work if comm.is_main_process() else lambda: None)[0]  # type: ignore
