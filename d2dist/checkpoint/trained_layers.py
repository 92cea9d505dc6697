"""Refuses to load an optimizer's state into one that trains other layers."""

from pathlib import Path
from typing import Any

from torch import nn

from d2dist.errors import CheckpointError, first_few


def layers_in(optimizer: Any, model: nn.Module) -> list[str]:
    """The names of the model's parameters that `optimizer` holds."""
    groups = getattr(optimizer, "param_groups", ())
    held = {id(parameter) for group in groups for parameter in group["params"]}
    return [name for name, parameter in model.named_parameters() if id(parameter) in held]


def require_the_same(
    optimizer: Any, model: nn.Module, saved: dict[str, Any], before: list[str] | None, path: Path
) -> None:
    """`saved` is the optimizer's state in `path`, and `before` its layers, if they are known."""
    now = layers_in(optimizer, model)
    changes = []
    if before is not None:
        kinds = {"thawed": {*now} - {*before}, "frozen or gone": {*before} - {*now}}
        changes = [f"{kind}: {first_few(sorted(names))}" for kind, names in kinds.items() if names]
    if not changes and "param_groups" in saved:
        both = saved["param_groups"], optimizer.param_groups
        old, new = ([len(group["params"]) for group in groups] for groups in both)
        if old != new:
            changes = [
                f"it trained {sum(old)} tensors in {len(old)} groups, and this one has {sum(new)} "
                f"in {len(new)}, as when a layer is frozen or thawed"
            ]
    if changes:
        raise CheckpointError(
            f"Cannot resume from {path}, whose optimizer held other layers ({'; '.join(changes)}). "
            f"Undo that, or start a new run from its weights, without --resume and with "
            f"train.init_checkpoint={path}."
        )
