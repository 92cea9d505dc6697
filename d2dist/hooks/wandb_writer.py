"""`train.wandb`: one Weights & Biases run for all of a run's attempts."""

import contextlib
import importlib
import json
import logging
import secrets
from collections.abc import Mapping
from typing import Any

from detectron2.utils.events import EventWriter

from d2dist import processes, rng
from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.errors import CheckpointError, ConfigError
from d2dist.hooks.evaluation import EvalHook
from d2dist.hooks.metrics_file import MetricsFile
from d2dist.output_dir.filesystem import write_atomically

logger = logging.getLogger(__name__)

_NAME = "d2dist_wandb.json"
_VERSION = 1
_FINISH_S = 20


def require_wandb() -> Any:
    with contextlib.suppress(ImportError):
        wandb = importlib.import_module("wandb")
        if hasattr(wandb, "init"):  # its own output folder imports as an empty package
            return wandb
    raise ConfigError("train.wandb.enabled needs wandb. Run `pip install wandb`.")


class WandbWriter(EventWriter):
    """Sends each line of metrics.json once its evaluation is done, and not again after a resume."""

    def __init__(self, checkpointer: Checkpointer, evaluation: EvalHook, params: Mapping) -> None:
        self._checkpointer, self._evaluation, self._params = checkpointer, evaluation, params
        self._path = checkpointer.folder.path / _NAME
        self._run: Any = None
        self._state: dict[str, Any] = {}
        self._read = 0
        self._has_ended = False

    def write(self) -> None:
        if self._has_ended or not self._checkpointer.has_begun:
            return
        try:
            with rng.preserved():
                self._run = self._run or self._start()
                self._send_new_lines()
        except CheckpointError:
            raise
        except Exception as error:
            self._has_ended = True
            logger.warning(f"wandb has failed: {error}. Training goes on, and a resume catches up.")

    def close(self) -> None:
        if self._run is not None:
            run, self._run, self._has_ended = self._run, None, True
            processes.in_background(run.finish).join(_FINISH_S)

    def _start(self) -> Any:
        run_id = self._params.get("id") or secrets.token_hex(4)
        self._state = {"version": _VERSION, "id": run_id, "sent": -1}
        if self._checkpointer.continues and self._path.exists():
            stored = json.loads(self._path.read_bytes())
            self._state = stored if self._params.get("id") in (None, stored["id"]) else self._state
        self._store()
        usual = {"dir": self._checkpointer.save_dir, "config": self._checkpointer.config}
        own = {"id": self._state["id"], "resume": "allow"}
        return require_wandb().init(**{**usual, **self._params, **own})

    def _send_new_lines(self) -> None:
        sent = self._state["sent"]
        for record, start in MetricsFile.lines(self._checkpointer.folder.path, self._read):
            if self._evaluation.is_unfinished(iteration := record.pop("iteration")):
                break
            if iteration > self._state["sent"]:
                self._run.log(record, step=iteration, commit=True)
                self._state["sent"] = iteration
            self._read = start
        if self._state["sent"] != sent:
            self._store()

    def _store(self) -> None:
        write_atomically(self._path, json.dumps(self._state).encode())
