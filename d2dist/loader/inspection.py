"""Decides whether a dataset can be planned, and learns its sizes without touching it."""

import functools
import heapq
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from detectron2.data import DatasetMapper

from d2dist import rng
from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.errors import DataError
from d2dist.forking import ForkFailed, in_a_fork
from d2dist.loader import sizes
from d2dist.loader.dry_run import PROBE_TIMEOUT_S
from d2dist.loader.paths import problem_with_paths, spread
from d2dist.loader.shared_dataset import Records, load_once_per_node, pack
from d2dist.loader.sizes import Survey, describes_images
from d2dist.streams.guard import fingerprint

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_UNKNOWN = 0.1  # the largest share of samples whose size may be unknown


class Unplannable(DataError):
    """The stock loader must take over, for the reason in the message. All ranks raise together."""


def read(dataset: Any, work: Callable[[], T], timeout_s: float | None = None) -> T:
    """The result of `work`, which reads `dataset`. A user's class is read in a fork."""
    if isinstance(dataset, list | tuple | Records):
        return work()

    def seeded() -> T:  # the same on all ranks
        rng.seed_all(0)
        return work()

    try:
        return in_a_fork(seeded, timeout_s)
    except ForkFailed as error:
        raise Unplannable(f"This dataset cannot be read ahead of training ({error}).") from None


def require_plain_records(dataset: Any, *, needs_sizes: bool) -> None:
    """Refuse a dataset that would be slow to read through, or that draws at random."""

    def check() -> None:
        if needs_sizes and not describes_images(dataset[0]):
            raise Unplannable("This dataset has no sizes apart from its images.")
        indices = spread(len(dataset)) if needs_sizes else []
        if len({str(sizes.survey([dataset[index] for index in indices])) for _ in range(2)}) > 1:
            raise Unplannable("This dataset gives another sample each time for the same index.")

    if not isinstance(dataset, list | Records):
        read(dataset, check, PROBE_TIMEOUT_S)


def warn_of_missing_paths(dataset: Any) -> None:
    if problem := read(dataset, lambda: problem_with_paths(dataset), PROBE_TIMEOUT_S):
        logger.warning(problem)


def survey(dataset: Any, *, together: bool, read_headers: bool) -> tuple[Any, Survey]:
    """The dataset in a form that workers do not copy, and its sizes, checked across ranks."""
    if isinstance(dataset, list) and not together:
        dataset = pack(dataset, read_headers=read_headers)

    def look() -> Survey:
        found = dataset.survey if isinstance(dataset, Records) else sizes.survey(dataset)
        if read_headers and not isinstance(dataset, list) and not found.sizes.all():
            found = replace(found, sizes=found.sizes.copy())
            sizes.fill_in_sizes(dataset, found.sizes)
        return found

    looked = functools.cache(lambda: read(dataset, look))
    if together:
        _require_the_same(dataset, on_all_ranks(lambda: str(looked())))
    if isinstance(dataset, list):
        shared = load_once_per_node(lambda: dataset, read_headers=read_headers)
        return shared, shared.survey
    return dataset, looked()


def planning_sizes(dataset: Any, found: Survey, mapper: Any, may_be_bad: bool) -> np.ndarray:
    """Every sample's size. A few that are not known count as typical."""
    unknown = found.sizes[:, 0] <= 0
    if not unknown.any():
        return found.sizes
    first = int(unknown.argmax())
    problem = read(dataset, lambda: sizes.problem_with_size(dataset[first], first))
    if type(mapper) is DatasetMapper and not may_be_bad:
        raise DataError(problem)  # fail early, since DatasetMapper would fail on that sample
    if unknown.mean() > _MOST_UNKNOWN:
        raise Unplannable(f"The size of {unknown.sum()} samples is not known. {problem}")
    logger.warning(f"{unknown.sum()} samples are planned at a typical size. {problem}")
    typical = np.median(found.sizes[~unknown], axis=0).astype(found.sizes.dtype)
    return np.where(unknown[:, None], typical, found.sizes)


def _require_the_same(dataset: Any, views: list[str]) -> None:
    if not (odd := next((rank for rank, view in enumerate(views) if view != views[0]), None)):
        return
    difference = f"rank 0 has {views[0]}, and rank {odd} has {views[odd]}"

    def some() -> set[int]:  # the smallest hashes, so that ranks choose a common sample alike
        return set(heapq.nsmallest(256, (fingerprint(dataset[n]) for n in range(len(dataset)))))

    prints = on_all_ranks(lambda: read(dataset, some))
    if not prints[0] & prints[odd]:
        raise Unplannable(f"Each rank has samples of its own: {difference}.")
    raise DataError(
        f"Ranks see different datasets: {difference}. They would repeat some samples and miss "
        f"others. Build the list in one order everywhere (sort os.listdir), or set "
        f"d2dist.sampler.group_by=stock."
    )
