"""The hook that runs the writers, the console's writer, and the `epoch` that they show."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from detectron2.engine import HookBase, PeriodicWriter
from detectron2.utils.events import (
    CommonMetricPrinter,
    EventWriter,
    TensorboardXWriter,
    get_event_storage,
)

from d2dist import d2compat
from d2dist.checkpoint.checkpointer import RunCheckpointer
from d2dist.errors import CheckpointError, is_disk_full
from d2dist.hooks.metrics_file import MetricsFile
from d2dist.output_dir.filesystem import cannot_write
from d2dist.start.plan import Mode


class Writers(PeriodicWriter):
    """Runs metrics.json's writer and `writers`, periodically and after each evaluation."""

    def __init__(
        self, writers: Sequence[EventWriter], period: int, checkpointer: RunCheckpointer
    ) -> None:
        self._metrics_file, self._checkpointer = MetricsFile(checkpointer), checkpointer
        self._restored: dict[str, tuple] = {}  # scalars that an earlier attempt has written
        super().__init__([self._metrics_file, *writers], period)

    def before_train(self) -> None:
        self._restored = dict(self.trainer.storage.latest())
        is_fresh = self._checkpointer.takeover.plan.mode is Mode.FRESH
        for writer in d2compat.writers_of(self):
            if isinstance(writer, TensorboardXWriter) and not is_fresh:
                self._run(lambda w=writer: d2compat.purge_tensorboard(w, self.trainer.start_iter))

    def write_metrics_file(self) -> None:
        """Write the step's line now, so that a kill during its evaluation does not lose it."""
        self._run(self._metrics_file.write)

    def after_step(self) -> None:
        if self._checkpointer.progress.evaluated_at == self.trainer.iter:
            self._run(lambda: [writer.write() for writer in d2compat.writers_of(self)])
        else:
            self._run(super().after_step)

    def after_train(self) -> None:
        has_failed = sys.exc_info()[0] is not None
        try:
            self._run(super().after_train)
        except CheckpointError:
            if not has_failed:  # a full disk never hides an earlier error
                raise

    def _run(self, write: Callable[..., Any]) -> None:
        latest = self.trainer.storage.latest()
        written = [name for name, entry in self._restored.items() if latest.get(name) is entry]
        try:
            with _without(latest, written):
                write()
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise cannot_write(self._checkpointer.folder.path, error) from None


class Console(CommonMetricPrinter):
    """detectron2's console line, with the epoch and without the validation losses."""

    def __init__(self, max_iter: int) -> None:
        super().__init__(max_iter)
        self.logger: Any = _WithEpoch(self.logger, {})
        self._written_at: int | None = None

    def write(self) -> None:
        histories, iteration = get_event_storage().histories(), get_event_storage().iter
        if iteration == self._written_at:  # stock's ETA would divide by the steps since then
            return
        self._written_at = iteration
        with _without(histories, [name for name in histories if name.startswith("val_loss")]):
            super().write()


class _WithEpoch(logging.LoggerAdapter):
    def process(self, message: Any, options: Any) -> tuple[Any, Any]:
        epoch = get_event_storage().latest().get("epoch")
        return f"{message.rstrip()}  epoch: {epoch[0]:.2f}" if epoch else message, options


class Epochs(HookBase):
    """Logs `epoch`, the number of epochs done, if `steps_per_epoch` or the loader gives it."""

    before_evaluation = True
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
