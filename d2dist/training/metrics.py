"""metrics.json in detectron2's format, with no iteration twice however often the run stops."""

import itertools
import json
from collections import defaultdict
from typing import Any

from detectron2.utils.events import EventWriter, get_event_storage

from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.errors import CheckpointError

_NAME = "metrics.json"
_SMOOTHED_OVER = 20


class MetricsFile(EventWriter):
    """detectron2's `JSONWriter`, but what comes later for the last iteration joins its line."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer = checkpointer
        self._path = checkpointer.folder.path / _NAME
        self._written: dict[str, int] = {}
        self._last: dict[str, Any] | None = None  # the file's last line

    def write(self) -> None:
        if self._last is None:
            self._last = self._take_over()
        news: dict[int, dict[str, Any]] = defaultdict(dict)
        scalars = get_event_storage().latest_with_smoothing_hint(_SMOOTHED_OVER)
        for key, (value, iteration) in scalars.items():
            if self._written.get(key) != iteration and iteration >= self._last["iteration"]:
                news[iteration][key], self._written[key] = value, iteration
        try:
            with self._path.open("ab") as file:
                for iteration, record in sorted(news.items()):
                    if iteration == self._last["iteration"]:
                        file.flush()
                        file.truncate(self._path.stat().st_size - len(_line(self._last)))
                        record = self._last | record
                    self._last = {**record, "iteration": iteration}
                    file.write(_line(self._last))
        except OSError as error:
            raise CheckpointError(
                f"Cannot write {self._path}: {error}. Free some space, and continue with --resume."
            ) from None

    def _take_over(self) -> dict[str, Any]:
        """Drop the lines that this run will write again, and set another experiment's aside."""
        records: dict[int, dict[str, Any]] = defaultdict(dict)
        has_lines = self._path.exists() and self._path.stat().st_size > 0
        if has_lines and not self._checkpointer.continues:
            names = (self._path.with_name(f"{_NAME}.{n}") for n in itertools.count(1))
            self._path.rename(next(name for name in names if not name.exists()))
        elif has_lines:
            for line in self._path.read_bytes().splitlines():
                try:
                    record = json.loads(line)
                    # A finished run's final evaluation stands under the iteration after its last.
                    trained = record["iteration"] - ("total_loss" not in record)
                    if trained < self._checkpointer.start_iter:
                        records[record["iteration"]] |= record
                except (ValueError, KeyError, TypeError):  # cut short by a kill
                    continue
            with self._checkpointer.folder.writing(_NAME) as file:
                file.writelines(_line(records[iteration]) for iteration in sorted(records))
        return records[max(records)] if records else {"iteration": -1}


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record, sort_keys=True).encode() + b"\n"
