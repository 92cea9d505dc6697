"""Where a rank's output goes while it is launched: d2dist's log lines, and `print`."""

import builtins
import contextlib
import io
import logging
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from d2dist import d2compat
from d2dist.compat import patched
from d2dist.errors import is_disk_full
from d2dist.launcher.diagnosis import report_of


class _ViaDetectron2(logging.Handler):
    """Hands records to the handlers that `default_setup` makes, and so to log.txt.

    Until those exist, the main rank shows them itself, and keeps them for the file.
    """

    def __init__(self, is_main: bool) -> None:
        super().__init__()
        self._early: list[logging.LogRecord] = []
        self._is_main = is_main

    def emit(self, record: logging.LogRecord) -> None:
        handlers = logging.getLogger("detectron2").handlers
        if not handlers:
            self._early.append(record)
            if self._is_main:
                level = "" if record.levelno < logging.WARNING else f" {record.levelname}"
                sys.stderr.write(f"d2dist{level}: {record.getMessage()}\n")
            return
        for handler in handlers:
            on_console = getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
            for each in [record] if on_console else [*self._early, record]:
                handler.handle(logging.makeLogRecord(vars(each)))  # formatters change a record
        self._early.clear()


@contextlib.contextmanager
def logging_like_detectron2(is_main: bool) -> Iterator[None]:
    """Show d2dist's log lines, unless the program has given its logger handlers of its own."""
    logger = logging.getLogger("d2dist")
    with contextlib.ExitStack() as undo:
        if not logger.handlers:
            logger.addHandler(handler := _ViaDetectron2(is_main))
            undo.callback(logger.removeHandler, handler)
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logger.level or logging.INFO)
            undo.enter_context(patched(logger, propagate=False))
        yield


def only_tracebacks_that_help() -> contextlib.AbstractContextManager:
    """Drop the traceback that detectron2's train loop logs where another rank is to blame."""

    def helps(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        return error is None or report_of(error).state == "raised"

    logger = logging.getLogger("detectron2.engine.train_loop")
    return patched(logger, filters=[*logger.filters, helps])


@contextlib.contextmanager
def quiet_about_a_full_disk() -> Iterator[None]:
    """Keep each log line, and TensorBoard's thread, from a traceback ahead of the real error."""
    excepthook = threading.excepthook

    def on_thread_error(failure: Any) -> None:
        is_tensorboards = "tensorboard" in type(failure.thread).__module__
        if not (is_tensorboards and is_disk_full(failure.exc_value)):
            excepthook(failure)

    def open_log(path: str) -> Any:
        return io.TextIOWrapper(_LogFile(path, "a"))

    with d2compat.opening_log_files_with(open_log), patched(threading, excepthook=on_thread_error):
        yield


class _LogFile(io.FileIO):
    """A log that drops the lines for which the disk has no room."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if not is_disk_full(error):
                raise
            return len(data)


def printing_on_main_rank(is_main: bool) -> contextlib.AbstractContextManager:
    """`print` shows on the main rank only, with the time. `force=True` prints on any rank."""
    real_print = builtins.print

    def quiet_print(*values: Any, force: bool = False, **options: Any) -> None:
        if options.get("file") not in (None, sys.stdout, sys.stderr):  # a file's content is data
            real_print(*values, **options)
        elif is_main or force:
            # In one write, or unbuffered ranks would mix their lines.
            line = io.StringIO()
            real_print(*values, sep=options.get("sep"), end=options.get("end"), file=line)
            text = f"{time.strftime('[%H:%M:%S]')} {line.getvalue()}"
            (stream := options.get("file") or sys.stdout).write(text)
            if options.get("flush"):
                stream.flush()

    return patched(builtins, print=quiet_print)
