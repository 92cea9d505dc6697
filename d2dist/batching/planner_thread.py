"""Work with no side effects, done beside the training loop so that no step waits for it."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def begin(function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
    """Start `function` on a thread, and return a function that waits for its result.

    If the thread left no result, as in a forked child or after an error, the caller does the work
    itself. A `Future` would hang in a forked child.
    """
    once = functools.cache(lambda: function(*arguments))
    thread = threading.Thread(target=once, name="d2dist-planner")
    thread.start()

    def result() -> T:
        thread.join()
        return once()

    return result
