"""Saves a run's checkpoints, at the moments that the step boundary chooses."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import nn

from d2dist.checkpoint.checkpointer import RunCheckpointer
from d2dist.checkpoint.progress import Phase
from d2dist.checkpoint.snapshot import Snapshots, storages_in
from d2dist.checkpoint.writer_thread import BackgroundWriter
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.distributed.step_message import Messages
from d2dist.errors import ConfigError, require_int
from d2dist.settings import PreemptionSettings

Contents = dict[str, Any]


class Saver(HookBase):
    """`PeriodicCheckpointer`, but for the step boundary that it brings with it.

    Every rank must call each method but `write` and `write_held`.
    """

    def __init__(
        self,
        checkpointer: RunCheckpointer,
        period: int,
        max_to_keep: int | None = None,
        file_prefix: str = "model",
        max_iter: int | None = None,  # detectron2's hook takes and ignores it too
        *,
        save_every_s: float | None = PreemptionSettings().save_every_s,
    ) -> None:
        self.checkpointer = checkpointer
        self.seconds = 0.0  # for which saving has held training up, in this attempt
        self.messages: Messages = {}  # the step's. The boundary gives them to one saver
        self._period = require_int("train.checkpointer.period", int(period), 1)
        self._keep = None if max_to_keep is None else require_int("max_to_keep", max_to_keep, 1)
        self._prefix, self._every_s = file_prefix, save_every_s or math.inf
        self._snapshots = Snapshots()
        self._saved: dict[int, Phase | None] = {}  # the newest file's iteration, and its phase
        self._saved_time = time.monotonic()
        self._held: tuple[str, Contents] | None = None  # the snapshot, while it is in no file

    @property
    def name(self) -> str:
        return f"{self._prefix}_{self.trainer.iter:07d}"

    def report(self) -> dict[str, bool]:
        """This rank's fields for the step's message."""
        is_late = comm.is_main_process() and time.monotonic() >= self._saved_time + self._every_s
        return {"clock_is_due": is_late and self.trainer.iter + 1 < self.trainer.max_iter}

    def before_train(self) -> None:
        self._saved, self._saved_time = {}, time.monotonic()

    def after_step(self) -> None:
        if (
            self.checkpointer.progress.phase is not Phase.SAVING
        ):  # the trainer has a loop of its own
            raise ConfigError("Hooks run twice a step. Have after_step call super().after_step().")
        trainer = self.trainer
        if trainer.iter not in self._saved or self._any_rank("acts_after_evaluation"):
            self.save_if_due()
        if trainer.iter + 1 >= trainer.max_iter:
            self.save_final()
        elif trainer.iter == trainer.start_iter and not (self._saved or self._held):
            self._reserve_memory()

    def after_train(self) -> None:
        self._held, self._snapshots = None, Snapshots()
        self._writer.wait(quietly=sys.exc_info()[0] is not None)  # an earlier error goes first

    def save(self) -> None:
        """Return with this step's checkpoint in place."""
        with self._timed():
            contents = self.checkpointer.snapshot()
            on_main_rank(lambda: self.write(contents))
        self._note_saved()

    def write(self, contents: Contents) -> None:
        self._write(self.name, contents, self._is_due_by_the_clock_alone)

    def save_before_leaving(self) -> None:
        """Return with this step in a file, which may be the one that `after_step` has begun."""
        if self._saved.get(self.trainer.iter) is Phase.SAVING:
            on_main_rank(self._writer.wait)
        else:
            self.save()

    def save_if_due(self) -> None:
        if not self._is_due:
            return
        is_overridden = type(self).save is not Saver.save or type(self).write is not Saver.write
        is_last = self.trainer.iter + 1 >= self.trainer.max_iter
        if is_overridden or self.checkpointer.runs_users_code or is_last:  # as to upload the file
            self.save()
        else:
            self._write_in_background(self.name, self._copy(), self._is_due_by_the_clock_alone)
            self._note_saved()

    def save_final(self) -> None:
        name, trainer, self._held = f"{self._prefix}_final", self.trainer, None
        newest = on_main_rank(lambda: self.checkpointer.folder.record().checkpoints[-1:])
        if trainer.iter >= trainer.start_iter or newest != [f"{name}.pth"]:
            with self._timed():
                self.checkpointer.save_together(name)

    def hold(self) -> None:
        """Copy this step, unless it is saved, so that the main rank can write it alone later.

        The ranks cannot talk during an evaluation, and an evaluation may swap the weights.
        """
        if self.trainer.iter not in self._saved:
            self._held = self.name, self._copy()

    def write_held(self) -> None:
        """On the main rank, from any thread: return with the held step in a file."""
        self._writer.wait()
        if self._held:
            self._write(*self._held, is_provisional=False)
            self.checkpointer.advise_to_resume()

    def save_held_if_due(self) -> None:
        """Write the held step in the background, to stand in until this step's file exists."""
        if self._is_due and self._held:
            self._write_in_background(*self._held, is_provisional=True)
            self._held = None

    @property
    def _writer(self) -> BackgroundWriter:
        return self.checkpointer.writer  # which a `DefaultTrainer`'s has once it trains

    @property
    def _is_due(self) -> bool:
        return (self.trainer.iter + 1) % self._period == 0 or self._any_rank("clock_is_due")

    @property
    def _is_due_by_the_clock_alone(self) -> bool:
        return self._is_due and (self.trainer.iter + 1) % self._period != 0

    def _any_rank(self, field: str) -> bool:
        return field in self.messages and bool(self.messages[field].any())

    def _note_saved(self) -> None:
        self._saved, self._held = {self.trainer.iter: self.checkpointer.progress.phase}, None
        self._saved_time = time.monotonic()
        self.checkpointer.advise_to_resume()

    def _write_in_background(self, name: str, contents: Contents, is_provisional: bool) -> None:
        if comm.is_main_process():
            self._writer.start(partial(self._write, name, contents, is_provisional))

    def _copy(self) -> Contents:
        with self._timed():
            on_main_rank(self._writer.wait)  # the writer reads the memory that the copy goes to
            self._held = None
            return self._snapshots.take(self.checkpointer.snapshot())

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start

    def _reserve_memory(self) -> None:
        """Touch the pages for the first snapshot, once a step has made the optimizer's state."""
        if comm.is_main_process() and self._period < self.trainer.max_iter:
            parts = [self.checkpointer.model, *self.checkpointer.checkpointables.values()]
            state = [part.state_dict() for part in parts if isinstance(part, nn.Module)]
            optimizer = getattr(self.trainer, "optimizer", None)
            sizes = map(len, storages_in([state, getattr(optimizer, "state", {})]).values())
            self._writer.start(partial(self._snapshots.reserve, list(sizes)))

    def _write(self, name: str, contents: Contents, is_provisional: bool) -> None:
        self.checkpointer.write(name, contents, is_provisional=is_provisional)
        if self._keep is not None:
            self.checkpointer.folder.prune(self._prefix, self._keep)
