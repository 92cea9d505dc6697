"""d2dist's part of a checkpoint. The rest is detectron2's. docs/formats.md has both."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import torch

from d2dist.checkpoint.plain_types import Types, from_plain, plain
from d2dist.compat import globals_that_load_refuses
from d2dist.errors import CheckpointError

logger = logging.getLogger(__name__)

VERSION = 3
_KEY = "d2dist"


class SavedRank(TypedDict):
    random: dict[str, Any]  # the rank's random generators
    buffers: dict[str, torch.Tensor]  # the buffers that differ from the main rank's
    numbers: dict[str, Any]  # the modules' plain attributes that training has changed
    hooks: dict[str, Any]  # what the trainer's own state lacks. Version 1 has none
    hook_types: Types


class Recipe(TypedDict):
    """What rebuilds the config."""

    config_file: str
    files: dict[str, str]  # the texts of that file and of those that it loads, by path
    overrides: list[str]
    directory: str  # the working directory


@dataclass(frozen=True)
class RunState:
    """What an exact resume needs beside the model's and the trainer's `state_dict`."""

    train_seed: int | None
    # A planned loader's `state_dict`. Without a `step`, the iteration gives it.
    loader: dict[str, Any] | None
    # Each rank's state, in rank order. If the main rank saved alone, only its own.
    ranks: list[SavedRank]
    schedulers: list[dict[str, Any]]  # the states that detectron2's `LRScheduler` hook leaves out
    evaluated_at: int  # the last iteration after which an evaluation ran to its end
    # The resolved config's values by key, if the checkpointer was given them.
    config: dict[str, Any] | None = None
    annotations: str | None = None  # a digest of a planned dataset's labels
    # The scores of each evaluation so far, by iteration.
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    # The settings of the optimizer and of torch's schedulers, as they were built.
    optimizer_settings: list[dict[str, Any]] | None = None
    recipe: Recipe | None = None
    classes: dict[str, list] | None = None  # the training set's, in the model's order
    # The types of the checkpoint's other entries, such as the trainer's, by key.
    types: dict[str, Types] = field(default_factory=dict)

    def as_entry(self) -> dict[str, Any]:
        return {_KEY: {"version": VERSION, **plain(vars(self))}}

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
        if version == 1 and fields["loader"]:  # its steps were neither split nor oriented
            split = {"size": None, "ranks": max(1, len(fields["ranks"])), "sliced": True}
            fields["loader"] = {**fields["loader"], "oriented": 0, "split": split}
        fields["ranks"] = [{"hooks": {}, "hook_types": None, **each} for each in fields["ranks"]]
        return cls(**fields)


def restore_types(checkpoint: dict[str, Any], owners: list) -> None:
    """Give a loaded checkpoint's states the types that their `owners` saved."""
    for key, types in checkpoint.get(_KEY, {}).get("types", {}).items():
        if key in checkpoint:
            checkpoint[key] = from_plain(checkpoint[key], types, owners)


def warn_if_unloadable(path: Path) -> None:
    """Warn now if torch.load will refuse `path`, which would otherwise show only on resume."""
    if refused := globals_that_load_refuses(path):
        logger.warning(
            f"{path} holds {', '.join(refused)}, which torch.load will refuse on resume. Have "
            f"state_dict return only numbers, strings, tensors, arrays and containers of them."
        )
