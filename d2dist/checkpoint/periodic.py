"""The hook that saves. Unlike detectron2's, it goes on every rank."""

from typing import Any

from detectron2.engine import HookBase

from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.distributed.together import on_main_rank
from d2dist.errors import require_int


class PeriodicCheckpointer(HookBase):
    """Saves every `period` steps and at the end. `max_to_keep` holds across restarts."""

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
        self._saved_at: int | None = None

    @property
    def name(self) -> str:
        return f"{self._prefix}_{self.trainer.iter:07d}"

    @property
    def has_unsaved_steps(self) -> bool:
        return self._stepped and self._saved_at != self.trainer.iter

    def before_train(self) -> None:
        self._stepped = False
        if not self.trainer.start_iter == self.trainer.max_iter > 0:
            return
        # The run may have been killed between its last two saves.
        final, folder = f"{self._prefix}_final", self.checkpointer.folder
        if not on_main_rank(lambda: f"{final}.pth" in folder.manifest().checkpoints):
            self.trainer.iter -= 1
            self.checkpointer.save_together(final)
            self.trainer.iter += 1

    def after_step(self) -> None:
        self._stepped = True
        done = self.trainer.iter + 1
        if done % self._period == 0:
            self.save()
        if done >= self.trainer.max_iter:
            self.checkpointer.save_together(f"{self._prefix}_final")
            self._stepped = False

    def save(self) -> None:
        contents = self.checkpointer.snapshot()
        on_main_rank(lambda: self.write(contents))
        self._saved_at = self.trainer.iter

    def write(self, contents: dict[str, Any]) -> None:
        self.checkpointer.write(self.name, contents)
        if self._keep is not None:
            self.checkpointer.folder.prune(self._prefix, self._keep)
