"""The hook that stops a run between two steps."""

import contextlib
import logging
import sys

from detectron2.engine import HookBase

from d2dist.checkpoint.periodic import PeriodicCheckpointer
from d2dist.distributed.step_message import messages
from d2dist.distributed.together import on_main_rank
from d2dist.errors import Stopped
from d2dist.preemption.stopper import Stopper, reason
from d2dist.settings import PreemptionSettings

logger = logging.getLogger(__name__)

_latest = contextlib.ExitStack()  # holds the last stopper that a hook made


class Preemption(HookBase, contextlib.ExitStack):
    """On a stop signal, or near the job's end, saves after the step and requeues. It goes last.

    It then raises `SystemExit` with status 75 on every rank. It listens from when it is made until
    training ends well, or until its `with` block ends. A `stopper` is left to its owner.
    """

    def __init__(self, saver: PeriodicCheckpointer, stopper: Stopper | None = None) -> None:
        super().__init__()
        self.saver = saver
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
            on_main_rank(self._stopper.settle_job)
            raise Stopped

    def after_train(self) -> None:
        if sys.exc_info()[0] is None:  # otherwise a second TERM must not cut the exit short
            self.close()

    def while_no_step_runs(self) -> contextlib.AbstractContextManager:
        """A long stretch that a stop signal may cut short. Every rank must call this."""
        if not self.saver.has_unsaved_steps:
            return self._stopper.at_any_moment()
        # Taken now, since the ranks cannot talk then, and an evaluation may swap weights.
        contents = self.saver.checkpointer.snapshot(copy_weights=True)
        return self._stopper.at_any_moment(lambda: self.saver.write(contents))
