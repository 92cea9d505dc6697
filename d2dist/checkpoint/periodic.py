"""The hook that saves. Unlike detectron2's, it goes on every rank."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import nn

from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.checkpoint.snapshot import Snapshots, is_same, storages_in
from d2dist.distributed.step_message import messages
from d2dist.distributed.together import on_main_rank
from d2dist.errors import require_int


class PeriodicCheckpointer(HookBase):
    """Saves every `period` steps, in the background, and at the end.

    `max_to_keep` holds across restarts.
    """

    def __init__(
        self,
        checkpointer: Checkpointer,
        period: int,
        max_to_keep: int | None = None,
        file_prefix: str = "model",
        max_iter: int | None = None,  # as in stock, the trainer's counts
    ) -> None:
        self.checkpointer = checkpointer
        self._period = require_int("train.checkpointer.period", int(period), 1)
        self._keep = None if max_to_keep is None else require_int("max_to_keep", max_to_keep, 1)
        self._prefix = file_prefix
        self._writer = checkpointer.writer
        self._snapshots = Snapshots()
        self._stepped = False
        self._saved_at: int | None = None
        self._written: dict[str, Any] | None = None  # the snapshot, while it is the newest file's

    @property
    def name(self) -> str:
        return f"{self._prefix}_{self.trainer.iter:07d}"

    @property
    def has_unsaved_steps(self) -> bool:
        return self._stepped and self._saved_at != self.trainer.iter

    @property
    def _is_overridden(self) -> bool:
        """A subclass may do more with each file, such as upload it."""
        own, base = type(self), PeriodicCheckpointer
        return own.save is not base.save or own.write is not base.write

    def before_train(self) -> None:
        self._stepped = False
        messages.reset()
        self.checkpointer.begin_training()
        if not self.trainer.start_iter == self.trainer.max_iter > 0:
            return
        # The run may have been killed between its last two saves.
        final, folder = f"{self._prefix}_final", self.checkpointer.folder
        if not on_main_rank(lambda: f"{final}.pth" in folder.manifest().checkpoints):
            self.trainer.iter -= 1
            self.checkpointer.save_together(final)
            self.trainer.iter += 1

    def before_step(self) -> None:
        messages.outgoing["save_failed"] = self._writer.has_failed

    def after_step(self) -> None:
        if messages.end_step(self.trainer.iter)["save_failed"].any():
            on_main_rank(self._writer.wait)
        self._stepped = True
        done, is_last = self.trainer.iter + 1, self.trainer.iter + 1 >= self.trainer.max_iter
        if done % self._period == 0:
            if is_last or self._is_overridden:
                self.save()
            else:
                self._save_in_background()
        elif self.trainer.iter == self.trainer.start_iter and not is_last:
            self._reserve_memory()
        if is_last:
            self.checkpointer.save_together(f"{self._prefix}_final")
            self._stepped = False

    def after_train(self) -> None:
        self._written, self._snapshots = None, Snapshots()
        self._writer.wait(quietly=sys.exc_info()[0] is not None)  # the first error is the news

    def save(self) -> None:
        """Return with this step's checkpoint in place. Every rank must call this."""
        contents = self.checkpointer.snapshot()

        def write_if_new() -> None:
            self._writer.wait()
            if not is_same(self._written, contents):
                self.write(contents)

        on_main_rank(write_if_new)
        self._note_saved()

    def write(self, contents: dict[str, Any]) -> None:
        self._write(self.name, contents)

    def saving_later(self) -> Callable[[], None]:
        """A function with which the main rank alone can save this step. All ranks must ask."""
        if not self.has_unsaved_steps:
            return self._writer.wait
        return partial(self._write, self.name, self._copy())

    def _save_in_background(self) -> None:
        contents = self._copy()
        if comm.is_main_process():
            self._writer.start(partial(self._write, self.name, contents))
            self._written = contents
        self._note_saved()

    def _note_saved(self) -> None:
        self._saved_at = self.trainer.iter
        self.checkpointer.advise_to_resume()

    def _copy(self) -> dict[str, Any]:
        on_main_rank(self._writer.wait)  # it reads the memory that the copy goes to
        self._written = None
        return self._snapshots.take(self.checkpointer.snapshot())

    def _reserve_memory(self) -> None:
        """After the first step, which has made the optimizer's state."""
        if comm.is_main_process() and self._period < self.trainer.max_iter:
            parts = [self.checkpointer.model, *self.checkpointer.checkpointables.values()]
            state = [each.state_dict() for each in parts if isinstance(each, nn.Module)]
            optimizer = getattr(self.trainer, "optimizer", None)
            sizes = map(len, storages_in([state, getattr(optimizer, "state", {})]).values())
            self._writer.start(partial(self._snapshots.reserve, list(sizes)))

    def _write(self, name: str, contents: dict[str, Any]) -> None:
        self.checkpointer.write(name, contents)
        if self._keep is not None:
            self.checkpointer.folder.prune(self._prefix, self._keep)
