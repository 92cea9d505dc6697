"""What the main thread is doing, as seen from the watchdog's thread."""

import contextlib
import faulthandler
import os
import re
import sys
import threading
import time
import traceback

import torch
import torch.distributed as dist

from d2dist import compat
from d2dist.distributed import identity
from d2dist.launcher.diagnosis import Report, State
from d2dist.processes import in_background

_IN_A_COLLECTIVE = re.compile(r"/(torch/(distributed|autograd|nn/parallel)|d2dist/distributed)/")
_FRAMES_SHOWN = 25
_SHORTEST_SILENCE_S = 3.0
_GPU_DRAINS_WITHIN_S = 1.0


def main_thread_report() -> Report:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None:
        return Report("running", "(its main thread has ended)")
    in_a_collective = _IN_A_COLLECTIVE.search(frame.f_code.co_filename)
    stack = "".join(traceback.format_stack(frame, _FRAMES_SHOWN))
    state: State = "waiting" if in_a_collective or _waits_for_nccl() else "running"
    return Report(state, stack, compat.collectives_started())


def _waits_for_nccl() -> bool:
    """Whether this rank is waiting for an NCCL collective, judged by whether its GPU stays busy.

    NCCL's calls return at once, so a rank waits in its next `.cpu()` or `.item()`, which looks like
    running code. But its GPU has work that never ends, whereas a stuck rank's GPU is idle.
    """
    drained = threading.Event()

    def drain() -> None:
        with contextlib.suppress(RuntimeError):  # a GPU that has failed waits for nobody
            torch.cuda.default_stream(identity.device()).synchronize()
        drained.set()

    if identity.backend() != "nccl":
        return False
    in_background(drain)
    return not drained.wait(_GPU_DRAINS_WITHIN_S)


class Heartbeat:
    """Shows a stuck rank's stack in the two cases where the coordinator cannot ask for it.

    Either NCCL has aborted the ranks that waited, or C code on this rank holds the GIL.
    """

    def __init__(self, timeout_s: float) -> None:
        self._patience_s = max(_SHORTEST_SILENCE_S, 0.9 * timeout_s)
        self._collectives: int | None = None
        self._since = time.monotonic()
        self._beating_pid: int | None = None
        # A forked child would wait at its exit for the timer's thread, which it does not have.
        os.register_at_fork(before=self._cancel_timer, after_in_parent=self._restart_timer)

    def beat(self) -> None:
        self._beating_pid = os.getpid()
        self._restart_timer()
        count = compat.collectives_started()
        if count is None or count != self._collectives:
            self._collectives, self._since = count, time.monotonic()

    def stack_dump(self) -> str:
        """This rank's stack, if it has long been idle outside a collective.

        At a timeout NCCL aborts the waiting ranks. They look killed, so the diagnosis has no stack.
        """
        idle_s = time.monotonic() - self._since
        if idle_s < self._patience_s or (report := main_thread_report()).state == "waiting":
            return ""
        return (
            f"\nRank {dist.get_rank()} has made no collective call for {idle_s:.0f} s, so others "
            f"may have timed out on it. Its stack:\n{report.text.rstrip()}"
        )

    def stop(self) -> None:
        self._cancel_timer()
        self._beating_pid = None

    def _restart_timer(self) -> None:
        """If C code holds the GIL, beats stop. This timer then prints the stacks without it."""
        if self._beating_pid == os.getpid():
            with contextlib.suppress(OSError, RuntimeError, ValueError):
                faulthandler.dump_traceback_later(self._patience_s, file=2)

    def _cancel_timer(self) -> None:
        if self._beating_pid == os.getpid():
            faulthandler.cancel_dump_traceback_later()
