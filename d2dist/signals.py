"""The signals that ask a run to stop. The handler only notes which one came.

This module imports no torch, so a program can listen from its first moment.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable
from typing import Any

Handler = Callable[[int, Any], Any] | signal.Handlers
STOP_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)

_UNTIL_A_LAUNCH_S = 60

_received: int | None = None


def handle(handler: Handler, numbers: Iterable[int] = STOP_SIGNALS) -> contextlib.ExitStack:
    """Install `handler` for these signals now. Closing the result puts the former ones back."""
    undo = contextlib.ExitStack()
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            # Python gives None for a handler that C code installed, and cannot put that back.
            undo.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
    return undo


def listen() -> contextlib.ExitStack:
    """Note the stop signals instead of dying of them, until the result is closed."""
    if signal.getsignal(signal.SIGTERM) is _note_for_a_while:
        signal.alarm(0)
    return contextlib.ExitStack() if is_listening() else handle(note)


def listen_until_a_launch() -> None:
    """Note the stop signals for `listen`. A program that does not call it in time dies of them."""
    handle(_note_for_a_while)


def _note_for_a_while(number: int, _frame: Any) -> None:
    note(number)
    signal.alarm(_UNTIL_A_LAUNCH_S)


def stop_listening() -> None:
    """Die of the stop signals from now on, and of one that has come."""
    handle(signal.SIG_DFL)
    if _received:
        signal.raise_signal(_received)


def is_listening() -> bool:
    return signal.getsignal(signal.SIGTERM) is note


def note(number: int, _frame: Any = None) -> None:
    global _received
    _received = _received or number


def received() -> int | None:
    """The first stop signal, to this rank or to one that has passed it on."""
    return _received


def forget() -> None:
    """Keep the next training in this process from stopping on this one's signal."""
    global _received
    _received = None
