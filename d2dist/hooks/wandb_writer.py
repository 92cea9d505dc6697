"""`train.wandb`: one Weights & Biases run for all of a run's attempts."""

import contextlib
import importlib
import logging
import secrets
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detectron2.utils.events import EventWriter

from d2dist import processes, rng, signals
from d2dist.checkpoint.checkpointer import RunCheckpointer
from d2dist.config.secrets import displayable
from d2dist.errors import CheckpointError, ConfigError, Stopped, StoppedEarly
from d2dist.hooks.evaluation import EvalHook
from d2dist.hooks.metrics_file import MetricsFile
from d2dist.hooks.wandb_files import last_offline_step

logger = logging.getLogger(__name__)

_FINISH_S = 20


def require_wandb() -> Any:
    with contextlib.suppress(ImportError):
        wandb = importlib.import_module("wandb")
        if hasattr(wandb, "init"):  # its own output folder imports as an empty package
            return wandb
    raise ConfigError("train.wandb.enabled needs wandb. Run `pip install wandb`.")


class WandbWriter(EventWriter):
    """Sends each line of metrics.json once its evaluation is done, and not again after a resume."""

    def __init__(
        self, checkpointer: RunCheckpointer, evaluation: EvalHook, params: Mapping
    ) -> None:
        self._checkpointer, self._evaluation, self._params = checkpointer, evaluation, params
        self._run: Any = None
        self._id, self._sent, self._read = "", -1, 0
        self._has_ended = False

    def write(self) -> None:
        if self._has_ended or not self._checkpointer.folder.is_owned:
            return
        try:
            with rng.preserved():
                self._run = self._run or self._start()
                self._send_new_lines()
        except CheckpointError:
            raise
        except Exception as error:
            self._has_ended = True
            if not signals.received():  # SLURM's TERM ends wandb's own process. `close` sees to it
                logger.warning(
                    f"wandb has failed: {error}. Training goes on, and catches up later."
                )

    def close(self) -> None:
        self._has_ended, error = True, sys.exc_info()[1]
        if self._run is None:
            return
        if error is not None:
            status = 0 if isinstance(error, StoppedEarly) else 1
        else:
            status = Stopped.code if self._evaluation.preemption.stopper.is_stopping else 0
        processes.in_background(lambda: self._finish(status)).join(_FINISH_S)

    def _finish(self, status: int) -> None:
        try:
            try:
                self._end_the_run(status)
            except Exception:  # its process is gone, so a new one is to tell how the attempt ended
                for step in (self._run.finish, require_wandb().teardown):
                    with contextlib.suppress(Exception, SystemExit):
                        step()
                self._run = self._start()
                self._end_the_run(status)
            with self._checkpointer.folder.editing() as record:
                record.wandb = {"id": self._id, "sent": self._sent}
        except Exception as error:
            logger.warning(f"wandb could not be closed: {error}. A resume catches up.")
        self._run = None

    def _end_the_run(self, status: int) -> None:
        self._send_new_lines()
        if status == Stopped.code:
            self._run.mark_preempting()
        self._run.finish(exit_code=status)

    def _start(self) -> Any:
        """Open the run, and find out what wandb really has of it."""
        with self._checkpointer.folder.editing() as record:
            wanted = self._params.get("id")
            if record.wandb is None or wanted not in (None, record.wandb["id"]):
                record.wandb = {"id": wanted or secrets.token_hex(4), "sent": -1}
            state = record.wandb
        values = (self._checkpointer.takeover.config or {}).items()
        config = {key: displayable(key, value) for key, value in values}
        usual = {"dir": self._checkpointer.save_dir, "config": config}
        run = require_wandb().init(
            **{**usual, **self._params, "id": state["id"], "resume": "allow"}
        )
        on_disk = last_offline_step(Path(run.dir).parents[1], state["id"])
        on_the_server = run.step - 1 if run.resumed else -1
        self._id, self._read = state["id"], 0
        self._sent = max(state["sent"], on_disk, on_the_server)
        return run

    def _send_new_lines(self) -> None:
        for record, start in MetricsFile.lines(self._checkpointer.folder.path, self._read):
            if self._evaluation.is_unfinished(iteration := record.pop("iteration")):
                break
            if iteration > self._sent:
                self._run.log(record, step=iteration, commit=True)
                self._sent = iteration
            self._read = start
