"""`doctor`'s check that a run's largest pass fits on its GPU."""

import itertools
import sys
from typing import Any

import numpy as np
import torch
from detectron2.utils.events import EventStorage

from d2dist.errors import ConfigError
from d2dist.loader.mapping import Steps
from d2dist.loader.planned import PlannedLoader
from d2dist.run.build import Run
from d2dist.training.trainer import Trainer

_STEPS_SEARCHED = 500


def peak_memory(run: Run) -> str:
    torch.cuda.reset_peak_memory_stats()
    try:
        what = run_largest_pass(run.idle_trainer(), run.train_loader)
    except torch.cuda.OutOfMemoryError:
        raise ConfigError(
            "The largest pass does not fit on this GPU. Lower d2dist.step.micro_batch_size, or "
            "use more ranks."
        ) from None
    used, total = torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1]
    return f"memory: {used / 2**30:.1f} of {total / 2**30:.1f} GiB at the peak, for {what}"


def run_largest_pass(trainer: Trainer, loader: Any) -> str:
    """Run it twice, since the first update makes the optimizer's state. Returns what it was."""
    if isinstance(loader, PlannedLoader):
        steps = itertools.islice(loader.planner.batches(), _STEPS_SEARCHED)
        passes = (
            s[np.concatenate(loader.split.arrange(s.sort_keys, loader.grouping))] for s in steps
        )
        costliest = (each[int(loader.grouping.cost(each.sort_keys).argmax())] for each in passes)
        draws = max(costliest, key=lambda each: loader.grouping.cost(each.sort_keys)).draws()
        load = Steps(loader.load_sample, loader.planner, loader.collate_fn, sys.maxsize)
        batches = (load[[draws]][0][0] for _ in range(2))
        what = f"the largest pass in {_STEPS_SEARCHED} steps, of {len(draws)} images"
    else:
        batches, what = (each for each in itertools.islice(loader, 2)), "the first two batches"
    with EventStorage():
        for batch in batches:
            trainer.backward(batch)
            trainer.update()
    return what
