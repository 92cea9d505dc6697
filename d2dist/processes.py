"""Makes sure that a rank's child processes end with it, and not before."""

import atexit
import contextlib
import faulthandler
import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from multiprocessing import popen_fork
from typing import Any, NoReturn

from d2dist import signals

_EXIT_GRACE_S = 8
_SHUTDOWN_S = 30
_FINISH_S = 60

SHOW_STACK = signal.SIGURG  # a process that has no handler ignores it
finish_before_exit: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


def in_background(work: Callable[[], Any]) -> threading.Thread:
    thread = threading.Thread(target=work, name="d2dist", daemon=True)
    thread.start()
    return thread


def exit_now(status: int) -> NoReturn:
    """End this process from any thread, whatever the main thread is blocked in."""
    for thread in list(finish_before_exit):
        thread.join(_FINISH_S)
    for child in multiprocessing.active_children():
        child.kill()
    for stream in (sys.stdout, sys.stderr):
        in_background(functools.partial(_flush, stream)).join(1)  # its lock may be held
    os._exit(status)


def bound_exit(status: int) -> None:
    """Once the main thread has ended, do not let clean-up keep a failed rank alive."""

    def wait() -> None:
        threading.main_thread().join()
        time.sleep(_EXIT_GRACE_S)
        exit_now(status)

    in_background(wait)
    bound_shutdown(_EXIT_GRACE_S)


def bound_shutdown(seconds: int = _SHUTDOWN_S) -> None:
    """Have the kernel end this process if Python's last clean-up hangs, as NCCL's destructor can.

    No thread can do that, since none runs by then. The time counts from the end of the last
    `atexit` handler, which is when Python drops their arguments: one may be uploading results.
    """
    atexit.register(lambda _: None, _AlarmWhenDropped(seconds))


class _AlarmWhenDropped:
    def __init__(self, seconds: int) -> None:
        self._seconds = seconds

    def __del__(self) -> None:
        if not threading.main_thread().is_alive():  # a forked child may drop it at its start
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(self._seconds)


@contextlib.contextmanager
def guarding_children() -> Iterator[None]:
    """Have forked children, such as any loader's workers, obey TERM from their parent alone.

    SLURM sends TERM to every process of a job. A worker that died of it would take the rank down
    before it has saved, and one that ignored it would hang the rank's exit. Children also end
    when their parent is killed.
    """
    multiprocessing.util.register_after_fork(ended := threading.Event(), _guard_this_child)
    fork = vars(popen_fork.Popen)["_launch"]

    def fork_with_term_blocked(*args: Any) -> None:
        """A TERM that came before the child's guard would only be noted, and the child live on."""
        is_guarded = signals.is_listening() and not ended.is_set()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM} if is_guarded else ())
        try:
            fork(*args)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    setattr(popen_fork.Popen, "_launch", fork_with_term_blocked)  # noqa: B010
    try:
        yield
    finally:
        ended.set()
        setattr(popen_fork.Popen, "_launch", fork)  # noqa: B010


def show_stacks_of_children() -> None:
    """Have the children that were forked under `guarding_children` print their stacks."""
    for child in multiprocessing.active_children():
        with contextlib.suppress(ProcessLookupError):
            os.kill(child.pid or os.getpid(), SHOW_STACK)
            time.sleep(0.05)  # so that their lines do not mix


def _guard_this_child(ended: threading.Event) -> None:
    if not ended.is_set():
        end_with_parent()


def end_with_parent() -> None:
    """Have this forked child exit with its parent, and ignore others' TERM if the rank listens."""
    parent = os.getppid()
    faulthandler.register(SHOW_STACK, file=2, all_threads=False)
    # Blocked rather than handled, because a DataLoader worker installs a handler of its own.
    blocked = {signal.SIGTERM} if signals.is_listening() else set()
    signal.pthread_sigmask(signal.SIG_BLOCK, blocked)

    def watch() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {SHOW_STACK})  # the main thread must get it
        while os.getppid() == parent:
            sent = signal.sigtimedwait(blocked, 0.5)
            if sent is not None and sent.si_pid == parent:
                break
        os._exit(0)

    in_background(watch)


def _flush(stream: Any) -> None:
    with contextlib.suppress(Exception):
        stream.flush()
