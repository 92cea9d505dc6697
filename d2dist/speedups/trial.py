"""The trial: which micro-batch size and which speed-ups are right and faster on this device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.speedups import gradients
from d2dist.speedups.registry import KINDS
from d2dist.speedups.timings import Job, Timings

LONGEST_S = 30.0
TURNS = 3  # how many different steps a race may take

_LEAST_GAIN = 1.05  # of a smaller size, and of all speed-ups together
_NOISE = 1.02  # two measurements of one thing may differ by this factor
# Mask R-CNN's pass takes up to 31% more memory once its RPN has learnt. The rest is for fragments.
_HEADROOM = 1.4
_SHORTEST_RUN_S = 50 * LONGEST_S  # so that a trial which finds nothing costs a run 2% at most
_SHARE_FOR_SPEEDUPS = 0.4  # of the time. They keep it, however long stock's step takes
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
        self._best_s = math.inf  # a step with all that is kept so far

    def run(self, untimed: Result, candidates: Sequence[str], steps_left: float) -> Result:
        """The best choice. What there is no time to try stays as it is in `untimed`.

        Args:
            candidates: the speed-ups to try. Any others in `untimed` were given, and are kept.
        """
        given = tuple(name for name in untimed.speedups if name not in candidates)
        timings = self._timings
        reserved_s = timings.left_s * _SHARE_FOR_SPEEDUPS * bool(candidates)
        steps = self._runnable([Job(n, given, cost.passes) for n, cost in timings.costs.items()])
        result = Result(untimed.size, untimed.speedups, self._rows)
        if steps:
            steps = self._fitting(steps)
            step = next((each for each in steps if each.size <= untimed.size), steps[-1])
            result.size = step.size
        if steps and timings.runs_of(steps[0]) > 1:
            result.is_skipped = steps_left * timings.seconds(steps[0]) < _SHORTEST_RUN_S
            if not result.is_skipped:
                step = self._fastest(steps, step, timings.left_s - reserved_s)
                timings.add_time(max(0, reserved_s - timings.left_s))
                chosen = self._choose_speedups(step, steps[-1], candidates, untimed.speedups)
                result.size, result.speedups = step.size, chosen
        if timings.why_no_data:
            self._rows.append(Row("loading images", None, timings.why_no_data))
        return result

    # The size.

    def _runnable(self, steps: list[Job]) -> list[Job]:
        """The steps down to the smallest size that runs. Its pass warms the device up."""
        while steps and not self._timings.calibrate(probe := steps[-1]._replace(passes=1)):
            self._note(steps.pop(), None, self._why_lost(probe))
        return steps

    def _fitting(self, steps: list[Job]) -> list[Job]:
        """The steps from the largest size that fits, which is timed. Both happen at any cost."""
        while why := self._why_unfit(steps[0], _HEADROOM if steps[1:] else 0):
            self._note(steps[0], None, why)
            if not steps[1:]:
                break
            del steps[0]
        return steps

    def _why_unfit(self, step: Job, headroom: float) -> str | None:
        if why := self._why_too_large(step, headroom):
            return why
        self._timings.calibrate(step)
        return self._timings.failures.get(step)

    def _why_too_large(self, step: Job, headroom: float) -> str | None:
        """Why the largest pass does not fit, or would not if it grew by the factor `headroom`."""
        timings, largest = self._timings, _largest_pass_of(step)
        for _ in range(2):  # in a shape's first run, cuDNN may try kernels in all free memory
            if not timings.run(largest, must=True) or timings.headroom[largest] >= headroom:
                return timings.failures.get(largest)
        return "it leaves too little memory for a pass to grow"

    def _fastest(self, steps: list[Job], untimed: Job, seconds: float) -> Job:
        """The first of `steps`, unless a smaller size is faster."""
        timings, (first, *smaller) = self._timings, steps
        raced: list[Job] = []
        for step in sorted(smaller, key=timings.usual_s):
            if timings.has_time_for([*raced, step] * 2, seconds):
                raced.append(step)
        times = self._race([first, *raced], seconds)[0] if raced else {}
        times = times or {first: timings.seconds(first)}
        # A forecast will do for the size that needs no trial, and for the one whose pass was timed.
        sound = [each for each in (untimed, steps[-1]) if each not in timings.failures]
        known = {each: timings.usual_s(each) for each in sound} | times
        best, *others = [each for each in steps if each in known]
        for step in others:
            best = step if known[step] * _LEAST_GAIN <= known[best] else best
        for step in steps:
            if step is best:
                verdict = "kept" if step in times else f"kept, with {_NO_TIME}"
            elif step in times and step.size > best.size:
                verdict = "slower"
            else:
                verdict = self._why_lost(step, "not 5% faster")
            self._note(step, times.get(step), verdict)
        self._best_s = known[best]
        return best

    # The speed-ups.

    def _choose_speedups(
        self, step: Job, smallest: Job, candidates: Sequence[str], untimed: tuple[str, ...]
    ) -> tuple[str, ...]:
        """Those that are right and no slower. Any that round otherwise must gain 5% together."""
        self._timings.add_time(-self._timings.forecast([_largest_pass_of(step)]))  # for the end
        passes = int(step.passes * _JOB_S / self._best_s) if self._best_s > _JOB_S else step.passes
        stock = best = step._replace(passes=max(1, passes))
        verdicts: dict[str, str | None] = {}
        step_s: dict[str, float] = {}
        stock_s = self._best_s
        for place, name in enumerate(candidates):
            tried = best._replace(speedups=(*best.speedups, name))
            seconds = self._timings.left_s / (len(candidates) - place + 1)
            times, turns = self._race([best, tried], seconds) if self._noise_of(stock) else ({}, [])
            if tried not in times or best not in times:
                verdicts[name] = self._timings.failures.get(tried, _NO_TIME)
                continue
            step_s[name] = self._best_s * times[tried] / times[best]
            is_slower = times[tried] > times[best] * (_NOISE if KINDS[name].is_bit_equal else 1)
            verdicts[name] = (
                self._why_wrong(stock, tried.speedups, turns)
                or (self._why_lost(tried, "slower") if is_slower else None)
                or self._why_wrong_in_float32(smallest, tried.speedups)
            )
            if not verdicts[name]:
                best, self._best_s = tried, step_s[name]

        for name in candidates:
            is_worth_it = KINDS[name].is_bit_equal or self._best_s * _LEAST_GAIN <= stock_s
            if not (verdicts[name] or is_worth_it):
                verdicts[name] = "not 5% faster, with all the others"
        verdicts |= self._too_large_with(step, [n for n in candidates if not verdicts[n]])
        kept = [n for n, why in verdicts.items() if not why or (why == _NO_TIME and n in untimed)]
        for name, why in verdicts.items():
            verdict = f"kept, with {why}" if why and name in kept else why or "kept"
            self._rows.append(Row(name, step_s.get(name), verdict))
        return (*step.speedups, *kept)

    def _too_large_with(self, step: Job, names: list[str]) -> dict[str, str]:
        """Why any of these speed-ups must go for the memory's sake."""
        without = self._timings.headroom.get(_largest_pass_of(step), math.inf)
        headroom = min(_HEADROOM, without / _NOISE)

        def why_not(*added: str) -> str | None:
            tried = step._replace(speedups=(*step.speedups, *added))
            return self._why_too_large(tried, headroom) or (self._timings.why_no_data and _NO_TIME)

        dropped: dict[str, str] = {}
        for place, name in enumerate(names if names and why_not(*names) else ()):
            if why := why_not(*(each for each in names[: place + 1] if each not in dropped)):
                dropped[name] = why
        return dropped

    def _why_wrong_in_float32(self, smallest: Job, speedups: tuple[str, ...]) -> str | None:
        """Under AMP or TF32, stock's own noise would hide a large error."""
        fine = smallest._replace(passes=1, in_float32=True)
        why = self._why_wrong(fine, speedups, range(TURNS)) if self._is_rough else None
        return None if fine in self._timings.failures else why  # float32 may not fit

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
        in_float32 = stock.in_float32 or not self._is_rough
        by_rank = on_all_ranks(lambda: gradients.agreements(found, in_float32))
        votes = [vote for own in by_rank for vote in own]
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

    def _why_lost(self, job: Job, if_timed: str = _NO_TIME) -> str:
        was_timed = self._timings.runs_of(job) > 1
        return self._timings.failures.get(job, if_timed if was_timed else _NO_TIME)

    def _note(self, step: Job, step_s: float | None, verdict: str) -> None:
        name = "unsplit" if step.passes == 1 else f"micro-batches of {step.size}"
        self._rows.append(Row(name, step_s, verdict))


def _largest_pass_of(step: Job) -> Job:
    return step._replace(passes=1, turn=None)
