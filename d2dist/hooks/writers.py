"""The hook that runs the writers, and the console's."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from detectron2.engine import HookBase, PeriodicWriter
from detectron2.utils.events import (
    CommonMetricPrinter,
    EventWriter,
    TensorboardXWriter,
    get_event_storage,
)

from d2dist import d2compat
from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.errors import CheckpointError, is_disk_full
from d2dist.hooks.order import Stage
from d2dist.output_dir.filesystem import cannot_write


class Writers(PeriodicWriter):
    """It writes each evaluation's scores at once, and a full disk gets one clear error.

    Args:
        stage: before a save, so that a kill after it loses no line, or after all hooks.
    """

    def __init__(
        self, writers: list[EventWriter], period: int, checkpointer: Checkpointer, stage: Stage
    ) -> None:
        super().__init__(writers, period)
        self._checkpointer, self.stage = checkpointer, stage

    def before_train(self) -> None:
        for writer in d2compat.writers_of(self):
            if isinstance(writer, TensorboardXWriter) and self._checkpointer.continues:
                self._run(lambda w=writer: d2compat.purge_tensorboard(w, self.trainer.start_iter))

    def after_step(self) -> None:
        if self._checkpointer.evaluated_at == self.trainer.iter:
            self._run(lambda: [writer.write() for writer in d2compat.writers_of(self)])
        else:
            self._run(super().after_step)

    def after_train(self) -> None:
        has_failed = sys.exc_info()[0] is not None
        try:
            self._run(super().after_train)
        except CheckpointError:
            if not has_failed:  # it never takes the place of an earlier error
                raise

    def _run(self, write: Callable[..., Any]) -> None:
        latest, restored = self.trainer.storage.latest(), self._checkpointer.restored_scalars
        written = [name for name in restored if latest.get(name) is restored[name]]
        try:
            with _without(latest, written):
                write()
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise cannot_write(self._checkpointer.folder.path, error) from None


class Console(CommonMetricPrinter):
    """With the epoch, and without a median of validation losses among the training's."""

    def __init__(self, max_iter: int) -> None:
        super().__init__(max_iter)
        self.logger: Any = _WithEpoch(self.logger, {})

    def write(self) -> None:
        histories = get_event_storage().histories()
        with _without(histories, [name for name in histories if name.startswith("val_loss")]):
            super().write()


class _WithEpoch(logging.LoggerAdapter):
    def process(self, message: Any, options: Any) -> tuple[Any, Any]:
        epoch = get_event_storage().latest().get("epoch")
        return f"{message.rstrip()}  epoch: {epoch[0]:.2f}" if epoch else message, options


class Epochs(HookBase):
    """Logs `epoch`, the number of epochs done, if `steps_per_epoch` or the loader says."""

    stage = Stage.BEFORE_EVALUATION
    steps_per_epoch: int | None = None

    def before_train(self) -> None:
        loader = getattr(self.trainer, "data_loader", None)
        self.steps_per_epoch = self.steps_per_epoch or getattr(loader, "steps_per_epoch", None)

    def after_step(self) -> None:
        if self.steps_per_epoch:
            done = (self.trainer.iter + 1) / self.steps_per_epoch
            self.trainer.storage.put_scalar("epoch", done, smoothing_hint=False)


@contextlib.contextmanager
def _without(mapping: dict, keys: Iterable) -> Iterator[None]:
    hidden = {key: mapping.pop(key) for key in keys}
    try:
        yield
    finally:
        mapping.update(hidden | mapping)
