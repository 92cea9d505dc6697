"""`train.best_checkpoint`: keeps the best weights, and says when to stop early."""

import contextlib
import logging
import math
from collections.abc import Mapping
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

from d2dist.compat import load_checkpoint
from d2dist.config.train_settings import BestSettings
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import ConfigError, did_you_mean
from d2dist.hooks.saving import PeriodicCheckpointer

logger = logging.getLogger(__name__)


class BestCheckpoint(HookBase):
    """Writes model_best.pth. Register it on every rank. Checkpoints hold its state by this name."""

    def __init__(self, saver: PeriodicCheckpointer, keys: BestSettings) -> None:
        self.metric, self.mode, self._patience = keys.metric, keys.mode, keys.patience or math.inf
        self._saver, self._checkpointer = saver, saver.checkpointer
        self._best: float | None = None
        self._best_at: int | None = None
        self._since = 0  # evaluations since the best one
        self._in_file: float | None = None  # the score of the file that an earlier attempt left

    @property
    def reason_to_stop(self) -> str | None:
        if self._since < self._patience:
            return None
        return (
            f"{self.metric} has not improved in {self._since} evaluation{'s' * (self._since > 1)}, "
            f"from {self._best} at iteration {self._best_at}"
        )

    def before_train(self) -> None:
        """Read the file's score: it may be of a later evaluation than any checkpoint."""
        path = self._checkpointer.folder.path / "model_best.pth"
        if comm.is_main_process() and self._checkpointer.continues and path.exists():
            with contextlib.suppress(Exception):  # another hook wrote it, or it is damaged
                hooks = load_checkpoint(path, mmap=True)["trainer"]["hooks"]
                state = hooks[type(self).__qualname__]
                self._in_file = state["best"] if self._is_comparable(state) else None

    def keep_if_better(self) -> None:
        """Judge the evaluation that has just ended. Every rank must call this."""
        score, sign = on_main_rank(self._score), 1 if self.mode == "max" else -1
        is_better = self._best is None or sign * (score - self._best) > 0
        if not (math.isfinite(score) and is_better):
            self._since += 1
            return
        self._best, self._best_at, self._since = score, self.trainer.iter, 0

        def save() -> None:
            if self._in_file is None or sign * (score - self._in_file) >= 0:
                logger.info(f"{self.metric} is {score:.5g}, the best so far.")
                self._checkpointer.save("model_best")

        on_main_rank(save)

    def state_dict(self) -> dict[str, Any]:
        progress = {"best": self._best, "best_at": self._best_at, "since": self._since}
        return {"metric": self.metric, "mode": self.mode, **progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._is_comparable(state):
            self._best, self._best_at, self._since = state["best"], state["best_at"], state["since"]

    def _is_comparable(self, state: Mapping[str, Any]) -> bool:
        return (state["metric"], state["mode"]) == (self.metric, self.mode)

    def _score(self) -> float:
        """An evaluation's score, or a scalar of these weights: a later hook's is of older ones."""
        trainer, scores = self.trainer, self._checkpointer.scores
        if latest := trainer.storage.latest().get(self.metric):
            value, logged_at = latest
            is_current = logged_at == trainer.iter or trainer.iter >= trainer.max_iter
            if is_current or self.metric in scores.get(logged_at, ()):
                return value
        self._saver.write_held()
        names = list(scores[trainer.iter])
        raise ConfigError(
            f"train.best_checkpoint.metric={self.metric!r} is not among the evaluation's metrics: "
            f"{', '.join(names) or 'it gave none'}.{did_you_mean(self.metric, names)} If a hook "
            f"logs it, that hook needs before_evaluation = True, and must log it in each evaluated "
            f"step. The run is saved, so correct that and add --resume."
        )
