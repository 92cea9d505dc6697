"""metrics.json in detectron2's format, with no iteration twice however often the run stops."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detectron2.utils.events import EventWriter, get_event_storage

from d2dist.checkpoint.checkpointer import RunCheckpointer
from d2dist.output_dir.filesystem import retrying, write_atomically, writing

_NAME = "metrics.json"
_SMOOTHED_OVER = 20


class MetricsFile(EventWriter):
    """detectron2's `JSONWriter`, but what comes later for the last iteration joins its line."""

    def __init__(self, checkpointer: RunCheckpointer) -> None:
        self._checkpointer = checkpointer
        self._path = checkpointer.folder.path / _NAME
        self._written: dict[str, int] = {}
        self._last: dict[str, Any] | None = None  # the file's last line
        self._size = 0

    @staticmethod
    def lines(folder: Path, start: int) -> Iterator[tuple[dict[str, Any], int]]:
        """The records from byte `start` on, each with its own start. Only the last may change."""
        with contextlib.suppress(FileNotFoundError), (folder / _NAME).open("rb") as file:
            file.seek(start)
            for line in file:
                yield json.loads(line), start
                start += len(line)

    def write(self) -> None:
        scalars = get_event_storage().latest_with_smoothing_hint(_SMOOTHED_OVER)
        if not (scalars and self._checkpointer.folder.is_owned):  # the file may be another run's
            return
        if self._last is None:
            self._last = self._take_over()
        news: dict[int, dict[str, Any]] = defaultdict(dict)
        for key, (value, iteration) in scalars.items():
            if self._written.get(key) != iteration and iteration >= self._last["iteration"]:
                news[iteration][key], self._written[key] = value, iteration
        last, start, lines = self._last, self._size, b""
        for iteration, record in sorted(news.items()):
            if iteration == last["iteration"]:
                start, record = start - len(_line(last)), last | record
            last = {**record, "iteration": iteration}
            lines += _line(last)
        if lines:
            writing(self._path, lambda: self._write_from(start, lines))
            self._last, self._size = last, start + len(lines)

    def _write_from(self, start: int, lines: bytes) -> None:
        with self._path.open("ab") as file:
            file.truncate(min(start, file.tell()))
            file.write(lines)

    def _take_over(self) -> dict[str, Any]:
        """Drop the lines that this run will write again."""
        records: dict[int, dict[str, Any]] = defaultdict(dict)
        text = retrying(self._path, lambda: self._path.read_bytes() if self._path.exists() else b"")
        for line in text.splitlines():
            try:
                record = json.loads(line)
                # A finished run's final evaluation stands under the iteration after its last.
                trained = record["iteration"] - ("total_loss" not in record)
                if trained < self._checkpointer.start_iter:
                    records[record["iteration"]] |= record
            except (ValueError, KeyError, TypeError):  # cut short by a kill
                continue
        kept = b"".join(_line(records[iteration]) for iteration in sorted(records))
        write_atomically(self._path, kept)
        self._size = len(kept)
        return records[max(records)] if records else {"iteration": -1}


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record, sort_keys=True).encode() + b"\n"
