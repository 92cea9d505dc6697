"""A checkpoint as `eval`, `predict` and `export` use it: what it says of its own training."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from d2dist.checkpoint.format import RunState, recipe_in
from d2dist.checkpoint.resume_point import read_checkpoint
from d2dist.checkpoint.untrusted import reading_safely
from d2dist.checkpoint.weights import is_safetensors
from d2dist.config.changes import Values
from d2dist.errors import CheckpointError, ConfigError
from d2dist.output_dir import last_checkpoint
from d2dist.output_dir.filesystem import write_atomically
from d2dist.output_dir.record import Command, Record
from d2dist.output_dir.run_folder import RunFolder

_OF_OTHER_FRAMEWORKS = ".pkl", ".pyth"  # stock's checkpointer goes by these suffixes
_MAX_ITERS = "train.max_iter", "SOLVER.MAX_ITER"


@dataclass(frozen=True)
class Trained:
    """What is not known is None, as all is for weights that d2dist did not write."""

    path: str
    file: str  # where to read it, which stays the same file whatever becomes of `path`
    iteration: int | None = None
    config: Values | None = None
    command: Command | None = None  # the one that trained it, if it lies in its run's folder
    classes: Any = None
    has_average: bool = False

    @property
    def last_iteration(self) -> int | None:
        """The last one trained. As in stock, a save in the last evaluation holds `max_iter`."""
        is_past_the_end = self.iteration in map((self.config or {}).get, _MAX_ITERS)
        return self.iteration - 1 if self.iteration and is_past_the_end else self.iteration

    @property
    def is_of_a_script(self) -> bool:
        return bool(self.command and self.command.script)

    @classmethod
    def read(cls, path: str, source: str) -> "Trained":
        """`source` is from `kept_open(path)`."""
        file = Path(path)
        if "://" in path or file.suffix in _OF_OTHER_FRAMEWORKS or not Path(source).is_file():
            return cls(path, source)
        if is_safetensors(source):
            return cls(path, source)
        record = Record.read(file.resolve().parent)
        with reading_safely(path):
            contents = read_checkpoint(Path(source), shown_as=file)
        recipe, iteration = recipe_in(contents), contents.get("iteration")
        if (state := RunState.take_from(contents, file)) is None:
            own = record.latest if record.latest.script else None  # its other checkpointer's file
            return cls(path, source, iteration, own.config if own else None, own)
        config, command = state.config, record.command(state.command)
        if command:
            config = command.config
        elif state.command is None and file.resolve().name in record.files:
            command = _command_before_0_4(record, recipe)
        return cls(path, source, iteration, config, command, state.classes, "ema_state" in contents)


def _command_before_0_4(record: Record, recipe: dict[str, Any] | None) -> Command:
    """Release 0.3 had the overrides in the checkpoint alone. They count if the code is the same."""
    command = next((c for c in record.commands[::-1] if c.overrides is None), record.latest)
    texts = {entry["path"]: entry["text"] for entry in command.sources.values() if "text" in entry}
    if not recipe or command.overrides is not None:
        return command
    typed = [word for word in recipe["overrides"] if recipe["files"] == texts or is_a_value(word)]
    return replace(command, overrides=typed, directory=recipe["directory"])


def is_a_value(override: str) -> bool:
    """Whether it names nothing to call or to look up."""
    return "_target_" not in override and "$" not in override


@contextlib.contextmanager
def kept_open(path: str) -> Iterator[str]:
    """A path to the file as it is now, which a live training may prune or replace meanwhile."""
    if "://" in path or not os.path.exists(path):  # it may end in "?matching_heuristics"
        yield path
        return
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
        # detectron2 goes by the suffix. This process's children can follow the link too.
        link = Path(stack.enter_context(tempfile.TemporaryDirectory()), Path(path).name)
        link.symlink_to(f"/proc/{os.readlink('/proc/self')}/fd/{file.fileno()}")
        yield str(link)


def checkpoint_at(given: str) -> Path:
    """`given` itself, or a run's best, else final, else newest checkpoint."""
    path = Path(given).absolute()
    try:
        path.is_file() or os.listdir(path)
    except PermissionError:
        raise ConfigError(f"You may not read {given}. Ask its owner for access.") from None
    except OSError:
        raise ConfigError(
            f"{given} does not exist. Give a checkpoint, or a run's folder."
        ) from None
    if path.is_file():
        return path
    # A final one is the newest too, unless the run has been extended since.
    folder = RunFolder(path)
    newest = (
        folder.candidates() if folder.record().checkpoints or last_checkpoint.read(path) else []
    )
    for name in ["model_best.pth", *newest, "model_final.pth"]:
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
    with reading_safely(str(source)):
        contents = read_checkpoint(source)
    weights = contents.get("model", contents)
    # As in detrex, the average has a tied weight under its first name only.
    average = average_in(contents.get("ema_state") if "d2dist" in contents else None, weights)
    averaged = {_place(weights[name]): each for name, each in average.items()}
    for name, each in weights.items():
        if isinstance(each, torch.Tensor) and each.numel():
            weights[name] = averaged.get(_place(each), each)
    destination.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(destination, lambda file: torch.save({"model": weights}, file))
    return bool(average)


def average_in(ema_state: Any, weights: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The averages of `weights`, if `ema_state` has them under their names, as detrex's does."""
    named = ema_state.items() if isinstance(ema_state, Mapping) else ()
    return {name: tensor for name, tensor in named if name in weights}


def _holds_a_run(path: Path) -> bool:
    with contextlib.suppress(CheckpointError), reading_safely(str(path)):
        return "trainer" in read_checkpoint(path)
    return False


def _place(tensor: torch.Tensor) -> tuple:
    return tensor.data_ptr(), tensor.shape
