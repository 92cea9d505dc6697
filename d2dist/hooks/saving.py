"""The hook that saves. Unlike detectron2's, it goes on every rank."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import nn

from d2dist import d2compat
from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.checkpoint.snapshot import Snapshots, storages_in
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import ConfigError, require_int

Contents = dict[str, Any]


class PeriodicCheckpointer(HookBase):
    """Saves every `period` steps, in the background, and at the end.

    It brings the step boundary with it, so that a checkpoint holds a step that all hooks have
    finished. `max_to_keep` holds across restarts. Every rank must call each method but `write` and
    `write_held`.
    """

    def __init__(
        self,
        checkpointer: Checkpointer,
        period: int,
        max_to_keep: int | None = None,
        file_prefix: str = "model",
        max_iter: int | None = None,  # detectron2's hook takes and ignores it too
    ) -> None:
        self.checkpointer = checkpointer
        self.seconds = 0.0  # for which saving has held training up, in this attempt
        self._period = require_int("train.checkpointer.period", int(period), 1)
        self._keep = None if max_to_keep is None else require_int("max_to_keep", max_to_keep, 1)
        self._prefix = file_prefix
        self._writer = checkpointer.writer
        self._snapshots = Snapshots()
        self._unsaved_at: int | None = None  # the current step, until a numbered file has it
        self._has_trained = False  # since the final file was written
        self._has_whole_step: bool | None = None  # whether `after_step` has saved, once it has run
        self._held: tuple[str, Contents] | None = None  # the snapshot, while it is in no file
        self._provisional: str | None = None  # a checkpoint that the next one replaces

    @property
    def name(self) -> str:
        return f"{self._prefix}_{self.trainer.iter:07d}"

    def before_train(self) -> None:
        from d2dist.hooks.boundary import StepBoundary  # which imports this module

        self._unsaved_at, self._has_trained = None, False
        self.checkpointer.begin_training()
        if not any(isinstance(hook, StepBoundary) for hook in d2compat.hooks_of(self.trainer)):
            self.trainer.register_hooks([StepBoundary()])

    def before_step(self) -> None:
        if self.trainer.iter == self.trainer.start_iter:
            self.checkpointer.note_first_step()
        self._unsaved_at, self._has_trained, self._has_whole_step = self.trainer.iter, True, None

    def after_step(self) -> None:
        if self._has_whole_step is not None:  # so the boundary could not take the loop over
            raise ConfigError("Hooks run twice a step. Have after_step call super().after_step().")
        trainer, self._has_whole_step = self.trainer, self.save_if_due()
        if trainer.iter + 1 >= trainer.max_iter:
            self.save_final()
        elif trainer.iter == trainer.start_iter and not (self._has_whole_step or self._held):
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
        self._write(self.name, contents)

    def save_before_leaving(self) -> None:
        """Return with this step in a file, which may be the one that `after_step` has begun."""
        on_main_rank(self._writer.wait) if self._has_whole_step else self.save()

    def save_if_due(self) -> bool:
        if not self._is_due():
            return False
        own, base = type(self), PeriodicCheckpointer
        is_overridden = own.save is not base.save or own.write is not base.write  # as to upload
        if is_overridden or self.trainer.iter + 1 >= self.trainer.max_iter:
            self.save()
        else:
            self._write_in_background(self._write, self.name, self._copy())
            self._note_saved()
        return True

    def save_again(self) -> None:
        """Have `after_step` replace the checkpoint that this step already has."""
        self._unsaved_at = self.trainer.iter

    def save_final(self) -> None:
        name, folder = f"{self._prefix}_final", self.checkpointer.folder
        if self._has_trained or on_main_rank(folder.newest) != f"{name}.pth":
            with self._timed():
                self.checkpointer.save_together(name)
        self._has_trained, self._unsaved_at, self._held = False, None, None

    def hold(self) -> None:
        """Copy this step, unless it is saved, so that the main rank can write it alone later.

        The ranks cannot talk during an evaluation, and an evaluation may swap the weights.
        """
        if self._unsaved_at == self.trainer.iter:
            self._held = self.name, self._copy()

    def write_held(self) -> None:
        """On the main rank, from any thread: return with the held step in a file."""
        self._writer.wait()
        if self._held:
            self._write(*self._held)
            self.checkpointer.advise_to_resume()

    def save_held_if_due(self) -> None:
        """Write the held step in the background, to stand in until this step's file exists."""
        if self._is_due() and self._held:
            self._write_in_background(self.checkpointer.write, *self._held)
            self._provisional, self._held = f"{self._held[0]}.pth", None

    def _is_due(self) -> bool:
        return self._unsaved_at == self.trainer.iter and (self.trainer.iter + 1) % self._period == 0

    def _note_saved(self) -> None:
        self._unsaved_at = self._held = None
        self.checkpointer.advise_to_resume()

    def _write_in_background(self, write: Callable, name: str, contents: Contents) -> None:
        if comm.is_main_process():
            self._writer.start(partial(write, name, contents))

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
            state = [each.state_dict() for each in parts if isinstance(each, nn.Module)]
            optimizer = getattr(self.trainer, "optimizer", None)
            sizes = map(len, storages_in([state, getattr(optimizer, "state", {})]).values())
            self._writer.start(partial(self._snapshots.reserve, list(sizes)))

    def _write(self, name: str, contents: Contents) -> None:
        self.checkpointer.write(name, contents)
        if self._provisional:
            self.checkpointer.folder.remove([self._provisional])
            self._provisional = None
        if self._keep is not None:
            self.checkpointer.folder.prune(self._prefix, self._keep)
