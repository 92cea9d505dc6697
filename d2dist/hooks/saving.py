"""The hook that saves. Unlike detectron2's, it goes on every rank."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from detectron2.engine import CallbackHook, HookBase
from detectron2.utils import comm
from torch import nn

from d2dist import d2compat
from d2dist.checkpoint import hook_state
from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.checkpoint.snapshot import Snapshots, is_same, storages_in
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.distributed.step_message import messages
from d2dist.errors import require_int
from d2dist.hooks import order as hook_order
from d2dist.hooks.order import Stage


class PeriodicCheckpointer(HookBase):
    """Saves every `period` steps, in the background, and at the end.

    It puts the trainer's hooks in order, so that a checkpoint holds a step that all have finished.
    `max_to_keep` holds across restarts.

    Attributes:
        seconds: for which saving has held training up, since this start.
    """

    stage = Stage.SAVING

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
        self.seconds = 0.0
        self._stepped_at: int | None = None  # the step that has begun, unless the final file has it
        self._saved_at: int | None = None
        self._is_saved_for_good = False
        self._hook_count = 0
        self._written: dict[str, Any] | None = None  # the snapshot, while it is the newest file's

    @property
    def name(self) -> str:
        return f"{self._prefix}_{self.trainer.iter:07d}"

    @property
    def has_unsaved_steps(self) -> bool:
        return self._stepped_at == self.trainer.iter != self._saved_at

    @property
    def _is_overridden(self) -> bool:
        """A subclass may do more with each file, such as upload it."""
        own, base = type(self), PeriodicCheckpointer
        return own.save is not base.save or own.write is not base.write

    def before_train(self) -> None:
        self._stepped_at, self._is_saved_for_good = None, False
        messages.reset()
        self.checkpointer.begin_training()
        self.once_all_hooks_have_begun(lambda: None)
        if self.trainer.start_iter == self.trainer.max_iter > 0:
            self.trainer.iter -= 1
            self.save_final()  # the run may have been killed between its last two saves
            self.trainer.iter += 1

    def once_all_hooks_have_begun(self, work: Callable[[], None]) -> None:
        """From a hook's `before_train`. The hooks are in their order by then."""

        def run(_: object) -> None:
            self._arrange(without=last)
            work()

        self.trainer.register_hooks([last := CallbackHook(before_train=run)])

    def before_step(self) -> None:
        messages.outgoing["save_failed"] = self._writer.has_failed
        self._stepped_at, self._is_saved_for_good = self.trainer.iter, False
        if len(d2compat.hooks_of(self.trainer)) != self._hook_count:
            self._arrange()

    def after_step(self) -> None:
        self.save_if_due()
        if self.trainer.iter + 1 >= self.trainer.max_iter:
            self.save_final()
        elif self.trainer.iter == self.trainer.start_iter and self.has_unsaved_steps:
            self._reserve_memory()

    def save_if_due(self) -> None:
        """Every rank must call this, and the three below."""
        if messages.end_step(self.trainer.iter)["save_failed"].any():
            on_main_rank(self._writer.wait)
        done = self.trainer.iter + 1
        if done % self._period or not self.has_unsaved_steps:
            return
        if done >= self.trainer.max_iter or self._is_overridden:
            self.save()
        else:
            self._save_in_background()

    def save_again(self) -> None:
        """If this step has a checkpoint, replace that once all hooks have run."""
        self._saved_at = None

    def save_for_good(self) -> None:
        """Save this step now, and not again, whatever hooks still do."""
        self.save()
        self._is_saved_for_good = True

    def save_final(self) -> None:
        final, folder = f"{self._prefix}_final", self.checkpointer.folder
        is_new = self._stepped_at == self.trainer.iter
        if is_new or on_main_rank(lambda: folder.manifest().checkpoints[-1:] != [f"{final}.pth"]):
            with self._timed():
                self.checkpointer.save_together(final)
        self._stepped_at = None

    def after_train(self) -> None:
        self._written, self._snapshots = None, Snapshots()
        self._writer.wait(quietly=sys.exc_info()[0] is not None)  # the first error is the news

    def save(self) -> None:
        """Return with this step's checkpoint in place. Every rank must call this."""
        if self._is_saved_for_good:
            return

        def write_if_new() -> None:
            self._writer.wait()
            if not is_same(self._written, contents):
                self.write(contents)

        with self._timed():
            contents = self.checkpointer.snapshot()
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
        with self._timed():
            on_main_rank(self._writer.wait)  # it reads the memory that the copy goes to
            self._written = None
            return self._snapshots.take(self.checkpointer.snapshot())

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start

    def _arrange(self, without: HookBase | None = None) -> None:
        others = [hook for hook in d2compat.hooks_of(self.trainer) if hook is not without]
        d2compat.replace_hooks(self.trainer, others)
        hook_order.arrange(self.trainer)
        hook_state.prepare(self.trainer)
        self._hook_count = len(others)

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
