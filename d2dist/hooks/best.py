"""Keeps the best weights, and says when to stop early."""

import contextlib
import logging
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

from d2dist import d2compat
from d2dist.checkpoint.checkpointer import RunCheckpointer
from d2dist.checkpoint.format import RunState
from d2dist.compat import load_checkpoint
from d2dist.config.train_settings import BestSettings
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import ConfigError, did_you_mean
from d2dist.hooks.saving import Saver
from d2dist.output_dir.filesystem import retrying
from d2dist.output_dir.metrics import mode_for, read_curves
from d2dist.output_dir.scores import Tests, test_of
from d2dist.start.plan import Mode

logger = logging.getLogger(__name__)

_SIGN = {"max": 1, "min": -1}


class BestCheckpoint(HookBase):
    """`train.best_checkpoint`, on every rank. Checkpoints hold its state by this class's name."""

    def __init__(self, saver: Saver, keys: BestSettings, has_test_sets: bool = False) -> None:
        self.metric, self.mode = (
            keys.metric,
            keys.mode or mode_for(keys.metric, "train.best_checkpoint"),
        )
        self.path = saver.checkpointer.folder.path / "model_best.pth"
        self._patience, self._has_test_sets = keys.patience or math.inf, has_test_sets
        self._saver, self._checkpointer = saver, saver.checkpointer
        self._best: float | None = None
        self._best_at: int | None = None
        self._since = 0  # evaluations with a score since the best one
        self._in_file: float | None = None  # the score of the file that an earlier attempt left

    @property
    def is_out_of_patience(self) -> bool:
        return self._since >= self._patience

    @property
    def reason_to_stop(self) -> str:
        return (
            f"{self.metric} has not improved in {self._since} evaluation{'s' * (self._since > 1)}, "
            f"from {self._best} at iteration {self._best_at}"
        )

    def before_train(self) -> None:
        if comm.is_main_process():
            self._in_file = next(iter(_scored(self.path, self.metric, self._checkpointer)), None)

    def keep_if_better(self) -> None:
        """Judge the evaluation that has just ended. Every rank must call this."""
        score, sign = on_main_rank(self._score), _SIGN[self.mode]
        if math.isnan(score):
            logger.info(f"This evaluation gave no {self.metric}, so it does not count.")
            return
        if math.isinf(score) or (self._best is not None and sign * (score - self._best) <= 0):
            self._since += 1
            return
        self._best, self._best_at, self._since = score, self.trainer.iter, 0

        def save() -> None:
            if self._in_file is None or sign * (score - self._in_file) >= 0:
                logger.info(f"{self.metric} is {score:.5g}, the best so far.")
                self._checkpointer.save("model_best")

        on_main_rank(save)

    def forget(self) -> None:
        self._best, self._best_at, self._since, self._in_file = None, None, 0, None

    def state_dict(self) -> dict[str, Any]:
        progress = {"best": self._best, "best_at": self._best_at, "since": self._since}
        return {"metric": self.metric, "mode": self.mode, **progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (state["metric"], state["mode"]) == (self.metric, self.mode):
            self._best, self._best_at, self._since = state["best"], state["best_at"], state["since"]

    def _score(self) -> float:
        """The evaluation's score or a scalar of these weights, or NaN if it gave none."""
        trainer, history = self.trainer, self._checkpointer.progress.scores
        scores, is_last = history[trainer.iter], trainer.iter >= trainer.max_iter
        value, logged_at = trainer.storage.latest().get(self.metric, (math.nan, None))
        if logged_at == trainer.iter:
            return value
        if any(self.metric in each for each in history.values()):
            return math.nan
        if is_last and logged_at is not None:  # the last evaluation follows the last step's hooks
            return value
        is_empty = not any(_is_a_finite_score(*each) for each in scores.items())
        if _is_left_out(self.metric, scores) or (is_empty and self._has_test_sets and not is_last):
            return math.nan
        self._saver.write_held()
        raise ConfigError(
            f"train.best_checkpoint.metric={self.metric!r} is not among the evaluation's metrics: "
            f"{', '.join(scores) or 'it gave none'}.{did_you_mean(self.metric, scores)} If a hook "
            f"logs it, that hook needs before_evaluation = True, and must log it in each evaluated "
            f"step. The run is saved, so correct that and add --resume."
        )


def _is_a_finite_score(name: str, value: float) -> bool:
    return math.isfinite(value) and not name.startswith(("val_loss", "no_ema/"))


def _is_left_out(metric: str, scores: Mapping[str, float]) -> bool:
    """With no detection, COCO's and LVIS's evaluators give NaN for boxes, and nothing else."""
    if not (found := re.fullmatch(r"(.*/)?(?:bbox|segm|keypoints)/(AP.*)", metric)):
        return False
    boxes, name = f"{found[1] or ''}bbox/", found[2]
    return math.isnan(scores.get(f"{boxes}AP", 0)) and (name[:3] == "AP-" or boxes + name in scores)


def protect_best_files(hooks: Iterable[Any], checkpointer: RunCheckpointer) -> None:
    """On the main rank: keep each `BestCheckpointer` from replacing better weights.

    Its file may be of a later evaluation than the checkpoint that its state came from.
    """
    choices: dict[Path, tuple[str, str]] = {}
    for hook in hooks:
        if isinstance(hook, BestCheckpoint):
            path, metric, mode = hook.path, hook.metric, hook.mode
        elif metric := d2compat.metric_of(hook) or "":
            path, mode = d2compat.best_file_of(hook)
            if scored := _scored(path, metric, checkpointer):
                hook.best_metric, hook.best_iter = scored
        else:
            continue
        if (other := choices.setdefault(path.resolve(), (metric, mode))) != (metric, mode):
            raise ConfigError(
                f"Two hooks would write {path}, one by the {other[1]} of {other[0]} and one by the "
                f"{mode} of {metric}. Give the BestCheckpointer another file_prefix."
            )


def with_another_test(hooks: Iterable[Any], checkpointer: RunCheckpointer, now: Tests) -> list[Any]:
    """The keepers of best weights whose best score cannot be compared with one from `now`."""
    before, plan = checkpointer.progress.tests, checkpointer.takeover.plan

    def has_changed(metric: str) -> bool:
        (_, old), (_, new) = test_of(metric, before), test_of(metric, now)
        if not before:  # a release before 0.4.0 stored none
            return plan.has_other_test_settings
        return bool(old and new and old["id"] != new["id"])

    metrics = (
        (h, h.metric if isinstance(h, BestCheckpoint) else d2compat.metric_of(h)) for h in hooks
    )
    return [hook for hook, metric in metrics if metric and has_changed(metric)]


def forget_the_best(keepers: Iterable[Any], checkpointer: RunCheckpointer) -> None:
    """Have them start again, once their files are copied to previous-N/."""
    for hook in keepers:
        if isinstance(hook, BestCheckpoint):
            hook.forget()
        else:
            hook.best_metric = hook.best_iter = None
        path = hook.path if isinstance(hook, BestCheckpoint) else d2compat.best_file_of(hook)[0]
        if comm.is_main_process() and path.exists():
            checkpointer.folder.keep_a_copy(path)


def _scored(
    path: Path, metric: str, checkpointer: RunCheckpointer
) -> tuple[float, int] | tuple[()]:
    """What an earlier attempt's weights in `path` scored, and when. Empty if that is not known."""
    with contextlib.suppress(Exception):  # there is no file, or another hook wrote it
        is_fresh = checkpointer.takeover.plan.mode is Mode.FRESH
        if is_fresh or not checkpointer.folder.is_of_this_run(path):
            return ()
        contents = retrying(path, lambda: load_checkpoint(path, mmap=True))
        iteration, state = contents["iteration"], RunState.take_from(contents, path)
        kept = contents.get("trainer", {}).get("hooks", {}).get(BestCheckpoint.__qualname__, {})
        if (kept.get("metric"), kept.get("best_at")) == (metric, iteration):
            return kept["best"], iteration
        score = state.progress.scores.get(iteration, {}).get(metric) if state else None
        if score is None:
            score = dict(read_curves(path.parent)[metric])[iteration]
        return (score, iteration) if math.isfinite(score) else ()
    return ()
