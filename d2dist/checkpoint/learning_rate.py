"""A resume takes the learning rate from the checkpoint. This notices a new one, and applies it."""

from collections.abc import Iterable
from typing import Any

from d2dist.config.changes import Change


def base_rates(optimizer: Any) -> list[float]:
    """Each parameter group's rate, before any schedule."""
    groups = getattr(optimizer, "param_groups", [])
    return [float(group.get("initial_lr", group.get("lr", 0))) for group in groups]


def change_from(optimizer: Any, wanted: list[float]) -> Change | None:
    """The first base rate of a loaded optimizer that differs from `wanted`, if any.

    Without a schedule no difference counts, since a hook may have set the rates.
    """
    for group, new in zip(getattr(optimizer, "param_groups", []), wanted, strict=False):
        if (old := float(group.get("initial_lr", new))) != new:
            return Change("the learning rate", old, new)
    return None


def apply(optimizer: Any, wanted: list[float], scheduler_hooks: Iterable[Any]) -> None:
    """Go on at the same point of the schedule, from other base rates."""
    for group, old, new in zip(optimizer.param_groups, base_rates(optimizer), wanted, strict=True):
        group["lr"] = group["lr"] * new / old if old else new
        group["initial_lr"] = new
    for scheduler in (hook.scheduler for hook in scheduler_hooks):
        for each in [scheduler, *vars(scheduler).get("_schedulers", [])]:
            if hasattr(each, "base_lrs"):
                each.base_lrs = list(wanted)
