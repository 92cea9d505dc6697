"""Hands a rank's draws to the loader's workers, and puts its steps together from their results."""

import itertools
import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from detectron2.data.build import trivial_batch_collator
from torch.utils.data import DataLoader

from d2dist import rng
from d2dist.batching.planner import Draw
from d2dist.loader.mapping import Report, Steps

Passes = list[list[Draw]]
LoadedStep = tuple[list[Any], Report]  # a batch for each pass


def step_by_step(
    plan: Iterable[Passes], load: Steps, options: Mapping[str, Any]
) -> Iterator[LoadedStep]:
    """A worker loads a whole step, as stock's do under `aspect_ratio_grouping=False`."""
    # Without a generator of its own, the loader would take a draw from the global one.
    generator = torch.Generator().manual_seed(load.planner.seed % 2**63)
    own: Any = {"batch_size": None, "collate_fn": trivial_batch_collator, "generator": generator}
    return iter(DataLoader(load, sampler=plan, **own, **options))


def image_by_image(
    plan: Iterable[Passes], load: Steps, options: Mapping[str, Any]
) -> Iterator[LoadedStep]:
    """A worker loads one image at a time, and this process collates them, as in stock.

    So no more images wait in shared memory than under stock's loader, however large a step is.
    """
    requested: deque[Passes] = deque()

    def images() -> Iterator[Passes]:
        for passes in plan:
            requested.append(passes)
            yield from ([[draw]] for draw in itertools.chain(*passes))

    def next_step() -> LoadedStep:
        batches: list[Any] = []
        report = Report()
        for draws in requested.popleft():
            samples = []
            for _ in draws:
                found, latest = next(loaded)
                report.add(latest)
                if load.has_failed(report):
                    return batches, report
                samples += found[0]
            batches.append(_collated(samples, load, report))
        return batches, report

    single = replace(load, collate_fn=None, reports_generators=load.collate_fn is not None)
    loaded = step_by_step(images(), single, options)  # which at once requests the first images
    return iter(next_step, None)


def _collated(samples: list[Any], load: Steps, report: Report) -> Any:
    if load.collate_fn is None:
        return samples
    with rng.preserved():
        rng.restore(pickle.loads(report.generators))
        return load.collate_fn(samples)
