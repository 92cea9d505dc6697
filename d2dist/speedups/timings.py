"""Runs a trial's jobs on all ranks together, keeps their results, and watches the time.

Each rank runs a job on its own batch, and shares what it measured. All that a caller can learn here
follows from the shared figures alone, so ranks that decide by them reach one answer.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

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


class Measured(NamedTuple):
    """What a job found on one rank."""

    seconds: float  # that its passes took
    gradients: Gradients
    headroom: float = math.inf  # the factor by which the largest pass could grow, and still fit


class Failed(Exception):
    """A job's passes cannot run. The message says why."""


class NoData(Exception):
    """A job's images cannot be loaded, or not in time. That says nothing about the job."""


# Runs a job on this rank alone, given the seconds that loading may take, or None for no hurry.
Measure = Callable[[Job, float | None], Measured]


class Timings:
    """`costs` holds each size's, the same on all ranks. `deadline` is by `time.monotonic`."""

    def __init__(self, measure: Measure, costs: Mapping[int, Cost], deadline: float) -> None:
        self._measure, self.costs, self._deadline = measure, costs, deadline
        self.left_s = min(on_all_ranks(lambda: deadline - time.monotonic()))
        self.failures: dict[Job, str] = {}
        self.gradients: dict[Job, Gradients] = {}  # this rank's, of each job that has run on all
        self.headroom: dict[Job, float] = {}  # the least of any rank, in the job's latest run
        self.why_no_data: str | None = None
        self._runs: dict[Job, list[Sequence[float]]] = {}  # each run's seconds on every rank
        self._pass_s: dict[float, float] = {}  # the seconds of a pass, by its pixels
        self._new_shape_s = 0.0  # what a pass takes longer the first time, as cuDNN plans kernels

    def run(self, job: Job, *, must: bool = False) -> bool:
        """Run `job` if there is time, or if it `must`. Returns whether it ran on all ranks."""
        if job in self.failures or self.why_no_data or not (must or self.has_time_for([job])):
            return False
        loading_s = None if must else self.left_s - self.forecast([job])

        def attempt() -> tuple[Measured | Exception, float]:
            outcome: Measured | Exception
            try:
                outcome = self._measure(job, loading_s)
                self.gradients[job], outcome = outcome.gradients, outcome._replace(gradients=[])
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
                self.why_no_data = why
            else:
                self.failures[job] = why
        if not errors:
            self.headroom[job] = min(each.headroom for each in outcomes)
            runs = self._runs.setdefault(job._replace(is_nudged=False), [])
            runs.append([each.seconds for each in outcomes])
            if len(runs) == 2 and job != next(iter(self._runs)):  # which also started the device
                self._new_shape_s = max(self._new_shape_s, self._warm_up_s(job) / job.passes)
        return not errors

    def calibrate(self, job: Job) -> bool:
        """Run `job` twice, however long that takes, and base forecasts on the second run."""
        if not all(self.run(job, must=True) for _ in range(2 - self.runs_of(job))):
            return False
        if not self._pass_s:  # starting the device's libraries would have cost the run as much
            self.add_time(self._warm_up_s(job))
        self._pass_s[self._pixels_a_pass(job)] = min(map(max, self._runs[job])) / job.passes
        return True

    def add_time(self, seconds: float) -> None:
        self._deadline += seconds
        self.left_s += seconds

    def runs_of(self, job: Job) -> int:
        return len(self._runs.get(job._replace(is_nudged=False), ()))

    def seconds(self, job: Job) -> float:
        """The mean of the ranks' best times."""
        best = list(map(min, zip(*self._runs[job], strict=True)))
        return sum(best) / len(best)

    def usual_s(self, job: Job) -> float:
        """The seconds of `job` on shapes that have run. A new size lies between timed ones."""
        if alike := self._runs.get(job) or self._runs.get(job._replace(turn=0)):
            return min(map(max, alike))
        pixels, pass_s = zip(*sorted(self._pass_s.items()), strict=True)
        passes = 2 if job.turn is None else job.passes
        return passes * float(np.interp(self._pixels_a_pass(job), pixels, pass_s))

    def forecast(self, jobs: Sequence[Job]) -> float:
        """The seconds that running the jobs would take now."""
        plain = [job._replace(is_nudged=False) for job in jobs]
        new_passes = sum(job.passes for job in set(plain) - self._runs.keys())
        return sum(map(self.usual_s, plain)) + self._new_shape_s * new_passes

    def has_time_for(self, jobs: Sequence[Job], seconds: float = math.inf) -> bool:
        return not self.why_no_data and _SLACK * self.forecast(jobs) < min(seconds, self.left_s)

    def _warm_up_s(self, job: Job) -> float:
        first, second, *_ = self._runs[job._replace(is_nudged=False)]
        return max(0.0, max(first) - max(second))

    def _pixels_a_pass(self, job: Job) -> float:
        return self.costs[job.size].pixels / self.costs[job.size].passes
