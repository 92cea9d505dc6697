"""The signals that ask a run to stop. The handler only sets a flag.

This module imports no torch, so a program can listen from its first moment.
"""

import signal
import threading
from typing import Any

SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)

_received: int | None = None
_former: dict[int, Any] = {}


def listen() -> None:
    """From now on, note those signals instead of dying of them."""
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            _former.setdefault(number, signal.signal(number, note))


def stop_listening() -> None:
    while _former:
        signal.signal(*_former.popitem())


def ignore() -> None:
    """For a process that is on its way out, when Python would put the default handlers back."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def is_listening() -> bool:
    return signal.getsignal(signal.SIGTERM) is note


def note(number: int, _frame: Any = None) -> None:
    global _received
    _received = _received or number


def received() -> int | None:
    """The first such signal, to this rank or to one that has passed it on."""
    return _received
