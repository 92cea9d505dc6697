"""The trial: which micro-batch size and which speed-ups are right and faster on this device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.speedups import gradients
from d2dist.speedups.timings import Job, Timings

LONGEST_S = 30.0
TURNS = 3  # how many different steps a race may take

_LEAST_GAIN = 1.05
_SHORTEST_RUN_S = 50 * LONGEST_S  # so that a trial which finds nothing costs a run 2% at most
_SHARE_FOR_SIZES = 0.6  # of the time, if there are speed-ups to try after them
_JOB_S = 0.25  # a speed-up is timed on as many of a step's passes as take about this long
_NO_TIME = "no time to try it"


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
    is_skipped: bool = False  # the run is too short to earn a trial back, so only `size` counts


class Trial:
    """Chooses among the sizes in `timings`, the largest first. `is_rough` means AMP or TF32."""

    def __init__(self, timings: Timings, is_rough: bool) -> None:
        self._timings, self._is_rough = timings, is_rough
        self._rows: list[Row] = []
        self._best_s: float | None = None  # a step with all that is kept so far, for the rows

    def run(self, untimed: Result, candidates: Sequence[str], steps_left: float) -> Result:
        """The best choice. What there is no time to try stays as it is in `untimed`.

        Args:
            candidates: the speed-ups to try. Any others in `untimed` were given, and are kept.
        """
        given = tuple(name for name in untimed.speedups if name not in candidates)
        steps = self._runnable([Job(n, given, c.passes) for n, c in self._timings.costs.items()])
        result = Result(untimed.size, untimed.speedups, self._rows)
        if steps:
            seconds = self._timings.left_s * (_SHARE_FOR_SIZES if candidates else 1)
            steps = self._fitting(steps, untimed.size, seconds)
            step = next((each for each in steps if each.size <= untimed.size), steps[-1])
            result.size, result.is_skipped = step.size, self._is_too_short(steps[0], steps_left)
        if steps and not result.is_skipped:
            step = self._fastest(steps, step, seconds)
            result.size = step.size
            result.speedups = self._choose_speedups(step, steps[-1], candidates, untimed.speedups)
        if why := self._timings.why_no_data:
            self._rows.append(Row("loading images", None, why))
        return result

    # The size.

    def _runnable(self, steps: list[Job]) -> list[Job]:
        """The steps down to the smallest size that runs. Its pass sets the pace of forecasts."""
        while steps:
            if self._timings.run(probe := steps[-1]._replace(passes=1)):
                self._timings.run(probe._replace(is_nudged=True))
                return steps
            self._note(steps.pop(), None, self._timings.failures.get(probe, _NO_TIME))
        return []

    def _fitting(self, steps: list[Job], untimed: int, seconds: float) -> list[Job]:
        """The steps from the largest size that fits, and that may yet be chosen."""
        if not self._timings.has_time_for([steps[0], steps[-1]] * 2, seconds):
            steps = [each for each in steps if each.size <= untimed] or steps[-1:]
        while len(steps) > 1 and (why := self._why_not_at_its_largest(steps[0])):
            self._note(steps.pop(0), None, why)
        return steps

    def _why_not_at_its_largest(self, step: Job) -> str | None:
        self._timings.run(largest := step._replace(passes=1, turn=None))
        return self._timings.failures.get(largest)

    def _is_too_short(self, step: Job, steps_left: float) -> bool:
        if steps_left * self._timings.forecast([step]) < _SHORTEST_RUN_S:
            return True
        if steps_left < math.inf:  # a forecast by pixels is too long where a pass has a fixed cost
            self._run_twice(step)
        return steps_left * self._timings.forecast([step]) < _SHORTEST_RUN_S

    def _fastest(self, steps: list[Job], untimed: Job, seconds: float) -> Job:
        """The first of `steps`, unless a smaller size is faster."""
        raced = steps[:1]
        for step in sorted(steps[1:], key=lambda each: self._timings.costs[each.size].pixels):
            raced += [step] * self._timings.has_time_for([*raced, step] * 2, seconds)
        times = self._race(raced, seconds)[0] if len(raced) > 1 else {}
        best, *others = [each for each in steps if each in times] or [untimed]
        for step in others:
            best = step if times[step] * _LEAST_GAIN <= times[best] else best
        if not others and untimed not in self._timings.failures:
            best = untimed
        for step in steps:
            if step is best:
                verdict = "kept" if others or len(steps) == 1 else f"kept, with {_NO_TIME}"
            elif step in times and step.size > best.size:
                verdict = "slower"
            else:
                verdict = self._why_lost(step)
            self._note(step, times.get(step), verdict)
        self._best_s = times.get(best)
        return best

    # The speed-ups.

    def _choose_speedups(
        self, step: Job, smallest: Job, candidates: Sequence[str], untimed: tuple[str, ...]
    ) -> tuple[str, ...]:
        pass_s = self._timings.forecast([step]) / step.passes
        passes = step.passes if pass_s * step.passes <= _JOB_S else max(1, int(_JOB_S / pass_s))
        stock = best = step._replace(passes=passes)
        untried = []
        for place, name in enumerate(candidates):
            tried = best._replace(speedups=(*best.speedups, name))
            seconds = self._timings.left_s / (len(candidates) - place + 1)
            times, turns = self._race([best, tried], seconds) if self._noise_of(stock) else ({}, [])
            if tried not in times or best not in times:
                why: str | None = self._timings.failures.get(tried, _NO_TIME)
            elif not (why := self._why_wrong(stock, tried.speedups, turns)):
                is_faster = times[tried] * _LEAST_GAIN <= times[best]
                why = self._why_unsafe(smallest, tried) if is_faster else self._why_lost(tried)
            if why == _NO_TIME and name in untimed:
                untried.append(name)
                why = f"kept, with {_NO_TIME}"
            step_s = None
            if tried in times and best in times:
                self._best_s = self._best_s or times[best] * step.passes / passes
                step_s = self._best_s * times[tried] / times[best]
            self._rows.append(Row(name, step_s, why or "kept"))
            if not why:
                best, self._best_s = tried, step_s
        return (*best.speedups, *untried)

    def _why_unsafe(self, smallest: Job, tried: Job) -> str | None:
        """The checks that only a speed-up which is faster is worth."""
        if self._is_rough:  # where stock's own noise would hide a gradient of twice the size
            fine = smallest._replace(passes=1, in_float32=True)
            why = self._why_wrong(fine, tried.speedups, range(TURNS))
            if why and fine not in self._timings.failures:  # float32 may not fit
                return why
        return self._why_not_at_its_largest(tried)

    def _why_wrong(self, stock: Job, speedups: tuple[str, ...], turns: Sequence[int]) -> str | None:
        """A right speed-up may tip a close decision in one batch, so a majority decides."""
        timings, found = self._timings, []
        for usual in (stock._replace(turn=turn) for turn in turns):
            tried = usual._replace(speedups=speedups)
            if self._noise_of(usual) and (tried in timings.gradients or timings.run(tried)):
                jobs = usual, usual._replace(is_nudged=True), tried
                found.append([timings.gradients[job] for job in jobs])
            elif tried in timings.failures:
                return timings.failures[tried]
        if not found:
            return _NO_TIME
        votes = [each for own in on_all_ranks(lambda: gradients.agreements(found)) for each in own]
        return None if 2 * sum(votes) > len(votes) else "its gradients are not stock's"

    def _noise_of(self, stock: Job) -> bool:
        """Whether both runs of `stock` are there, after making them if there is time."""
        jobs = stock, stock._replace(is_nudged=True)
        return all(job in self._timings.gradients or self._timings.run(job) for job in jobs)

    # Timing.

    def _race(self, jobs: list[Job], seconds: float) -> tuple[dict[Job, float], list[int]]:
        """Run the jobs in turn for about `seconds`. Returns the times of those that ran, and turns.

        The first job is the one to beat. A later one that ran only once can seem slower than it
        is, but never faster.
        """
        timings, turns = self._timings, [0]
        until = timings.left_s - seconds
        for job in jobs:
            self._run_twice(job, math.inf if job is jobs[0] else max(seconds, timings.left_s / 3))
        jobs = [job for job in jobs if timings.runs_of(job)]
        for turn in range(1, TURNS):
            due = [job._replace(turn=turn) for job in jobs for _ in range(2)]
            if not timings.has_time_for(due, timings.left_s - until):
                break
            turns += [turn] * all(map(timings.run, due))
            for each in (each for each in due if each in timings.failures):
                timings.failures[each._replace(turn=0)] = timings.failures[each]
        sound = [job for job in jobs if job not in timings.failures]
        each_turn = {job: [timings.seconds(job._replace(turn=n)) for n in turns] for job in sound}
        return {job: sum(own) / len(own) for job, own in each_turn.items()}, turns

    def _run_twice(self, job: Job, seconds: float = math.inf) -> None:
        """A shape's second run is the one that counts. It is left out if it takes `seconds`."""
        if not self._timings.runs_of(job):
            self._timings.run(job)
        if self._timings.runs_of(job) == 1 and self._timings.has_time_for([job], seconds):
            self._timings.run(job)

    def _why_lost(self, job: Job) -> str:
        was_timed = self._timings.runs_of(job) > 1
        return self._timings.failures.get(job, "not 5% faster" if was_timed else _NO_TIME)

    def _note(self, step: Job, step_s: float | None, verdict: str) -> None:
        name = "unsplit" if step.passes == 1 else f"micro-batches of {step.size}"
        self._rows.append(Row(name, step_s, verdict))
