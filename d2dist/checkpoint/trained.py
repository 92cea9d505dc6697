"""A checkpoint as `eval`, `predict` and `export` use it: what it says of its own training."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from d2dist.checkpoint.format import Recipe, RunState
from d2dist.checkpoint.resume_point import read_checkpoint
from d2dist.config.changes import Values
from d2dist.errors import CheckpointError, ConfigError
from d2dist.output_dir.filesystem import write_atomically
from d2dist.output_dir.run_folder import RunFolder

_OF_OTHER_FRAMEWORKS = ".pkl", ".pyth"  # stock's checkpointer goes by these suffixes


@dataclass(frozen=True)
class Trained:
    """What is not known is None, as all is for weights that d2dist did not write."""

    path: str
    iteration: int | None = None
    config: Values | None = None
    recipe: Recipe | None = None
    classes: Any = None
    has_average: bool = False

    @property
    def last_iteration(self) -> int | None:
        """The last one trained. As in stock, a save in the last evaluation holds `max_iter`."""
        max_iter = (self.config or {}).get("train.max_iter")
        is_past_the_end = self.iteration == max_iter
        return self.iteration - 1 if self.iteration and is_past_the_end else self.iteration

    @classmethod
    def read(cls, path: str) -> "Trained":
        if "://" in path or Path(path).suffix in _OF_OTHER_FRAMEWORKS or not Path(path).is_file():
            return cls(path)
        contents = read_checkpoint(Path(path))
        iteration, state = contents.get("iteration"), RunState.take_from(contents, Path(path))
        if state is None:
            return cls(path, iteration)
        facts = state.config, state.recipe, state.classes
        return cls(path, iteration, *facts, has_average="ema_state" in contents)


def checkpoint_at(given: str) -> Path:
    """`given` itself, or a run's best, else final, else newest checkpoint."""
    path = Path(given).absolute()
    if path.is_file():
        return path
    if not path.is_dir():
        raise ConfigError(f"{given} does not exist. Give a checkpoint, or a run's folder.")
    # A final one is the newest too, unless the run has been extended since.
    for name in ["model_best.pth", *RunFolder(path).newest_first(), "model_final.pth"]:
        if (path / name).is_file():
            return path / name
    raise ConfigError(f"{given} holds no checkpoint. Give a run's train.output_dir, or a file.")


def export(source: Path, destination: Path) -> bool:
    """Write the weights that were scored, alone. Returns whether those are a moving average."""
    if {source.suffix, destination.suffix} & set(_OF_OTHER_FRAMEWORKS):
        raise ConfigError("detectron2 reads .pkl and .pyth files as other formats. Use .pth.")
    if destination.is_dir() or (destination.exists() and _holds_a_run(destination)):
        raise ConfigError(
            f"{destination} is a folder or a run's checkpoint. Give another --output."
        )
    contents = read_checkpoint(source)
    weights = contents.get("model", contents)
    # As in detrex, the average has a tied weight under its first name only.
    average = contents.get("ema_state", {}) if "d2dist" in contents else {}
    averaged = {_place(weights[name]): each for name, each in average.items() if name in weights}
    for name, each in weights.items():
        if isinstance(each, torch.Tensor) and each.numel():
            weights[name] = averaged.get(_place(each), each)
    destination.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(destination, lambda file: torch.save({"model": weights}, file))
    return bool(average)


def _holds_a_run(path: Path) -> bool:
    with contextlib.suppress(CheckpointError):
        return "trainer" in read_checkpoint(path)
    return False


def _place(tensor: torch.Tensor) -> tuple:
    return tensor.data_ptr(), tensor.shape
