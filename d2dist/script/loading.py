"""The replacements of the methods of a script's checkpointers, until `train` takes one over."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.engine import TrainerBase

from d2dist import d2compat
from d2dist.checkpoint.checkpointer import RunCheckpointer
from d2dist.checkpoint.format import classes_in, restore_types
from d2dist.checkpoint.resume_point import newest_complete
from d2dist.checkpoint.weights import load_weights
from d2dist.cluster.job import Job
from d2dist.compat import patched
from d2dist.errors import ConfigError
from d2dist.loader.planned import PlannedLoader
from d2dist.output_dir.previous import relocated
from d2dist.output_dir.record import Record
from d2dist.output_dir.run_folder import RunFolder
from d2dist.script.parts import Loads, Parts
from d2dist.start.history import History

_OF_THE_TRAINING = TrainerBase, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler


def init(parts: Parts, stocks: Callable, checkpointer: Any, *args: Any, **kwargs: Any) -> None:
    stocks(checkpointer, *args, **kwargs)
    parts.checkpointers.setdefault(checkpointer, Loads())


def tag_last_checkpoint(parts: Parts, stocks: Callable, checkpointer: Any, name: str) -> None:
    """In a run's folder, only a file that can be resumed from becomes the last checkpoint."""
    if Path(checkpointer.save_dir).resolve() not in parts.folders:
        stocks(checkpointer, name)


def resume_or_load(parts: Parts, stocks: Callable, trainer: Any, resume: bool = True) -> Any:
    """A `DefaultTrainer` resumes what its job has saved, and then needs no initial weights."""
    folder = Path(trainer.checkpointer.save_dir).resolve()
    runs = [] if parts.is_only_scored else History.read(Job.from_env(os.environ), folder).runs
    left = [run.command for run in runs if run.place == folder and not run.is_reached]
    if not resume and any(command.has_saved and not command.is_finished for command in left):
        resume = parts.resumes_for_its_job = True
    return stocks(trainer, resume)


def load(
    parts: Parts, stocks: Callable, checkpointer: Any, path: Any, checkpointables: Any = None
) -> dict[str, Any]:
    """Load initial weights as `d2dist train` does, and note a resume."""
    loads = parts.checkpointers.setdefault(checkpointer, Loads())
    if not path or loads.is_loading or isinstance(checkpointer, RunCheckpointer):
        return stocks(checkpointer, path, checkpointables)
    folder, path = checkpointer.save_dir, str(path)
    # Any `load` of the script's own has called this one, and is not to be called again.
    below = d2compat.wrapping(
        checkpointer, "load", lambda _, *a, **k: stocks(checkpointer, *a, **k)
    )
    with below, as_stock_with_types(parts, checkpointer):
        if folder and checkpointables is None and path == checkpointer.get_checkpoint_file():
            return _resume(parts, checkpointer, loads, path)
        path = relocated(path, Path(folder)) if folder else path
        if not d2compat.loads_as_stock_does(checkpointer):
            return checkpointer.load(path, checkpointables)
        if "://" not in path and not Path(path.partition("?")[0]).is_file():
            raise ConfigError(f"The weights {path} do not exist. Correct train.init_checkpoint.")
        fit = load_weights(checkpointer, path, checkpointables=checkpointables)
    loads.fits.append(fit.without_the_rest())
    return fit.rest


@contextlib.contextmanager
def as_stock_with_types(parts: Parts, checkpointer: Any) -> Iterator[set[str]]:
    """Have `checkpointer` load as stock does, with saved types. Yields the file's entries."""
    entries: set[str] = set()

    def read(usual: Callable, file: str) -> dict[str, Any]:
        restore_types(contents := usual(file), list(checkpointer.checkpointables.values()))
        parts.classes = parts.classes or classes_in(contents)
        entries.update(contents)
        return contents

    loads = parts.checkpointers.setdefault(checkpointer, Loads())
    with patched(loads, is_loading=True), d2compat.reading_files_through(checkpointer, read):
        yield entries


def own_entries(checkpointer: Any) -> list[str]:
    """Those that the script saves beside its model, its trainer, its optimizer and its schedule."""
    held = checkpointer.checkpointables
    return [key for key in held if not isinstance(held[key], _OF_THE_TRAINING)]


def _resume(parts: Parts, checkpointer: Any, loads: Loads, path: str) -> dict[str, Any]:
    """Of a run of d2dist's, the training's own state is held back until `train` loads it all.

    So the script's trainer and optimizer reach `train` as they do in a new run.
    """
    loads.has_resumed, held = True, checkpointer.checkpointables
    if not Record.read(Path(checkpointer.save_dir)).checkpoints:
        rest = checkpointer.load(path)
        parts.steps_done = rest.get("iteration", -1) + 1
        for loader in (loader for loader in parts.loaders if isinstance(loader, PlannedLoader)):
            loader.load_state_dict({"step": parts.steps_done})
        return rest
    keys = own_entries(checkpointer)
    try:
        rest = checkpointer.load(path, keys)
    except Exception:
        if not (point := newest_complete(RunFolder(checkpointer.save_dir))):
            raise
        rest = d2compat.load_anew(checkpointer, path := str(point.path), checkpointables=keys)
    for trainer in (part for part in held.values() if isinstance(part, TrainerBase)):
        trainer.iter = rest.get("iteration", 0)
    loads.finish = partial(
        type(checkpointer).load, checkpointer, path, [key for key in held if key not in keys]
    )
    return rest
