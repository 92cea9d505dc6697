"""Writes one checkpoint at a time, on a thread."""

import threading
from collections.abc import Callable

from d2dist import processes
from d2dist.errors import CheckpointError
from d2dist.launcher import lifecycle


class BackgroundWriter:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def start(self, write: Callable[[], None]) -> None:
        def run() -> None:
            try:
                write()
            except Exception as error:
                self._error = error

        self.wait()
        self._thread = processes.in_background(run)
        processes.finish_before_exit.add(self._thread)

    def wait(self, *, quietly: bool = False) -> None:
        """Return once the write in progress has ended, or raise its error."""
        thread, timeout_s = self._thread, lifecycle.limits.timeout_s
        if thread is None or thread is threading.current_thread():
            return
        thread.join(timeout_s)
        error, self._error, self._thread = self._error, None, None
        if thread.is_alive():
            error = CheckpointError(
                f"A checkpoint is still not written after {timeout_s:g} s. Check the filesystem. "
                f"If it is only slow, raise d2dist.launch.timeout_s."
            )
        if error is not None and not quietly:
            raise error
