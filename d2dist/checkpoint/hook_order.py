"""The order in which a trainer's hooks run, whatever the order in which they were registered."""

import enum
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from detectron2.engine import CallbackHook, HookBase, hooks

from d2dist import d2compat

_READS_SCORES = {"latest", "latest_with_smoothing_hint", "history", "histories"}


class Stage(enum.IntEnum):
    """Hooks of one stage keep their order. A hook may name its own, in the attribute `stage`."""

    BEFORE_EVALUATION = enum.auto()
    EVALUATION = enum.auto()
    AFTER_EVALUATION = enum.auto()
    READING_SCORES = enum.auto()
    WRITING = enum.auto()
    SAVING = enum.auto()
    ENDING = enum.auto()


def arrange(trainer: Any) -> None:
    """Sort the hooks. A loop over them that has begun goes on in the former order."""
    registered = d2compat.hooks_of(trainer)
    stages = [getattr(hook, "stage", None) for hook in registered]
    evaluation = next((n for n, s in enumerate(stages) if s is Stage.EVALUATION), len(stages))
    for place, hook in enumerate(registered):
        if not isinstance(stages[place], Stage):
            stages[place] = _stage_of(hook, is_late=place > evaluation)
    pairs = sorted(zip(stages, registered, strict=True), key=lambda pair: pair[0] or 0)
    d2compat.replace_hooks(trainer, [hook for _, hook in pairs])


def after_evaluation(trainer: Any) -> list[HookBase]:
    """Those that a checkpoint from before an evaluation still owes that step's `after_step`."""
    stages = [(getattr(hook, "stage", None), hook) for hook in d2compat.hooks_of(trainer)]
    start = next(n for n, (stage, _) in enumerate(stages) if stage is Stage.EVALUATION)
    later = stages[start + 1 :]
    return [hook for stage, hook in later if stage not in (Stage.SAVING, Stage.ENDING)]


def _stage_of(hook: HookBase, *, is_late: bool) -> Stage:
    if isinstance(hook, hooks.IterationTimer | hooks.LRScheduler | hooks.PreciseBN):
        return Stage.BEFORE_EVALUATION
    if isinstance(hook, hooks.PeriodicWriter):
        return Stage.WRITING
    if getattr(hook, "reads_scores", not _READS_SCORES.isdisjoint(_names_used_by(hook))):
        return Stage.READING_SCORES
    return Stage.AFTER_EVALUATION if is_late else Stage.BEFORE_EVALUATION


def _names_used_by(hook: HookBase) -> Iterator[str]:
    owners = [*type(hook).__mro__, *[hook] * isinstance(hook, CallbackHook)]
    functions = [each for owner in owners for each in vars(owner).values()]
    routines = map(inspect.unwrap, filter(inspect.isroutine, functions))
    codes = [each.__code__ for each in routines if hasattr(each, "__code__")]
    while codes:
        yield from (code := codes.pop()).co_names
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
