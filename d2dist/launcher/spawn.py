"""Starts a node's ranks as child processes, passes signals on, and leaves none of them behind."""

import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing import connection, resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from d2dist import processes, signals
from d2dist.cluster.placement import Placement
from d2dist.errors import D2DistError, LaunchError, Stopped, was_announced

RunRank = Callable[[Placement, Callable[[str], None]], Any]

# How long the other ranks get to end by themselves, once one has failed or the user interrupts.
_AFTER_A_FAULT_S = 8
_AFTER_CTRL_C_S = 3


def spawn(placement: Placement, run_rank: RunRank) -> None:
    """Call `run_rank(its placement, show_error)` in `placement.spawn` new processes."""
    context = multiprocessing.get_context("spawn")
    diagnoses = context.SimpleQueue()
    listening = signals.is_listening()
    children = [
        context.Process(target=_child, args=(run_rank, _placed(placement, n), diagnoses, listening))
        for n in range(placement.spawn)
    ]
    said: list[str] = []

    def read_diagnoses() -> None:  # a child would block once the queue's pipe is full
        said.extend(diagnoses.get() for _ in iter(diagnoses.empty, True))

    try:
        with signals.handle(lambda number, _: _signal(children, number)):
            _start(children)
            _wait(children, read_diagnoses)
        statuses = [child.exitcode for child in children]
    except KeyboardInterrupt:
        _signal(children, signal.SIGINT)
        _wait(children, read_diagnoses, deadline=time.monotonic() + _AFTER_CTRL_C_S)
        raise
    finally:
        for child in filter(BaseProcess.is_alive, children):
            child.kill()
            child.join()

    ends = [
        f"rank {placement.rank + n} ({socket.gethostname()}) "
        + (f"was killed by signal {-status}" if status < 0 else f"exited with status {status}")
        for n, status in enumerate(statuses)
        if status
    ]
    if said:
        killed = [f"\n{end}." for end in ends if "signal" in end]
        raise LaunchError(max(said, key=len) + "".join(killed))
    if set(statuses) == {Stopped.code}:
        raise Stopped
    if ends:
        raise LaunchError(f"{'; '.join(ends)}.")


def _placed(node: Placement, n: int) -> Placement:
    is_coordinator = node.is_coordinator and n == 0
    return replace(node, rank=node.rank + n, local_rank=n, is_coordinator=is_coordinator, spawn=1)


def _start(children: Sequence[BaseProcess]) -> None:
    # A blocked signal stays blocked across exec, so it waits until a child is ready for it.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    try:
        resource_tracker.ensure_running()  # it unblocks TERM when it first starts
        signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
        for child in children:
            child.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    if number := signals.received():
        _signal(children, number)


def _wait(children: Sequence[BaseProcess], poll: Callable, deadline: float = float("inf")) -> None:
    while (alive := [c.sentinel for c in children if c.is_alive()]) and time.monotonic() < deadline:
        connection.wait(alive, timeout=0.2)
        poll()
        if any(child.exitcode not in (None, 0, Stopped.code) for child in children):
            deadline = min(deadline, time.monotonic() + _AFTER_A_FAULT_S)
    poll()


def _signal(children: Sequence[BaseProcess], number: int) -> None:
    for child in children:
        if child.pid is not None and child.is_alive():
            os.kill(child.pid, number)


def _child(run_rank: RunRank, placement: Placement, diagnoses: Any, listening: bool) -> None:
    if listening:
        signals.listen()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
    # A spawned process would spawn its loader workers too: seconds and 300 MB each.
    multiprocessing.set_start_method("fork", force=True)
    processes.in_background(_end_with_parent)
    try:
        run_rank(placement, diagnoses.put)
    except KeyboardInterrupt:
        processes.exit_now(128 + signal.SIGINT)
    except Exception as error:
        if not was_announced(error):
            diagnoses.put(str(error) if isinstance(error, D2DistError) else traceback.format_exc())
        sys.exit(1)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    processes.exit_now(1)
