"""What the ranks tell each other of their data in each step: faults, bad samples and their plan."""

import itertools
import math
from pathlib import Path
from typing import Any

from detectron2.utils import comm

from d2dist import d2compat
from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.distributed.step_message import Messages
from d2dist.errors import DataError
from d2dist.loader.bad_samples import FILE_NAME, BadSamples
from d2dist.loader.lookahead import Lookahead
from d2dist.loader.planned import PlannedLoader
from d2dist.output_dir.filesystem import write_atomically


def report(trainer: Any) -> dict[str, int]:
    """This rank's fields for the step's message."""
    loader: Any = getattr(trainer, "data_loader", None)
    is_planned, batches = isinstance(loader, PlannedLoader), d2compat.batches_in_use(trainer)
    return {
        "data_failed": isinstance(batches, Lookahead) and batches.has_failed,
        "plan": getattr(batches, "digest", 0) if is_planned else 0,
        "bad_samples": len(loader.bad_samples.unshared) if is_planned else 0,
    }


def check(trainer: Any, ranks: Messages, folder: Path) -> None:
    """Refuse plans that differ, and share new bad samples. Too many of those set `data_failed`."""
    if len(odd := (ranks["plan"] != ranks["plan"][0]).nonzero()[0]):
        raise DataError(
            f"Ranks 0 and {odd[0]} planned different batches for iteration {trainer.iter}, so they "
            f"would repeat some samples and miss others. Make the mapper's shapes follow from the "
            f"global generators alone, and the same on all ranks, or set "
            f"d2dist.sampler.group_by=stock."
        )
    if ranks["bad_samples"].any():
        bad = trainer.data_loader.bad_samples
        ranks["data_failed"] |= _share(bad, d2compat.batches_in_use(trainer))
        if comm.is_main_process() and bad.known:
            write_atomically(folder / FILE_NAME, bad.as_lines())


def _share(bad: BadSamples, batches: Any) -> bool:
    """Count all ranks' new bad samples. Returns whether the batch loaded ahead has too many."""
    own, next_step = bad.take_unshared(), getattr(batches, "next_step", None) or math.inf
    found = sorted(itertools.chain(*on_all_ranks(lambda: own)), key=lambda each: each.step)
    bad.add((each for each in found if each.step < next_step), is_own=False)
    try:
        bad.add(found, is_own=False)
    except DataError as error:
        batches.error = error  # raised in the next step, so that this one can still be saved
        return True
    return False
