"""What the ranks tell each other of a planned loader: a digest of its plan, and bad samples."""

import itertools
import math
from typing import Any, cast

from detectron2.engine import HookBase
from detectron2.utils import comm

from d2dist import d2compat
from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.distributed.step_message import messages
from d2dist.errors import DataError
from d2dist.loader.bad_samples import FILE_NAME, BadSamples
from d2dist.loader.lookahead import PlannedBatches
from d2dist.loader.planned import PlannedLoader
from d2dist.output_dir.filesystem import write_atomically


class DataChecks(HookBase):
    """Reads the step's message. Its `sender` goes before the hook that exchanges that."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._path = checkpointer.folder.path / FILE_NAME
        self.sender = _Sender()

    def after_step(self) -> None:
        ranks = messages.end_step(self.trainer.iter)
        if len(odd := (ranks["plan"] != ranks["plan"][0]).nonzero()[0]):
            raise DataError(
                f"Ranks 0 and {odd[0]} planned different batches for iteration "
                f"{self.trainer.iter}, so they would repeat some samples and miss others. Make the "
                f"mapper's shapes follow from the global generators alone, and the same on all "
                f"ranks, or set d2dist.sampler.group_by=stock."
            )
        if ranks["bad_samples"].any():
            self._share(self.trainer.data_loader.bad_samples, ranks)

    def _share(self, bad: BadSamples, ranks: Any) -> None:
        own, batches = bad.take_unshared(), d2compat.batches_in_use(self.trainer)
        taken = getattr(batches, "next_step", None) or math.inf
        found = sorted(itertools.chain(*on_all_ranks(lambda: own)), key=lambda each: each.step)
        bad.add((each for each in found if each.step < taken), is_own=False)
        try:  # those of the batch that is loaded ahead, so this step can still be saved
            bad.add(found, is_own=False)
        except DataError as error:
            cast(PlannedBatches, batches).error, ranks["data_failed"] = error, True
        if comm.is_main_process() and bad.known:
            write_atomically(self._path, bad.as_lines())


class _Sender(HookBase):
    def after_step(self) -> None:
        if isinstance(loader := getattr(self.trainer, "data_loader", None), PlannedLoader):
            messages.outgoing["plan"] = getattr(d2compat.batches_in_use(self.trainer), "digest", 0)
            messages.outgoing["bad_samples"] = len(loader.bad_samples.unshared)
