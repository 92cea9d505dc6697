"""Saves the last finished step when the data fails or hangs, and ends a step that hangs."""

import contextlib
import dataclasses
import logging
import signal
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

from detectron2.data.common import AspectRatioGroupedDataset
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch.utils.data import DataLoader

from d2dist import d2compat, processes, signals
from d2dist.checkpoint.periodic import PeriodicCheckpointer
from d2dist.distributed.step_message import messages
from d2dist.errors import DataError, show_error
from d2dist.launcher import lifecycle
from d2dist.launcher.stacks import main_thread_report
from d2dist.loader.lookahead import Lookahead
from d2dist.loader.planned import PlannedLoader

logger = logging.getLogger(__name__)

_TICK_S = 0.25
_AFTER_A_STOP_SIGNAL_S = 2
_DATA_SHARE = 0.9  # of the timeout, so that the ranks that wait for this one have not timed out
_AFTER_THE_TIMEOUT_S = 3  # a collective's own timeout says more, so it goes first

_latest: "Stalls | None" = None  # an earlier one's thread ends, even if its `after_train` never ran


class _Interrupted(BaseException):
    """Not an `Exception`, so that it passes through a mapper's own handlers."""


class Stalls(HookBase):
    """Has the trainer load each batch at the end of the step before. Register it on every rank.

    A rank whose data fails can then say so in that step's message, while no rank has begun the
    next forward pass. So all can save, and the resume is exact.
    """

    def __init__(self, saver: PeriodicCheckpointer) -> None:
        self._saver = saver
        self._undo = contextlib.ExitStack()
        self._waited = 0.0  # for the step or the batch, in ticks, so a suspended job counts none
        self._loading = False
        self._worker_error: Exception | None = None
        self._interruption: _Interrupted | None = None

    def before_train(self) -> None:
        global _latest
        _latest, self._watches_workers = self, False
        if threading.current_thread() is not threading.main_thread():  # it could get no signal
            return
        self._timeout_s = lifecycle.limits.timeout_s
        self._handle(processes.SHOW_STACK, self._interrupt)
        self._stepper = d2compat.stepper_of(self.trainer)
        if hasattr(self._stepper, "before_next_step"):
            self._stepper.before_next_step = self._load_ahead
            self._undo.callback(delattr, self._stepper, "before_next_step")
        done = threading.Event()
        self._undo.callback(processes.in_background(lambda: self._watch(done)).join)
        self._undo.callback(done.set)

    def before_step(self) -> None:
        self._waited = 0.0

    def after_step(self) -> None:
        if data_has_failed(self.trainer.iter):
            logger.error(f"A rank's data has failed. Saving iteration {self.trainer.iter}.")
            self._saver.save()

    def after_train(self) -> None:
        self._undo.close()

    def _handle(self, number: int, handler: Any) -> None:
        self._undo.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)

    def _load_ahead(self, batches: Lookahead) -> None:
        # Any other loader may call a collective, which a rank that has failed would not join.
        is_silent = (PlannedLoader, DataLoader, AspectRatioGroupedDataset)
        is_safe = comm.get_world_size() == 1 or isinstance(self._stepper.data_loader, is_silent)
        if not is_safe or self.trainer.iter + 1 >= self.trainer.max_iter:
            return
        self._defer_deaths_of_workers()
        try:
            self._peek(batches)
        except _Interrupted as interruption:
            # Its frames hold the loader, whose clean-up would wait 5 s for each hung worker.
            self._interruption = interruption
            if not signals.received():
                batches.error = self._timeout_error(interruption)
        except Exception as error:
            batches.error = error
        messages.outgoing["data_failed"] = batches.error is not None

    def _peek(self, batches: Lookahead) -> None:
        self._waited, self._loading = 0.0, True
        try:
            if (error := self._worker_error) is not None:
                self._worker_error = None
                raise error
            if not signals.received():
                batches.peek()
        finally:
            self._loading = False

    def _defer_deaths_of_workers(self) -> None:
        """torch raises from its handler of SIGCHLD, wherever in a step the main thread is."""
        torchs = signal.getsignal(signal.SIGCHLD)
        if self._watches_workers or not callable(torchs):
            return

        def handle(number: int, frame: Any) -> None:
            try:
                torchs(number, frame)
            except RuntimeError as error:
                if self._loading:
                    raise
                self._worker_error = error

        self._watches_workers = True
        self._handle(signal.SIGCHLD, handle)

    def _timeout_error(self, interruption: _Interrupted) -> DataError:
        processes.show_stacks_of_children()
        stack = "".join(traceback.format_tb(interruption.__traceback__)[2:-1][-12:])
        return DataError(
            f"The loader is stuck: it has given no batch for {_DATA_SHARE * self._timeout_s:g} s. "
            f"Check the data's filesystem. If it is only slow, raise d2dist.launch.timeout_s. The "
            f"stacks of any workers are above. This rank's:\n{stack.rstrip()}"
        )

    def _interrupt(self, *_: object) -> None:
        if self._is_tired_of_loading():
            self._loading = False
            raise _Interrupted

    def _is_tired_of_loading(self) -> bool:
        limit = _AFTER_A_STOP_SIGNAL_S if signals.received() else _DATA_SHARE * self._timeout_s
        return self._loading and self._waited >= limit

    def _watch(self, done: threading.Event) -> None:
        main = threading.main_thread().ident or 0
        while not done.wait(_TICK_S) and _latest is self:
            self._waited += _TICK_S
            if self._is_tired_of_loading():
                signal.pthread_kill(main, processes.SHOW_STACK)
            if self._waited > self._timeout_s + _AFTER_THE_TIMEOUT_S and _is_in_a_step(main):
                self._give_up()

    def _give_up(self) -> NoReturn:
        report = main_thread_report()
        if (watchdog := lifecycle.watchdog) is not None:
            watchdog.tell("report", **dataclasses.asdict(report))
            time.sleep(30)  # its diagnosis ends this rank
        show_error(
            lifecycle.with_advice(
                f"Rank {comm.get_rank()} is stuck: its step has not ended in {self._timeout_s:g} "
                f"s. If it is only slow, raise d2dist.launch.timeout_s. Its stack:\n"
                f"{report.text.rstrip()}"
            )
        )
        processes.exit_now(1)


def data_has_failed(iteration: int) -> bool:
    """Whether any rank will raise at the start of the next step. Every rank must call this."""
    return bool(messages.end_step(iteration)["data_failed"].any())


def _is_in_a_step(thread: int) -> bool:
    """Hooks may take as long as they like: one may be evaluating."""
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return any(frame.f_code.co_name == "run_step" for frame, _ in frames)
