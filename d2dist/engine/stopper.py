"""When a run must stop, and what becomes of its job then."""

import contextlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from detectron2.utils import comm

from d2dist.cluster.job import Job, is_requeued, was_cancelled
from d2dist.distributed import notice, processes, world
from d2dist.engine import compat
from d2dist.engine.run_folder import RunFolder
from d2dist.engine.settings import PreemptionSettings
from d2dist.errors import D2DistError, LaunchError, show_error

logger = logging.getLogger(__name__)

_TIME_IS_UP = int(signal.SIGALRM)  # noted like a signal, though none is sent
_LONGEST_DEFAULT_MARGIN_S = 120
_TICK_S = 0.1


class Stopper:
    """Listens for a notice and for the job's end. Every rank needs one; the main rank's decides."""

    def __init__(self, output_dir: str | None, settings: PreemptionSettings) -> None:
        self.output_dir = output_dir
        self.settings = settings
        self._job = Job.from_env(os.environ)
        self._flag = torch.zeros(1, dtype=torch.int32)
        self._lock = threading.Lock()
        self._save: Callable[[], None] | None = None  # set while the run can stop at any moment
        notice.listen()
        processes.guard_children()
        if comm.is_main_process():
            processes.in_background(self._stop_when_idle)
            if self._job is not None:
                processes.in_background(self._watch_the_clock)

    def is_due(self) -> bool:
        """Whether any rank has had a notice. All must call this, and get the same answer."""
        self._flag[0] = notice.received() or 0
        if comm.get_world_size() > 1:
            dist.all_reduce(self._flag, dist.ReduceOp.MAX, compat.cpu_group())
        number = int(self._flag)
        if number:
            notice.note(number)
        return number > 0

    @contextlib.contextmanager
    def at_any_moment(self, save: Callable[[], None] = lambda: None) -> Iterator[None]:
        """A stretch with no step boundary, such as start-up or an evaluation.

        On a notice, a thread of the main rank calls `save` and ends all ranks where they stand.
        """
        self._save = save
        try:
            yield
        finally:
            with self._lock:  # if that thread has begun, this one goes no further
                self._save = None

    def settle_job(self) -> None:
        """On the main rank, after the save: requeue the job, or say how to continue."""
        try:
            why_not = self._requeue()
        except LaunchError as error:
            why_not = str(error)
        if why_not:
            logger.warning(
                f"The run has stopped, and is not requeued: {why_not}. To continue, run the same "
                f"command with --resume."
            )
        else:
            logger.info("The run has stopped, and its job is requeued. It will resume by itself.")

    def _requeue(self) -> str | None:
        """Why the job is not back in the queue, if it is not."""
        if self._job is None:
            return "it is not a SLURM job"
        if not self.settings.requeue:
            return "d2dist.preemption.requeue is false"
        status = self._job.status()
        if is_requeued(self._job, status):
            return None
        if was_cancelled(status, notice.received(), time.time()):
            return "it was cancelled"
        if "0" in (status.fields.get("BatchFlag"), status.fields.get("Requeue")):
            return "SLURM requeues only jobs from sbatch, with --requeue"
        stalled = self._job.restarts + 1
        if self.output_dir:
            stalled = RunFolder(self.output_dir).stalled_attempts()
        if stalled >= self.settings.max_stalled_attempts:
            return (
                f"{stalled} attempts in a row made no progress. Give the job more time, or raise "
                f"d2dist.preemption.max_stalled_attempts"
            )
        self._job.requeue()
        return None

    def _stop_when_idle(self) -> None:
        while True:
            time.sleep(_TICK_S)
            with self._lock:
                if notice.received() and self._save is not None:
                    self._stop_now(self._save)

    def _stop_now(self, save: Callable[[], None]) -> None:
        status = 1
        try:
            logger.info(f"Stopping on {reason()}.")
            save()
            self.settle_job()
            status = world.Stopped.STATUS
        except D2DistError as error:
            show_error(str(error))
        except Exception:
            logger.exception("The run could not be saved.")
        finally:
            if world.current is not None:
                world.current.watchdog.tell("exit", status=status)
                time.sleep(2)  # the watchdog ends this rank too, once the others have heard
            processes.exit_now(status)

    def _watch_the_clock(self) -> None:
        assert self._job is not None
        start, end = self._job.start_time or time.time(), self._job.end_time
        # Asked again now and then, and when it is due, since a running job's limit can change.
        while True:
            with contextlib.suppress(LaunchError):  # then the last answer stands
                status = self._job.status()
                if "EndTime" in status.fields:
                    start, end = status.time("StartTime") or start, status.end_time
            left = math.inf
            if end is not None:
                margin = self.settings.margin_s or min(_LONGEST_DEFAULT_MARGIN_S, (end - start) / 4)
                left = end - margin - time.time()
            if left <= 0:
                notice.note(_TIME_IS_UP)
                return
            time.sleep(min(left + _TICK_S, 600))


def reason() -> str:
    number = notice.received()
    if number is None or number == _TIME_IS_UP:
        return "the approach of the job's time limit"
    return signal.Signals(number).name
