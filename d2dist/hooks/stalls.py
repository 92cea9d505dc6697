"""Notices data that fails or hangs while the last step can still be saved, and steps that hang."""

import contextlib
import dataclasses
import signal
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, cast

from detectron2.data.common import AspectRatioGroupedDataset
from detectron2.engine import SimpleTrainer
from detectron2.utils import comm
from torch.utils.data import DataLoader

from d2dist import d2compat, processes, signals
from d2dist.compat import patched
from d2dist.errors import DataError, show_error
from d2dist.launcher import lifecycle
from d2dist.launcher.stacks import main_thread_report
from d2dist.loader.lookahead import Lookahead

_TICK_S = 0.25
_AFTER_A_STOP_SIGNAL_S = 2
_FIRST_STEP_AFTER_A_STOP_SIGNAL_S = 10
_DATA_SHARE = 0.9  # of the timeout, so that the ranks that wait for this one have not timed out
_AFTER_THE_TIMEOUT_S = 3  # a collective's own timeout says more, so it goes first


class _Interrupted(BaseException):
    """Not an `Exception`, so that it passes through a mapper's own handlers."""


class StallWatch(contextlib.ExitStack):
    """Times a trainer's steps, and has it load each batch at the end of the step before.

    A rank whose data fails can then say so in that step's message, while no rank has begun the
    next forward pass. So all can save, and the resume is exact. If a stop signal comes while the
    attempt's first step hangs, this calls `stop_now`.
    """

    def __init__(self, trainer: Any, stop_now: Callable[[], None]) -> None:
        super().__init__()
        self._trainer, self._stepper = trainer, d2compat.stepper_of(trainer)
        self._stop_now, self._timeout_s = stop_now, lifecycle.limits.timeout_s
        self._rank = comm.get_rank()  # read now, since a rank acts alone during a trial
        self._is_stepping = self._loading = self._watches_workers = False
        self._waited = 0.0  # for the step or the batch, in ticks, so a suspended job counts none
        self._ahead_s: float | None = None  # the wait for the next batch, until a step logs it
        self.data_s = 0.0  # this rank's whole wait for the latest step's batch
        self._worker_error: Exception | None = None
        self._interruption: _Interrupted | None = None

    def start(self) -> None:
        """Watch until `close` is called."""
        if threading.current_thread() is not threading.main_thread():  # it could get no signal
            return
        self.enter_context(signals.handle(self._interrupt, [processes.SHOW_STACK]))
        self.enter_context(d2compat.wrapping(self._trainer, "run_step", self._run_step))
        if isinstance(self._stepper, SimpleTrainer):
            self.enter_context(d2compat.correcting_data_time(self._stepper, self._whole_wait))
        done = threading.Event()
        self.callback(processes.in_background(lambda: self._watch(done)).join)
        self.callback(done.set)

    def timing(self) -> contextlib.AbstractContextManager:
        """Count the block as part of the step, which fails if it outlasts the timeout."""
        return patched(self, _is_stepping=True)

    def _run_step(self, run_step: Callable[[], None]) -> None:
        """Only this is timed. Hooks may take as long as they like, since one may be evaluating."""
        batches = d2compat.batches_in_use(self._stepper)
        if batches is not None and not isinstance(batches, Lookahead) and self._can_look_ahead():
            d2compat.replace_batches(self._stepper, Lookahead(batches))
        self._waited, self._ahead_s = 0.0, self._ahead_s or 0.0
        with self.timing():
            run_step()
            batches = d2compat.batches_in_use(self._stepper)
            # A `run_step` that loads or logs in a way of its own is left to it.
            is_usual = isinstance(batches, Lookahead) and batches.was_used and self._ahead_s is None
            if is_usual and self._trainer.iter + 1 < self._trainer.max_iter:
                start = time.perf_counter()
                self._load_ahead(cast(Lookahead, batches))
                self._ahead_s = time.perf_counter() - start

    def _whole_wait(self, within_the_step_s: float) -> float:
        self.data_s, self._ahead_s = within_the_step_s + (self._ahead_s or 0.0), None
        return self.data_s

    def _can_look_ahead(self) -> bool:
        """A loader of another kind may call a collective, which a failed rank would not join."""
        if not isinstance(self._stepper, SimpleTrainer):
            return False
        is_stock = isinstance(self._stepper.data_loader, DataLoader | AspectRatioGroupedDataset)
        return is_stock or comm.get_world_size() == 1

    def _load_ahead(self, batches: Lookahead) -> None:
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
        self.enter_context(signals.handle(handle, [signal.SIGCHLD]))

    def _timeout_error(self, interruption: _Interrupted) -> DataError:
        processes.show_stacks_of_children()
        stack = "".join(traceback.format_tb(interruption.__traceback__)[2:-1][-12:])
        return DataError(
            f"The loader is stuck: it has given no batch for {_DATA_SHARE * self._timeout_s:g} s. "
            f"Check the data's filesystem. If it is only slow, raise d2dist.launch.timeout_s. The "
            f"stacks of any workers are above. This rank's:\n{stack.rstrip()}"
        )

    def _interrupt(self, *_: object) -> None:
        if self._has_loaded_too_long():
            self._loading = False
            raise _Interrupted

    def _has_loaded_too_long(self) -> bool:
        limit = _AFTER_A_STOP_SIGNAL_S if signals.received() else _DATA_SHARE * self._timeout_s
        return self._loading and self._waited >= limit

    def _watch(self, done: threading.Event) -> None:
        main, since_signal = threading.main_thread().ident or 0, 0.0
        while not done.wait(_TICK_S):
            self._waited += _TICK_S
            since_signal += _TICK_S * bool(signals.received())
            if not self._is_stepping:
                continue
            if self._has_loaded_too_long():
                signal.pthread_kill(main, processes.SHOW_STACK)
            # The first step's batch is not loaded ahead, so nothing else interrupts its wait.
            is_first = self._trainer.iter == self._trainer.start_iter and self._rank == 0
            if is_first and since_signal > _FIRST_STEP_AFTER_A_STOP_SIGNAL_S:
                self._stop_now()
            if self._waited > self._timeout_s + _AFTER_THE_TIMEOUT_S:
                self._give_up()

    def _give_up(self) -> NoReturn:
        report = main_thread_report()
        if (watchdog := lifecycle.watchdog) is not None:
            watchdog.tell("report", **dataclasses.asdict(report))
            time.sleep(30)  # its diagnosis ends this rank
        failure = (
            f"Rank {self._rank} is stuck: its step has not ended in {self._timeout_s:g} s. If "
            f"it is only slow, raise d2dist.launch.timeout_s. Its stack:\n{report.text.rstrip()}"
        )
        show_error(lifecycle.with_advice(failure))
        processes.exit_now(1)
