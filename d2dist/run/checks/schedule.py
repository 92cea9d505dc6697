"""Steps the learning rate's schedule to the end of the run, as detectron2's hook will."""

import math
import time
import warnings
from typing import Any

from fvcore.common.param_scheduler import ParamScheduler
from torch.optim.lr_scheduler import ChainedScheduler, SequentialLR

from d2dist.forking import ForkFailed, in_a_fork
from d2dist.run.build import Run
from d2dist.run.checks.findings import Findings, Oddity, Refusal

_SAMPLED_STEPS = 200
_STEPPING_S = 0.2  # after which it jumps to the last step
_TIMEOUT_S = 60
_FIX_FVCORES = (
    "Choose one that is defined from 0 up to 1 itself. For a constant rate, that is "
    "LinearParamScheduler(1, 1)."
)
_FIX_TORCHS = (
    "Give it the run's length, as in total_steps='${train.max_iter}', or choose one that needs no "
    "metric."
)


def check(run: Run) -> Findings:
    scheduler, steps = run.scheduler, run.loop.max_iter
    if scheduler is None:  # as in a script that has none
        return
    is_fvcores = isinstance(scheduler, ParamScheduler)
    try:
        if is_fvcores:
            problem = _problem_with_multiplier(scheduler, steps)
        else:
            problem = in_a_fork(lambda: _problem_with_stepping(scheduler, steps), _TIMEOUT_S)
    except ForkFailed as error:
        yield Oddity(f"lr_multiplier could not be tried for all {steps} steps: {error}.")
        return
    if problem:
        yield Refusal(
            f"lr_multiplier ({type(scheduler).__name__}) cannot run for the {steps} steps: "
            f"{problem.rstrip('.')}. It is stepped after each of them, the last too, with no "
            f"argument. {_FIX_FVCORES if is_fvcores else _FIX_TORCHS}"
        )


def _problem_with_multiplier(multiplier: ParamScheduler, steps: int) -> str | None:
    for step in [*range(0, steps, max(1, steps // _SAMPLED_STEPS)), *[steps - 1, steps][:steps]]:
        try:
            value = multiplier(step / steps)
            if step < steps and not math.isfinite(value):
                return f"in iteration {step} it is {value}"
        except Exception as error:
            return f"after {step} it raises {type(error).__name__}: {error}"
    return None


def _problem_with_stepping(scheduler: Any, steps: int) -> str | None:
    """This spoils `scheduler` and its optimizer, so it runs in a fork."""
    warnings.simplefilter("ignore")  # that the optimizer has taken no step
    is_nested = isinstance(scheduler, SequentialLR | ChainedScheduler)  # each counts for itself
    may_jump = hasattr(scheduler, "last_epoch") and not is_nested
    deadline, step = time.monotonic() + _STEPPING_S, 0
    while step < steps:
        if may_jump and time.monotonic() > deadline:
            scheduler.last_epoch += steps - 1 - step
            step = steps - 1
        step += 1
        try:
            scheduler.step()
        except Exception as error:
            return f"after {step} it raises {type(error).__name__}: {error}"
    return None
