"""The trial: which micro-batch size and which speed-ups are right and faster on this device.

Every rank runs the same jobs, each on its own batches, and shares what it measured. All decisions
follow from the shared figures alone, so the ranks reach one answer.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.speedups import gradients

LONGEST_S = 30.0
LEAST_GAIN = 1.05
TURNS = 3  # how many different steps a race may take

# The turn of each round of a race. A shape's second run is the one that counts, since cuDNN plans
# its kernels in the first.
_ROUNDS = [[0], [0], *([turn] * 2 for turn in range(1, TURNS))]
_SHARE_FOR_SIZES = 0.6  # of the time, if there are speed-ups to try after them
_JOB_S = 0.25  # a speed-up is timed on as many of a step's passes as take about this long
_SLACK = 1.2  # on a job's forecast time


class Job(NamedTuple):
    """One timed run of the slowest rank's part of a typical step."""

    size: int  # the images in a pass
    speedups: tuple[str, ...]
    passes: int  # how many of the step's passes to run
    turn: int | None = 0  # which step. None is the largest pass of any
    is_nudged: bool = False  # the weights are rounded anew, to measure the gradients' noise


class Cost(NamedTuple):
    """The slowest rank's part of a mean step."""

    passes: int
    pixels: float


class Failed(Exception):
    """A job cannot run. The message says why."""


class Row(NamedTuple):
    choice: str
    step_s: float | None  # the passes of a step, without the loader, the update and the all-reduce
    verdict: str


@dataclass
class Result:
    size: int
    speedups: tuple[str, ...]
    rows: list[Row] = field(default_factory=list)
    seconds: float = 0.0
    is_skipped: bool = False  # the run is too short to earn a trial back


Measure = Callable[[Job], tuple[float, gradients.Gradients]]


class Trial:
    """Args:
    measure: runs a job on this rank alone. Returns its seconds and gradients, or raises `Failed`.
    costs: the sizes to choose from, the largest first. The same on all ranks.
    deadline: the `time.monotonic` by which to be done.
    """

    def __init__(self, measure: Measure, costs: Mapping[int, Cost], deadline: float) -> None:
        self._measure, self._costs, self._deadline = measure, costs, deadline
        self._left_s = min(on_all_ranks(lambda: deadline - time.monotonic()))
        self._seconds: dict[Job, list[float]] = {}  # each rank's best so far
        self._gradients: dict[Job, gradients.Gradients] = {}  # this rank's
        self._failures: dict[Job, str] = {}
        self._s_per_pixel = math.inf
        self._rows: dict[str, Row] = {}

    def run(self, untimed: Result, candidates: Sequence[str], steps_left: float) -> Result:
        """The best choice. What there is no time to try stays as it is in `untimed`.

        Args:
            candidates: the speed-ups to try. Any others in `untimed` were given, and are kept.
        """
        given = tuple(name for name in untimed.speedups if name not in candidates)
        sizes = self._runnable_sizes(given)
        if not sizes:
            return replace(untimed, rows=list(self._rows.values()))
        step_s = self._forecast([self._step(sizes[0], given)])
        if steps_left * step_s * (LEAST_GAIN - 1) < LONGEST_S:
            return replace(untimed, is_skipped=True)
        size = self._choose_size(sizes, untimed.size, given, _SHARE_FOR_SIZES if candidates else 1)
        kept = self._choose_speedups(self._step(size, given), candidates, untimed.speedups)
        return Result(size, kept, list(self._rows.values()))

    # The size.

    def _runnable_sizes(self, speedups: tuple[str, ...]) -> list[int]:
        """All sizes down to the smallest that runs. Its pass gives the pace for the forecasts."""
        sizes = list(self._costs)
        while sizes and self._left_s > 0:
            if self._run(probe := Job(sizes[-1], speedups, passes=1)):
                if self._has_time_for([probe]):  # a first pass also starts the device's libraries
                    self._run(probe._replace(is_nudged=True))
                return sizes
            self._note(self._name(sizes.pop()), None, self._failures[probe])
        return []

    def _choose_size(self, sizes: list[int], untimed: int, speedups: tuple, share: float) -> int:
        if len(self._affordable(sizes, speedups, share)) == 1:
            sizes = [size for size in sizes if size <= untimed] or sizes[-1:]
            share = 0
        while len(sizes) > 1 and (why := self._why_not_at_its_largest(sizes[0], speedups)):
            self._note(self._name(sizes.pop(0)), None, why)
        steps = [self._step(size, speedups) for size in self._affordable(sizes, speedups, share)]
        if len(steps) == 1:
            is_alone = len(sizes) == 1 and (share or len(self._costs) == 1)
            self._note(self._name(sizes[0]), None, "kept" if is_alone else "kept, with no time")
            return sizes[0]

        seconds, _ = self._race(steps, share * self._left_s)
        best = steps[0]
        for step in steps[1:]:
            if seconds[step] * LEAST_GAIN <= seconds[best] and step not in self._failures:
                best = step
        for step in steps:
            verdict = "kept" if step is best else "not 5% faster"
            self._note(self._name(step.size), seconds[step], self._failures.get(step, verdict))
        return best.size

    def _affordable(self, sizes: list[int], speedups: tuple, share: float) -> list[int]:
        """The first size, and as many others as a race has time for: those that pad the least."""
        chosen = sizes[:1]
        for size in sorted(sizes[1:], key=lambda each: self._costs[each].pixels):
            steps = [self._step(each, speedups) for each in [*chosen, size]]
            if self._forecast([*steps, *steps, steps[0]]) < share * self._left_s:
                chosen.append(size)
        return sorted(chosen, reverse=True)

    def _why_not_at_its_largest(self, size: int, speedups: tuple) -> str | None:
        largest = Job(size, speedups, passes=1, turn=None)
        if largest not in self._seconds and self._has_time_for([largest]):
            self._run(largest)
        return self._failures.get(largest)

    # The speed-ups.

    def _choose_speedups(self, step: Job, candidates: Sequence[str], untimed: tuple) -> tuple:
        wanted = int(step.passes * _JOB_S / self._forecast([step]))
        stock = best = step._replace(passes=min(step.passes, max(1, wanted)))
        untried: list[str] = []
        for place, name in enumerate(candidates):
            tried = best._replace(speedups=(*best.speedups, name))
            if not self._has_noise(stock) or not self._has_time_for([tried]):
                untried += [name] * (name in untimed)
                self._note(name, None, f"{'kept' if name in untimed else 'off'}, with no time")
                continue
            seconds, turns = self._race([best, tried], self._left_s / (len(candidates) - place + 1))
            why = self._failures.get(tried) or self._why_wrong(stock, tried, turns)
            if not why and seconds[tried] * LEAST_GAIN > seconds[best]:
                why = "not 5% faster"
            why = why or self._why_not_at_its_largest(step.size, tried.speedups)
            self._note(name, seconds[tried] * step.passes / stock.passes, why or "kept")
            best = best if why else tried
        return (*best.speedups, *untried)

    def _why_wrong(self, stock: Job, tried: Job, turns: list[int]) -> str | None:
        """A right speed-up may tip a close decision in one batch, so a majority decides."""
        turns = [turn for turn in turns if self._has_noise(stock._replace(turn=turn))]
        jobs = stock, stock._replace(is_nudged=True), tried
        found = [[self._gradients[job._replace(turn=turn)] for turn in turns] for job in jobs]
        votes = [each for own in on_all_ranks(lambda: gradients.agreements(*found)) for each in own]
        return None if 2 * sum(votes) > len(votes) else "its gradients are not stock's"

    def _has_noise(self, stock: Job) -> bool:
        """Whether both runs of `stock` are there, after making them if there is time."""
        missing = [j for j in (stock, stock._replace(is_nudged=True)) if j not in self._gradients]
        return not missing or (self._has_time_for(missing) and all(map(self._run, missing)))

    # Timing.

    def _race(self, jobs: list[Job], seconds: float) -> tuple[dict[Job, float], list[int]]:
        """Run the jobs in turn for about `seconds`. Returns their mean times, and the turns run."""
        until, turns = self._left_s - seconds, [0]
        for number, rounds in enumerate(_ROUNDS):
            due = [job._replace(turn=turn) for turn in rounds for job in jobs]
            if not number:
                due = [each for each in due if each not in self._seconds]
            elif self._forecast(due) > self._left_s - until:
                break
            for each in due:
                job = each._replace(turn=0)
                if job not in self._failures and not self._run(each):
                    self._failures[job] = self._failures[each]
            turns = sorted({*turns, *rounds})

        def mean(job: Job) -> float:
            if job in self._failures:
                return math.inf
            times = [each for turn in turns for each in self._seconds[job._replace(turn=turn)]]
            return sum(times) / len(times)

        return {job: mean(job) for job in jobs}, turns

    def _run(self, job: Job) -> bool:
        """Run `job` on every rank, and note the result. Returns whether it ran on all."""

        def attempt() -> tuple[float | str, float]:
            try:
                seconds, self._gradients[job] = self._measure(job)
            except Failed as error:
                return str(error), self._deadline - time.monotonic()
            return seconds, self._deadline - time.monotonic()

        outcomes, left = zip(*on_all_ranks(attempt), strict=True)
        self._left_s = min(left)
        if failures := [(rank, why) for rank, why in enumerate(outcomes) if isinstance(why, str)]:
            rank, why = failures[0]
            self._failures[job] = why if len(failures) == len(left) else f"on rank {rank}, {why}"
            self._gradients.pop(job, None)
            return False
        timed = job._replace(is_nudged=False)
        self._seconds[timed] = list(map(min, outcomes, self._seconds.get(timed, outcomes)))
        if not self._seconds.keys() - {timed}:  # the probe, whose pixels cost the most
            self._s_per_pixel = max(self._seconds[timed]) / self._pixels(job)
        return True

    def _forecast(self, jobs: Sequence[Job]) -> float:
        known = (self._seconds.get(job._replace(turn=0, is_nudged=False)) for job in jobs)
        guessed = (self._s_per_pixel * self._pixels(job) for job in jobs)
        return sum(max(own or [guess]) for own, guess in zip(known, guessed, strict=True))

    def _has_time_for(self, jobs: Sequence[Job]) -> bool:
        largest = sum(job.turn is None for job in jobs)  # it may have twice the usual pixels
        return _SLACK * self._forecast(jobs) * (2 if largest else 1) < self._left_s

    def _pixels(self, job: Job) -> float:
        return self._costs[job.size].pixels * job.passes / self._costs[job.size].passes

    def _step(self, size: int, speedups: tuple[str, ...]) -> Job:
        return Job(size, speedups, self._costs[size].passes)

    def _name(self, size: int) -> str:
        return "unsplit" if self._costs[size].passes == 1 else f"micro-batches of {size}"

    def _note(self, choice: str, step_s: float | None, verdict: str) -> None:
        self._rows[choice] = Row(choice, step_s if step_s != math.inf else None, verdict)
