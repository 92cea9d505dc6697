"""Runs users' code in a throwaway fork, so that what it opens, fills or advances is lost."""

import math
import os
import pickle
import signal
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Pipe
from typing import TypeVar

import torch

from d2dist import processes, signals
from d2dist.compat import collectives_raising
from d2dist.errors import D2DistError

T = TypeVar("T")

_TICK_S = 0.1


class ForkFailed(Exception):
    """The work raised, crashed or took too long. The message says which."""


def in_a_fork(
    work: Callable[[], T], timeout_s: float | None = None, after_a_stop_signal_s: float = math.inf
) -> T:
    """The result of `work`, which must pickle. A `D2DistError` is raised as it is.

    Once this process has had a stop signal, it waits for at most `after_a_stop_signal_s` more.
    """
    receiver, sender = Pipe(duplex=False)
    sys.stdout.flush()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        child = os.fork()  # multiprocessing would refuse in a daemonic process
    if not child:
        try:
            sender.send_bytes(_outcome(work))
        finally:
            os._exit(0)
    sender.close()
    try:
        deadline = time.monotonic() + (timeout_s or math.inf)
        while not receiver.poll(_TICK_S):
            if signals.received():
                deadline = min(deadline, time.monotonic() + after_a_stop_signal_s)
            if time.monotonic() > deadline:
                raise ForkFailed(f"no result in {timeout_s:g} s" if timeout_s else "a stop signal")
        result, error = pickle.loads(receiver.recv_bytes())
    except EOFError:
        raise ForkFailed("its process crashed") from None
    finally:
        receiver.close()
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    if error is not None:
        raise error
    return result


def _outcome(work: Callable[[], object]) -> bytes:
    processes.end_with_parent()
    torch.set_num_threads(1)  # as in a loader worker: OpenMP's threads do not survive a fork
    try:
        with collectives_raising(RuntimeError):
            return pickle.dumps((work(), None))
    except D2DistError as error:
        return pickle.dumps((None, error))
    except Exception as error:
        return pickle.dumps((None, ForkFailed(f"{type(error).__name__}: {error}")))
