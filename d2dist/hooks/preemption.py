"""The hook that stops a run between two steps."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

from detectron2.engine import HookBase, PeriodicWriter
from detectron2.utils import comm

from d2dist import d2compat
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.distributed.step_message import messages
from d2dist.errors import D2DistError, Stopped
from d2dist.hooks.order import Stage
from d2dist.hooks.saving import PeriodicCheckpointer
from d2dist.preemption.stopper import Stopper, reason
from d2dist.settings import PreemptionSettings

logger = logging.getLogger(__name__)

_latest = contextlib.ExitStack()  # holds the last stopper that a hook made


class Preemption(HookBase, contextlib.ExitStack):
    """On a stop signal, or near the job's end, saves after the step and requeues.

    It then raises `SystemExit` with status 75 on every rank. It listens from when it is made until
    training ends well, or until its `with` block ends. A `stopper` is left to its owner.

    Attributes:
        on_stop: called on the main rank, after the save.
    """

    stage = Stage.ENDING

    def __init__(self, saver: PeriodicCheckpointer, stopper: Stopper | None = None) -> None:
        super().__init__()
        self.saver = saver
        self.on_stop: list[Callable[[], None]] = []
        self._closed: list[tuple[list, list]] = []  # hooks' lists of writers, and what they held
        self._stopper = stopper or self._listen()

    def _listen(self) -> Stopper:
        _latest.close()  # one whose training failed still has the signal handlers
        stopper = Stopper(self.saver.checkpointer.save_dir, PreemptionSettings())
        return _latest.enter_context(self.enter_context(stopper))

    def before_train(self) -> None:
        messages.reset()
        if self._stopper.closed.is_set():  # by another training
            self._stopper = self._listen()

    def after_step(self) -> None:
        iteration = self.trainer.iter
        if iteration + 1 < self.trainer.max_iter and self._stopper.is_due(iteration):
            logger.info(f"Stopping after iteration {iteration}, on {reason()}.")
            self.saver.save()
            self._close_writers()
            on_main_rank(self._stopper.settle_job)
            raise Stopped

    def after_train(self) -> None:
        while self._closed:
            writers, former = self._closed.pop()
            writers.extend(former)
        if sys.exc_info()[0] is None:  # otherwise a second TERM must not cut the exit short
            self.close()

    @contextlib.contextmanager
    def while_no_step_runs(self) -> Iterator[Callable[[], None]]:
        """A long stretch that a stop signal may cut short. Every rank must call this.

        It gives the function with which the main rank saves the step, as it does after an error.
        """
        # Prepared now, since the ranks cannot talk then, and an evaluation may swap weights.
        save = self.saver.saving_later()

        def save_and_close() -> None:
            save()
            self._close_writers()

        try:
            with self._stopper.at_any_moment(save_and_close):
                yield save
        except Exception:
            if comm.is_main_process():
                with contextlib.suppress(D2DistError):  # the first error is the news
                    save()
            raise

    def stop_without_saving(self) -> None:
        """From another thread of the main rank, while the first step hangs."""
        self._stopper.stop_now(self._announce)

    def _announce(self) -> None:
        for listener in self.on_stop:
            listener()

    def _close_writers(self) -> None:
        """Now, since SLURM may kill the job as soon as it is requeued."""
        self._announce()
        for hook in d2compat.hooks_of(self.trainer):
            if isinstance(hook, PeriodicWriter):
                try:
                    hook.after_train()
                except Exception as error:  # no reason to lose the requeue
                    logger.warning(f"A writer could not be closed: {error}")
                writers = d2compat.writers_of(hook)
                self._closed.append((writers, writers.copy()))
                writers.clear()  # or the end of training would write to closed files
