"""When a run must stop, and what becomes of its job then."""

import contextlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from detectron2.utils import comm

from d2dist import processes, signals
from d2dist.cluster.job import Job
from d2dist.errors import D2DistError, LaunchError, Stopped, show_error
from d2dist.launcher import lifecycle
from d2dist.preemption import requeue
from d2dist.settings import PreemptionSettings

logger = logging.getLogger(__name__)

_TIME_IS_UP = int(signal.SIGALRM)  # noted like a signal, though none is sent
_LONGEST_DEFAULT_MARGIN_S = 120
_TICK_S = 0.1
_CLOCK_ENDS_S = 1  # unless it is waiting for scontrol


class Stopper(contextlib.ExitStack):
    """Listens for a stop signal and for the job's end, until its `with` block ends.

    Every rank needs one. The main rank's decides what becomes of the job.
    """

    def __init__(self, settings: PreemptionSettings) -> None:
        super().__init__()
        self.settings = settings
        self._job = Job.from_env(os.environ)
        self._lock = threading.Lock()
        self._save: Callable[[], None] | None = None  # set while the run can stop at any moment
        self.is_stopping = False  # whether the run has begun to act on a stop signal
        self.closed = threading.Event()
        self.enter_context(signals.listen())
        self.enter_context(processes.guarding_children())
        if comm.is_main_process():
            self.callback(processes.in_background(self._stop_when_idle).join)
            self.callback(processes.in_background(self._watch_the_clock).join, _CLOCK_ENDS_S)
        self.callback(self.closed.set)

    def accept(self, number: int) -> None:
        """Act on a stop signal that any rank has had. It is forgotten when this stopper closes."""
        signals.note(number)
        self.is_stopping = True
        self.callback(signals.forget)

    @contextlib.contextmanager
    def at_any_moment(self, save: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Allow a stop in a block with no step boundary, such as start-up or an evaluation.

        On a stop signal, a thread of the main rank calls `save`, and ends all ranks at once.
        """
        self._save = save
        try:
            yield
        finally:
            with self._lock:  # if that thread has begun, this one goes no further
                self._save = None

    def settle_job(self, *, may_have_failed: bool = False) -> None:
        """On the main rank, after the save: requeue the job, or say how to continue."""
        requeue.settle(self._job, self.settings, may_have_failed=may_have_failed)

    def _stop_when_idle(self) -> None:
        while not self.closed.wait(_TICK_S):
            with self._lock:
                if signals.received() and self._save is not None:
                    self.stop_now(self._save)

    def stop_now(self, save: Callable[[], None]) -> None:
        """On the main rank: save, settle the job, and end all ranks wherever they are."""
        status, watchdog, self.is_stopping = 1, lifecycle.watchdog, True
        try:
            logger.info(f"Stopping on {reason()}.")
            save()
            # torchrun, mpirun and `srun -K` send TERM to the other ranks when one has failed.
            if watchdog is None or watchdog.all_ranks_are_sound():
                unwatched = watchdog is None and comm.get_world_size() > 1
                self.settle_job(may_have_failed=unwatched and signals.received() == signal.SIGTERM)
                status = Stopped.code
        except D2DistError as error:
            show_error(str(error))
        except Exception:
            logger.exception("The run could not be saved.")
        finally:
            if watchdog is not None:
                watchdog.tell("exit", status=status)
                time.sleep(2)  # the watchdog ends this rank too, once the others have heard
            processes.exit_now(status)

    def _watch_the_clock(self) -> None:
        if self._job is None:
            return
        start, end = self._job.start_time or time.time(), self._job.end_time
        _ = self._job.attempt  # settled now, while SLURM's count is still this attempt's
        # Asked again now and then, and when it is due, since a running job's limit can change.
        while not self.closed.is_set():
            with contextlib.suppress(LaunchError):  # then the last answer stands
                status = self._job.status()
                if "EndTime" in status.fields:
                    start, end = status.time("StartTime") or start, status.end_time
            left = math.inf
            if end is not None:
                margin = self.settings.margin_s or min(_LONGEST_DEFAULT_MARGIN_S, (end - start) / 4)
                left = end - margin - time.time()
            if left <= 0 and not self.closed.is_set():
                signals.note(_TIME_IS_UP)
                return
            self.closed.wait(min(left + _TICK_S, 600))


def reason() -> str:
    """Why the run stops, in words for the log."""
    number = signals.received()
    if number is None or number == _TIME_IS_UP:
        return "the approach of the job's time limit"
    return signal.Signals(number).name
