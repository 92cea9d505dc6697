"""The hook that lets a run be stopped between two steps."""

import contextlib
import sys

from detectron2.engine import HookBase

from d2dist.errors import ConfigError
from d2dist.hooks.saving import Saver
from d2dist.preemption.stopper import Stopper
from d2dist.settings import PreemptionSettings

_latest = contextlib.ExitStack()  # holds the last stopper that a hook made


class Preemption(HookBase, contextlib.ExitStack):
    """On a stop signal, or near the job's end, has the step boundary save and requeue.

    The boundary then raises `SystemExit` with status 75 on every rank. This hook listens from when
    it is made until training ends well, or until its `with` block ends. A `stopper` that is given
    is left to its owner.
    """

    def __init__(self, saver: Saver, stopper: Stopper | None = None) -> None:
        super().__init__()
        self.saver = saver
        self.stopper = stopper or self._listen()

    def before_train(self) -> None:
        if getattr(self.saver, "trainer", None) is None:
            raise ConfigError("Preemption's PeriodicCheckpointer is not registered. Register it.")
        if self.stopper.closed.is_set():  # by an earlier training
            self.stopper = self._listen()

    def after_train(self) -> None:
        if sys.exc_info()[0] is None:  # otherwise a second TERM must not cut the exit short
            self.close()

    def _listen(self) -> Stopper:
        _latest.close()  # a stopper whose training failed still has the signal handlers
        stopper = Stopper(PreemptionSettings())
        return _latest.enter_context(self.enter_context(stopper))
