"""Loading an optimizer overwrites its settings. This puts back those that the user has changed.

A hook or a schedule may change them too. So the comparison is between the settings as they were
built, then and now.
"""

import copy
import numbers
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from detectron2.engine import LRScheduler
from detectron2.solver import LRMultiplier

from d2dist import d2compat
from d2dist.checkpoint.plain_types import plain
from d2dist.config.changes import Change
from d2dist.errors import CheckpointError

Settings = list[dict[str, Any]]  # of each parameter group, and then of each of torch's schedulers

# The last two decide where the loaded state lies.
_NOT_SETTINGS = "params", "param_names", "initial_lr", "_last_lr", "fused", "capturable"
_DECIDE_THE_STATE = "class", "amsgrad", "centered"
_KEYS = "optimizer.", "lr_multiplier.", "SOLVER.BASE_LR", "SOLVER.MOMENTUM", "SOLVER.WEIGHT_DECAY"


class NewSetting(NamedTuple):
    holder: dict[str, Any]  # a parameter group, or a scheduler's attributes
    name: str
    old: Any
    new: Any

    def as_change(self) -> Change:
        name = "the learning rate" if self.name == "lr" else f"the optimizer's {self.name}"
        return Change(name, plain(self.old), plain(self.new))

    def apply(self) -> None:
        """A learning rate goes on at the same point of its schedule."""
        holder = self.holder
        if self.name == "lr" and "initial_lr" in holder:
            holder["initial_lr"] = self.new
        is_scaled = self.name == "lr" and self.old and holder["lr"] != self.old
        holder[self.name] = holder["lr"] * self.new / self.old if is_scaled else self.new


class Schedules:
    """torch's schedulers as they are built. Most compute a rate from the one before."""

    def __init__(self, trainer: Any) -> None:
        own = [each for each in _schedulers(trainer) if not isinstance(each, LRMultiplier)]
        self._built = [
            (each, copy.deepcopy(each.state_dict()), [g["lr"] for g in each.optimizer.param_groups])
            for each in own
        ]

    def replay(self) -> None:
        """Bring each scheduler from its first step to its present one, under its new settings."""
        for scheduler, state, rates in self._built:
            steps = scheduler.last_epoch - state["last_epoch"]
            scheduler.load_state_dict(state)
            for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that the optimizer has taken no step
                for _ in range(steps):
                    scheduler.step()


def apply(changes: list[NewSetting], schedules: Schedules) -> None:
    for each in changes:
        if each.name in _DECIDE_THE_STATE:
            raise CheckpointError(
                f"The checkpoint's optimizer state does not fit, since {each.as_change()}. Undo "
                f"that, or start a new run from its weights, with train.init_checkpoint."
            )
        each.apply()
    if any("params" not in each.holder and each.name != "base_lrs" for each in changes):
        schedules.replay()


def is_a_setting(change: Change) -> bool:
    return change.key.startswith(_KEYS)


def settings_of(trainer: Any) -> Settings:
    """The present settings. "lr" is the rate before any schedule."""
    found = []
    for holder in _holders(trainer):
        own = {k: v for k, v in holder.items() if k not in _NOT_SETTINGS and _is_plain(plain(v))}
        if "params" in holder and "lr" in holder:
            own["lr"] = float(holder.get("initial_lr", holder["lr"]))
            own["class"] = type(trainer.optimizer).__name__
        found.append(own)
    return found


def guessed_from_loaded(trainer: Any, is_edited: bool) -> Settings:
    """The settings as built, for a checkpoint that does not hold them.

    Only a scheduled rate is sure to be as it was built. The rest count if the config `is_edited`.
    """

    def is_known(holder: dict, name: str) -> bool:
        is_scheduled = name == "base_lrs" or (name == "lr" and "initial_lr" in holder)
        return is_scheduled or (is_edited and "params" in holder)

    pairs = zip(_holders(trainer), settings_of(trainer), strict=True)
    return [{k: v for k, v in own.items() if is_known(holder, k)} for holder, own in pairs]


def new_settings(trainer: Any, old: Settings, new: Settings) -> list[NewSetting]:
    return [
        NewSetting(holder, name, before[name], now[name])
        for holder, before, now in zip(_holders(trainer), old, new, strict=False)
        for name in now
        if name in before and _comparable(before[name]) != _comparable(now[name])
    ]


def _holders(trainer: Any) -> Iterator[dict[str, Any]]:
    yield from getattr(getattr(trainer, "optimizer", None), "param_groups", [])
    for scheduler in _schedulers(trainer):
        yield from map(vars, [scheduler, *vars(scheduler).get("_schedulers", [])])


def _schedulers(trainer: Any) -> list[Any]:
    found = [hook.scheduler for hook in d2compat.hooks_of(trainer) if isinstance(hook, LRScheduler)]
    return [each for each in found if isinstance(each, torch.optim.lr_scheduler.LRScheduler)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, Mapping) else value))
    return value is None or isinstance(value, numbers.Number | str)


def _comparable(value: Any) -> Any:
    return list(value) if isinstance(value := plain(value), tuple) else value
