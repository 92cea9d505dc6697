"""The order in which a trainer's hooks run, whatever the order in which they were registered."""

import enum
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from detectron2.engine import HookBase, hooks

from d2dist import d2compat

_READS_SCORES = {
    "latest",
    "latest_with_smoothing_hint",
    "history",
    "histories",
    "_last_eval_results",
}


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
    if isinstance(hook, hooks.PeriodicWriter):
        return Stage.WRITING
    if getattr(hook, "reads_scores", not _READS_SCORES.isdisjoint(_names_used_by(hook))):
        return Stage.READING_SCORES
    # A checkpoint from before an evaluation must not fall between a hook's two halves.
    is_early = d2compat.acts_before_a_step(hook) or isinstance(
        hook, hooks.LRScheduler | hooks.PreciseBN
    )
    return Stage.AFTER_EVALUATION if is_late and not is_early else Stage.BEFORE_EVALUATION


def _names_used_by(hook: HookBase) -> Iterator[str]:
    """In its methods and callbacks, and in the functions of their own modules that those call."""
    owners = [hook, *type(hook).__mro__]
    held = (
        inspect.unwrap(x) for each in owners for x in vars(each).values() if inspect.isroutine(x)
    )
    waiting, seen = [each for each in held if hasattr(each, "__code__")], set()
    while waiting:
        if (function := waiting.pop()) in seen:
            continue
        seen.add(function)
        names = list(_names_in(function.__code__))
        yield from names
        called = filter(inspect.isfunction, map(function.__globals__.get, names))
        waiting += [each for each in called if each.__globals__ is function.__globals__]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names_in(each)
