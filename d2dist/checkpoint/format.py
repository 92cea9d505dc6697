"""d2dist's part of a checkpoint. The rest is detectron2's. docs/formats.md has both."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import torch

from d2dist.checkpoint.plain_types import Types, from_plain, plain
from d2dist.checkpoint.progress import Phase, Progress
from d2dist.config.changes import Values, from_before_0_4
from d2dist.errors import CheckpointError

VERSION = 4
_KEY = "d2dist"
_PHASE_IF_UNFINISHED: dict[Any, Phase] = {True: Phase.BEFORE_EVALUATION, False: Phase.DONE}


class SavedRank(TypedDict):
    random: dict[str, Any]  # the rank's random generators
    buffers: dict[str, torch.Tensor]  # the buffers that differ from the main rank's
    numbers: dict[str, Any]  # the modules' plain attributes that training has changed
    hooks: dict[str, Any]  # what the trainer's own state lacks. Version 1 has none
    hook_types: Types


@dataclass(frozen=True)
class RunState:
    """What an exact resume needs beside the model's and the trainer's `state_dict`."""

    train_seed: int | None
    # A planned loader's `state_dict`. Without a `step`, the iteration gives it.
    loader: dict[str, Any] | None
    # Each rank's state, in rank order. If the main rank saved alone, only its own.
    ranks: list[SavedRank]
    schedulers: list[dict[str, Any]]  # the states that detectron2's `LRScheduler` hook leaves out
    progress: Progress
    command: str | None = None  # the id, in the run's record, of the one that trained the weights
    config: Values | None = None  # with digests in the place of its texts
    annotations: str | None = None  # a digest of a planned dataset's labels
    # The settings of the optimizer and of torch's schedulers, as they were built.
    optimizer_settings: list[dict[str, Any]] | None = None
    classes: dict[str, list] | None = None  # the training set's, in the model's order
    trained_layers: list[str] | None = None  # the parameters that the optimizer holds
    # The types of the checkpoint's other entries, such as the trainer's, by key.
    types: dict[str, Types] = field(default_factory=dict)

    def as_entry(self) -> dict[str, Any]:
        phase = self.progress.phase
        progress = vars(self.progress) | {"phase": phase and phase.value}
        return {_KEY: {"version": VERSION, **plain(vars(self) | {"progress": progress})}}

    @classmethod
    def take_from(cls, checkpoint: dict[str, Any], path: Path) -> "RunState | None":
        """Pop the run's state from a loaded checkpoint. None if d2dist did not write the file."""
        if _KEY not in checkpoint:
            return None
        fields = dict(checkpoint.pop(_KEY))
        if (version := fields.pop("version")) > VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, and this d2dist reads up to version "
                f"{VERSION}. Upgrade d2dist, or start from its weights with train.init_checkpoint."
            )
        if version < 4:
            _upgrade(fields, version)
        phase = fields["progress"]["phase"]
        fields["progress"] = Progress(**fields["progress"] | {"phase": phase and Phase(phase)})
        return cls(**fields)


def _upgrade(fields: dict[str, Any], version: int) -> None:
    if version == 1 and fields["loader"]:  # its steps were neither split nor oriented
        split = {"size": None, "ranks": max(1, len(fields["ranks"])), "sliced": True}
        fields["loader"] = {**fields["loader"], "oriented": 0, "split": split}
    fields.pop("recipe", None)  # version 3 held the config's text
    fields["config"] = from_before_0_4(fields.get("config"))
    progress = {"evaluated_at": fields.pop("evaluated_at"), "scores": fields.pop("scores", {})}
    fields["progress"] = progress | {"phase": None}
    fields["ranks"] = [{"hooks": {}, "hook_types": None, **rank} for rank in fields["ranks"]]
    for rank in reversed(fields["ranks"]):  # the rest was each EvalHook's state
        for key, state in reversed(list(rank["hooks"].items())):
            if isinstance(state, dict) and "pending_scalars" in state:
                phase = _PHASE_IF_UNFINISHED.get(state.get("step_is_unfinished"))
                fields["progress"] |= {"phase": phase, "scalars": state["pending_scalars"]}
                del rank["hooks"][key]


def recipe_in(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """Version 3's `files`, `overrides` and `directory` of the command that wrote it."""
    return checkpoint.get(_KEY, {}).get("recipe")


def classes_in(checkpoint: dict[str, Any]) -> Any:
    return checkpoint.get(_KEY, {}).get("classes")


def trained_layers_in(checkpoint: dict[str, Any]) -> list[str] | None:
    return checkpoint.get(_KEY, {}).get("trained_layers")


def restore_types(checkpoint: dict[str, Any], owners: list) -> None:
    """Give a loaded checkpoint's states the types that their `owners` saved."""
    for key, types in checkpoint.get(_KEY, {}).get("types", {}).items():
        if key in checkpoint:
            checkpoint[key] = from_plain(checkpoint[key], types, owners)
