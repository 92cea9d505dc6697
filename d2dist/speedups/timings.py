"""Runs a trial's jobs on all ranks together, keeps their results, and watches the time.

Each rank runs a job on its own batch, and shares what it measured. All that a caller can learn here
follows from the shared figures alone, so ranks that decide by them reach one answer.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.speedups.gradients import Gradients

_SLACK = 1.2  # on a job's forecast time


class Job(NamedTuple):
    """One timed run of the slowest rank's part of a typical step."""

    size: int  # the images in a pass
    speedups: tuple[str, ...]
    passes: int  # how many of the step's passes to run
    turn: int | None = 0  # which step. None is the largest pass of any
    is_nudged: bool = False  # the weights are rounded anew, to measure the gradients' noise
    in_float32: bool = False  # AMP and TF32 are off


class Cost(NamedTuple):
    """The slowest rank's part of a mean step."""

    passes: int
    pixels: float


class Failed(Exception):
    """A job's passes cannot run. The message says why."""


class NoData(Exception):
    """A job's images cannot be loaded, or not in time. That says nothing about the job."""


# Runs a job on this rank alone, given the seconds that loading may take. Returns its passes' time.
Measure = Callable[[Job, float], tuple[float, Gradients]]


class Timings:
    """`costs` holds each size's, the same on all ranks. `deadline` is by `time.monotonic`."""

    def __init__(self, measure: Measure, costs: Mapping[int, Cost], deadline: float) -> None:
        self._measure, self.costs, self._deadline = measure, costs, deadline
        self.left_s = min(on_all_ranks(lambda: deadline - time.monotonic()))
        self.failures: dict[Job, str] = {}
        self.gradients: dict[Job, Gradients] = {}  # this rank's, of each job that has run on all
        self.why_no_data: str | None = None
        self._runs: dict[Job, list[Sequence[float]]] = {}  # each run's seconds on every rank
        self._s_per_pixel = 0.0  # by the first job
        self._new_shape_s = 0.0  # what a pass takes longer the first time, as cuDNN plans kernels

    def run(self, job: Job) -> bool:
        """Run `job` if there is time. Returns whether it ran on all ranks."""
        if job in self.failures or not self.has_time_for([job]):
            return False
        forecast_s = self.forecast([job])

        def attempt() -> tuple[float | Exception, float]:
            outcome: float | Exception
            try:
                outcome, self.gradients[job] = self._measure(job, self.left_s - forecast_s)
            except (Failed, NoData) as error:
                outcome = type(error)(str(error))  # without the frames, which hold activations
            return outcome, self._deadline - time.monotonic()

        outcomes, left = zip(*on_all_ranks(attempt), strict=True)
        self.left_s = min(left)
        errors = [(rank, each) for rank, each in enumerate(outcomes) if isinstance(each, Exception)]
        for rank, error in reversed(errors):
            why = str(error) if len(errors) == len(outcomes) else f"on rank {rank}, {error}"
            self.gradients.pop(job, None)
            if isinstance(error, NoData):
                self.why_no_data, self.left_s = why, -math.inf
            else:
                self.failures[job] = why
        if not errors:
            self._learn_from(job._replace(is_nudged=False), outcomes, forecast_s)
        return not errors

    def runs_of(self, job: Job) -> int:
        return len(self._runs.get(job._replace(is_nudged=False), ()))

    def seconds(self, job: Job) -> float:
        """The mean of the ranks' best times."""
        best = list(map(min, zip(*self._runs[job], strict=True)))
        return sum(best) / len(best)

    def forecast(self, jobs: Sequence[Job]) -> float:
        total, seen = 0.0, set(self._runs)
        for job in (each._replace(is_nudged=False) for each in jobs):
            alike = self._runs.get(job) or self._runs.get(job._replace(turn=0))
            total += min(map(max, alike)) if alike else self._s_per_pixel * self._pixels(job)
            total += self._new_shape_s * job.passes * (job not in seen)
            seen.add(job)
        return total

    def has_time_for(self, jobs: Sequence[Job], seconds: float = math.inf) -> bool:
        return _SLACK * self.forecast(jobs) < min(seconds, self.left_s)

    def _learn_from(self, job: Job, seconds: Sequence[float], forecast_s: float) -> None:
        runs = self._runs.setdefault(job, [])
        runs.append(seconds)
        if job == next(iter(self._runs)):  # its first run also started the device's libraries
            self._s_per_pixel = min(map(max, runs)) / self._pixels(job)
        elif len(runs) == 2:
            self._new_shape_s = max(self._new_shape_s, (max(runs[0]) - max(seconds)) / job.passes)
        elif len(runs) == 1 and job.turn is None:  # which is never run again
            self._new_shape_s = max(self._new_shape_s, max(seconds) - forecast_s)

    def _pixels(self, job: Job) -> float:
        usual = self.costs[job.size].pixels * job.passes / self.costs[job.size].passes
        return usual * (2 if job.turn is None else 1)
