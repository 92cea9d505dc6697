"""Runs a trial's jobs on a trainer's own model and batches."""

import contextlib
import gc
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from detectron2.utils import comm

from d2dist.distributed.shared_errors import on_all_ranks, on_main_rank
from d2dist.forking import ForkFailed
from d2dist.launcher import lifecycle
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.typical import TypicalSteps
from d2dist.speedups import trial
from d2dist.speedups.registry import Speedups
from d2dist.speedups.timings import Cost, Failed, Job, Measured, NoData, Timings
from d2dist.speedups.trial import Result, Row, Trial
from d2dist.training.stand_in import StandIn

_RANKS_THAT_DIFFER = 4  # in the steps that they time. More would reach untypical ones
_CLOSING_S = 1.0


def run_trial(
    trainer: Any,
    data: Any,
    untimed: Result,
    sizes: Sequence[int],
    candidates: Sequence[str],
    steps_left: float,
) -> Result:
    """Choose among `sizes`, the largest first, and the speed-ups. Every rank must call this.

    Args:
        data: a planned loader, or else this rank's first batch.
        steps_left: infinite if the trial is to run whether or not it pays.
    """
    start = time.monotonic()
    deadline = start + min(trial.LONGEST_S, lifecycle.limits.timeout_s / 2) - _CLOSING_S
    jobs = _Jobs(trainer, data, _spread(sizes, untimed.size))
    with contextlib.ExitStack() as undo:
        undo.push(jobs.raise_the_fatal_error)
        if gpu := next((p.device for p in trainer.model.parameters() if p.is_cuda), None):
            undo.enter_context(torch.cuda.device(gpu))
            undo.callback(torch.cuda.reset_peak_memory_stats)  # which the log shows as max_mem
            undo.callback(torch.cuda.empty_cache)
        if why := next(filter(None, on_all_ranks(partial(jobs.open, undo))), None):
            result = Result(untimed.size, untimed.speedups, [Row("the trial", None, why)])
        else:
            costs, is_rough = on_main_rank(lambda: (jobs.costs(), jobs.stand_in.is_rough))
            timings = Timings(jobs.measure, costs, deadline)
            result = Trial(timings, is_rough).run(untimed, candidates, steps_left)
    result.seconds = time.monotonic() - start
    return result


class _Jobs:
    """Runs a trial's jobs on this rank. An error is one job's failure, unless it spoils the GPU."""

    stand_in: StandIn

    def __init__(self, trainer: Any, data: Any, sizes: list[int]) -> None:
        self._trainer, self._data, self._sizes = trainer, data, sizes
        self._first_place = trial.TURNS * (comm.get_rank() % _RANKS_THAT_DIFFER)
        self._steps: TypicalSteps | None = None

    def open(self, undo: contextlib.ExitStack) -> str | None:
        """Prepare the jobs, until `undo` closes. Returns why that failed, if it did."""
        try:
            if isinstance(self._data, PlannedLoader):
                self._steps = TypicalSteps(self._data, self._sizes)
            self.stand_in = undo.enter_context(StandIn(self._trainer))
        except Exception as error:
            return _verdict_on(error)
        return None

    def costs(self) -> dict[int, Cost]:
        if (steps := self._steps) is None:
            return {self._sizes[0]: Cost(1, 1.0)}
        return {size: Cost(steps.passes[size], steps.mean_pixels[size]) for size in self._sizes}

    def measure(self, job: Job, loading_s: float | None) -> Measured:
        try:
            batch, ratio = self._batch(job, loading_s or lifecycle.limits.timeout_s / 2)
        except Exception as error:
            raise NoData(_verdict_on(error)) from None
        try:
            speedups = Speedups.suiting(self.stand_in.model, job.speedups)
            seconds, gradients = self.stand_in.run(
                batch, speedups, is_nudged=job.is_nudged, in_float32=job.in_float32
            )
            headroom = self.stand_in.headroom() if job.turn is None else math.inf
            return Measured(seconds / ratio, gradients, headroom)
        except Exception as error:
            if self.stand_in.fatal_error:
                raise
            verdict = _verdict_on(error)
        gc.collect()  # the error's frames form a cycle, which holds the pass's activations
        raise Failed(verdict)

    def raise_the_fatal_error(self, *_: object) -> None:
        """On a spoilt GPU all clean-up fails too, which would bury the model's own traceback."""
        if hasattr(self, "stand_in") and (error := self.stand_in.fatal_error):
            raise error from error.__cause__

    def _batch(self, job: Job, timeout_s: float) -> tuple[Any, float]:
        if (steps := self._steps) is None:
            return self._data, 1.0
        draws, ratio = steps.largest(job.size), 1.0
        if job.turn is not None:
            draws, ratio = steps.typical(job.size, self._first_place + job.turn, job.passes)
        return steps.load(draws, timeout_s), ratio


def _verdict_on(error: Exception) -> str:
    if isinstance(error, torch.cuda.OutOfMemoryError | MemoryError):
        return "it runs out of memory"
    text = str(error).strip().partition("\n")[0][:120]
    kind = "" if isinstance(error, ForkFailed) else f"{type(error).__name__}: "
    return f"it fails ({kind}{text})"


def _spread(sizes: Sequence[int], untimed: int) -> list[int]:
    """`sizes` without those so close to a larger one that they are not worth their time."""
    kept = [sizes[0]]
    for size in sizes[1:]:
        if 3 * size <= 2 * kept[-1] or size == untimed:
            kept.append(size)
    return kept
