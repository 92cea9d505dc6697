"""Real passes on this device: their time for `plan --measure`, and their memory for `doctor`."""

import itertools
import logging
import math
import statistics
import sys
from time import monotonic, perf_counter
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils.events import EventStorage

from d2dist.errors import ConfigError
from d2dist.loader.bad_samples import BadSamples
from d2dist.loader.mapping import Steps
from d2dist.loader.passes import MicroBatches
from d2dist.loader.planned import PlannedLoader
from d2dist.reports.forecast import Forecast, Schedule
from d2dist.run.build import Run
from d2dist.training.trainer import Trainer

logger = logging.getLogger(__name__)

_SECONDS = 40
_MOST_ROUNDS = 12
_STEPS_SEARCHED = 500


def time_steps(run: Run, result: Forecast) -> list[float]:
    """The seconds of a mean step under each schedule, or infinity where memory runs out.

    The schedules take turns. Each runs the slowest rank's part of its most typical steps, without
    loading or an all-reduce, which are the same for all.
    """
    try:
        DetectionCheckpointer(run.model).load(run.initial_weights())
    except (OSError, ConfigError) as error:
        logger.warning(f"train.init_checkpoint cannot be read, so the weights are random: {error}")
    trainer = run.idle_trainer()
    times: list[list[float]] = [[] for _ in result.schedules]
    end = monotonic() + _SECONDS
    for turn in range(_MOST_ROUNDS):
        for schedule, own in zip(result.schedules, times, strict=True):
            if math.inf not in own:
                own.append(_time_step(trainer, schedule, turn, result.load))
        if monotonic() > end and turn:
            break
    # The first turn warms up.
    return [math.inf if math.inf in own else statistics.median(own[1:]) for own in times]


def _time_step(trainer: Trainer, schedule: Schedule, turn: int, load: Steps) -> float:
    loads = schedule.padded.sum(axis=2)
    costs = loads.max(axis=1)
    step = np.argsort(np.abs(costs - costs.mean()), kind="stable")[turn]
    draws = schedule.draws[step][int(loads[step].argmax())]
    parts, report = load[draws.passes()]
    BadSamples(load.max_bad_samples).add(report.bad)
    on_gpu = any(each.is_cuda for each in trainer.model.parameters())
    start = perf_counter()
    try:
        with EventStorage():
            trainer.backward(MicroBatches(parts, 1 / len(parts), collated=True))
            trainer.update()
    except torch.cuda.OutOfMemoryError:
        return math.inf
    except FloatingPointError as error:
        raise ConfigError(f"--measure needs a train.init_checkpoint that works: {error}") from None
    if on_gpu:
        torch.cuda.synchronize()
    return float((perf_counter() - start) * costs.mean() / costs[step])


def peak_memory(run: Run) -> str:
    torch.cuda.reset_peak_memory_stats()
    try:
        what = run_largest_pass(run.idle_trainer(), run.train_loader)
    except torch.cuda.OutOfMemoryError:
        raise ConfigError(
            "The largest pass does not fit on this GPU. Lower d2dist.step.micro_batch_size, or "
            "use more ranks."
        ) from None
    used, total = torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1]
    return f"memory: {used / 2**30:.1f} of {total / 2**30:.1f} GiB at the peak, for {what}"


def run_largest_pass(trainer: Trainer, loader: Any) -> str:
    """Run the pass twice, as the first update makes the optimizer's state. Returns its size."""
    if isinstance(loader, PlannedLoader):
        steps = itertools.islice(loader.planner.batches(), _STEPS_SEARCHED)
        passes = (
            s[np.concatenate(loader.split.arrange(s.sort_keys, loader.grouping))] for s in steps
        )
        costliest = (each[int(loader.grouping.cost(each.sort_keys).argmax())] for each in passes)
        draws = max(costliest, key=lambda each: loader.grouping.cost(each.sort_keys)).draws()
        load = Steps(loader.load_sample, loader.planner, loader.collate_fn, sys.maxsize)
        batches = (load[[draws]][0][0] for _ in range(2))
        what = f"the largest pass in {_STEPS_SEARCHED} steps, of {len(draws)} images"
    else:
        batches, what = (each for each in itertools.islice(loader, 2)), "the first two batches"
    with EventStorage():
        for batch in batches:
            trainer.backward(batch)
            trainer.update()
    return what
