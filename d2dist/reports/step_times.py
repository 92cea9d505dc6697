"""`d2dist plan --measure`: times a step under each choice, with the real model on this device."""

import logging
import math
import statistics
from time import monotonic, perf_counter

import numpy as np
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils.events import EventStorage

from d2dist.errors import ConfigError
from d2dist.loader.bad_samples import BadSamples
from d2dist.loader.mapping import Steps
from d2dist.loader.passes import MicroBatches
from d2dist.reports.forecast import Forecast, Schedule
from d2dist.run.build import Run
from d2dist.training.trainer import Trainer

logger = logging.getLogger(__name__)

_SECONDS = 40
_MOST_ROUNDS = 12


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
