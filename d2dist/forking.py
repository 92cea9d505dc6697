"""Runs users' code in a throwaway fork, so that what it opens, fills or advances is lost."""

import contextlib
import fcntl
import gc
import math
import os
import pickle
import signal
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe
from multiprocessing.util import Finalize
from typing import TypeVar

import torch

from d2dist import processes, signals
from d2dist.compat import collectives_raising
from d2dist.errors import D2DistError

T = TypeVar("T")

_TICK_S = 0.1
_PIPE_BYTES = 4096  # how far a fork may run ahead of its reader


class ForkFailed(Exception):
    """The work raised, crashed or took too long. The message says which."""


def in_a_fork(
    work: Callable[[], T], timeout_s: float | None = None, after_a_stop_signal_s: float = math.inf
) -> T:
    """The result of `work`, which must pickle. A `D2DistError` is raised as it is.

    Once this process has had a stop signal, it waits for at most `after_a_stop_signal_s` more.
    """
    with _child(lambda sender: sender.send_bytes(_outcome(work))) as receiver:
        deadline = time.monotonic() + (timeout_s or math.inf)
        while not receiver.poll(_TICK_S):
            if signals.received():
                deadline = min(deadline, time.monotonic() + after_a_stop_signal_s)
            if time.monotonic() > deadline:
                raise ForkFailed(
                    f"no result in {timeout_s:.3g} s" if timeout_s else "a stop signal"
                )
        try:
            result, error = pickle.loads(receiver.recv_bytes())
        except EOFError:
            raise ForkFailed("its process crashed") from None
    if error is not None:
        raise error
    return result


def from_a_fork(items: Iterable[T]) -> Generator[T, None, None]:
    """The items, which a fork makes a little ahead. They end early if it raises or is killed."""

    def send_all(sender: Connection) -> None:
        fcntl.fcntl(sender, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        for each in items:
            sender.send_bytes(pickle.dumps(each))

    with _child(send_all) as receiver, contextlib.suppress(EOFError, OSError):
        while True:
            yield pickle.loads(receiver.recv_bytes())


@contextlib.contextmanager
def _child(work: Callable[[Connection], None]) -> Iterator[Connection]:
    """A pipe from a fork that runs `work`. The fork is killed when the block ends."""
    receiver, sender = Pipe(duplex=False)
    sys.stdout.flush()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        child = os.fork()  # multiprocessing would refuse in a daemon
    if not child:
        try:
            gc.freeze()  # a collection would copy the parent's memory, page by page
            processes.end_with_parent()
            torch.set_num_threads(1)  # as in a loader worker: OpenMP's threads do not survive
            with collectives_raising(RuntimeError):
                work(sender)
        finally:
            os._exit(0)
    sender.close()
    with contextlib.ExitStack() as stack, receiver:
        # These act once, and in no later fork. Python's exit would wait for a child that is left.
        stack.callback(Finalize(None, os.waitpid, (child, 0), exitpriority=0))
        stack.callback(Finalize(None, os.kill, (child, signal.SIGKILL), exitpriority=1))
        yield receiver


def _outcome(work: Callable[[], object]) -> bytes:
    try:
        return pickle.dumps((work(), None))
    except D2DistError as error:
        return pickle.dumps((None, error))
    except Exception as error:
        return pickle.dumps((None, ForkFailed(f"{type(error).__name__}: {error}")))
