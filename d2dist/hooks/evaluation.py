"""The hooks that evaluate, and that keep the best weights."""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from detectron2.engine import HookBase, PeriodicWriter
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm

from d2dist import d2compat, rng
from d2dist.compat import load_checkpoint
from d2dist.distributed import world
from d2dist.distributed.shared_errors import on_all_ranks, on_main_rank
from d2dist.errors import ConfigError, StoppedEarly, did_you_mean
from d2dist.hooks import order as hook_order
from d2dist.hooks.order import Stage
from d2dist.hooks.preemption import Preemption
from d2dist.hooks.saving import PeriodicCheckpointer
from d2dist.hooks.stalls import data_has_failed

logger = logging.getLogger(__name__)


class EvalHook(HookBase):
    """detectron2's `EvalHook`, for runs that get stopped.

    An evaluation that was cut short is run after the resume, and so are the hooks that follow it.
    None is run on the way out of a stop or an error. Ranks wait for the main rank's evaluator for
    as long as `eval_timeout` allows.

    Attributes:
        pending_scalars: those of a step whose evaluation is still to come. They are saved, but not
            through `state_dict`, which stock would hand to its own `EvalHook`.
        seconds: spent evaluating since this start.
        save_as_before: on the main rank, saves the step as it was before its evaluation.
    """

    stage = Stage.EVALUATION

    def __init__(self, period: int, evaluate: Callable[[], Any], preemption: Preemption) -> None:
        self._period = period
        self._evaluate = evaluate
        self._preemption = preemption
        self._checkpointer = preemption.saver.checkpointer
        self.pending_scalars: dict[str, list] = {}
        self.seconds = 0.0
        self.save_as_before: Callable[[], None] = lambda: None

    def before_train(self) -> None:
        for iteration, scores in self._checkpointer.scores.items():
            self._put(iteration, scores)
        for name, (value, iteration, is_smoothed) in self.pending_scalars.items():
            self._put(iteration, {name: value}, is_smoothed)
        self._checkpointer.restored_scalars = dict(self.trainer.storage.latest())
        self._preemption.saver.once_all_hooks_have_begun(self._catch_up)

    def after_step(self) -> None:
        if not self._is_due(self.trainer.iter):
            return
        saver, storage = self._preemption.saver, self.trainer.storage
        self.pending_scalars = {
            name: [value, iteration, storage.smoothing_hints()[name]]
            for name, (value, iteration) in storage.latest().items()
            if iteration > self._checkpointer.evaluated_at
        }
        if data_has_failed(self.trainer.iter):  # its resume will evaluate
            saver.save_for_good()
            return
        saver.save_if_due()  # first, in case the evaluation fails
        self._run(self.trainer.iter)
        only_writers = all(isinstance(hook, PeriodicWriter) for hook in self._later_hooks())
        if not all(on_all_ranks(lambda: only_writers)):  # a hook may be on one rank alone
            saver.save_again()

    def after_train(self) -> None:
        if sys.exc_info()[0] is None:  # this is called from a `finally`
            trainer = self.trainer
            trainer.iter = trainer.storage.iter = max(trainer.max_iter, trainer.start_iter)
            self._run(trainer.iter)

    def is_unfinished(self, iteration: int) -> bool:
        return self._is_due(iteration) and self._checkpointer.evaluated_at < iteration

    def _is_due(self, iteration: int) -> bool:
        done = iteration + 1
        return self._period > 0 and done % self._period == 0 and 0 < done < self.trainer.max_iter

    def _later_hooks(self) -> list[HookBase]:
        return hook_order.after_evaluation(self.trainer)

    def _catch_up(self) -> None:
        trainer, last = self.trainer, self.trainer.start_iter - 1
        if not self.is_unfinished(last):
            self.pending_scalars = {}
            return
        logger.info(f"The evaluation after iteration {last} may be unfinished. It runs now.")
        trainer.iter = trainer.storage.iter = last
        self._run(last)
        for hook in self._later_hooks():
            try:
                hook.after_step()
            except (AttributeError, KeyError, TypeError) as error:
                if not d2compat.acts_before_a_step(hook):
                    raise
                logger.warning(
                    f"{type(hook).__name__} misses iteration {last}, since it needs what its "
                    f"before_step left ({error!r}). Have its state_dict hold that."
                )
        trainer.iter = trainer.storage.iter = trainer.start_iter

    def _run(self, iteration: int) -> None:
        with self._preemption.while_no_step_runs() as self.save_as_before:
            start = time.perf_counter()
            with world.evaluating(), rng.preserved():
                results = self._evaluate()
            self.seconds += time.perf_counter() - start
        scores = {name: float(v) for name, v in flatten_results_dict(results or {}).items()}
        self._put(iteration, scores)
        self._checkpointer.scores[iteration] = scores
        self._checkpointer.evaluated_at, self.pending_scalars = iteration, {}

    def _put(self, iteration: int, scores: Mapping[str, float], is_smoothed: bool = False) -> None:
        storage = self.trainer.storage
        now, storage.iter = storage.iter, iteration
        storage.put_scalars(**scores, smoothing_hint=is_smoothed)
        storage.iter = now


class BestCheckpoint(HookBase):
    """`train.best_checkpoint`: writes model_best.pth. Register it and `early_stop` on every rank.

    Args:
        patience: end the run after this many evaluations in a row that were no better.
    """

    stage = Stage.READING_SCORES

    def __init__(
        self,
        evaluation: EvalHook,
        saver: PeriodicCheckpointer,
        metric: str,
        mode: str,
        patience: int | None,
    ) -> None:
        self.metric, self.mode, self._patience = metric, mode, patience or math.inf
        self._evaluation, self._checkpointer = evaluation, saver.checkpointer
        self._best: float | None = None
        self._best_at: int | None = None
        self._since = 0  # evaluations
        self._in_file: float | None = None  # an earlier attempt's
        self.early_stop = _EarlyStop(self, saver)

    @property
    def reason_to_stop(self) -> str | None:
        if self._since < self._patience:
            return None
        return (
            f"{self.metric} has not improved in {self._since} evaluation{'s' * (self._since > 1)}, "
            f"from {self._best} at iteration {self._best_at}"
        )

    def before_train(self) -> None:
        """The file may be of a later evaluation than any checkpoint, such as a run's last."""
        path = self._checkpointer.folder.path / "model_best.pth"
        if comm.is_main_process() and self._checkpointer.continues and path.exists():
            with contextlib.suppress(Exception):  # another hook wrote it, or it is damaged
                hooks = load_checkpoint(path, mmap=True)["trainer"]["hooks"]
                state = hooks[type(self).__qualname__]
                self._in_file = state["best"] if self._is_comparable(state) else None

    def after_step(self) -> None:
        if self._checkpointer.evaluated_at == self.trainer.iter:
            self._judge()

    def after_train(self) -> None:
        if sys.exc_info()[0] is None:
            self._judge()

    def state_dict(self) -> dict[str, Any]:
        progress = {"best": self._best, "best_at": self._best_at, "since": self._since}
        return {"metric": self.metric, "mode": self.mode, **progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._is_comparable(state):
            self._best, self._best_at, self._since = state["best"], state["best_at"], state["since"]

    def _is_comparable(self, state: Mapping[str, Any]) -> bool:
        return (state["metric"], state["mode"]) == (self.metric, self.mode)

    def _judge(self) -> None:
        score, sign = on_main_rank(self._score), 1 if self.mode == "max" else -1
        if not math.isfinite(score) or (
            self._best is not None and sign * (score - self._best) <= 0
        ):
            self._since += 1
            return
        self._best, self._best_at, self._since = score, self.trainer.iter, 0

        def save() -> None:
            if self._in_file is None or sign * (score - self._in_file) >= 0:
                logger.info(f"{self.metric} is {score:.5g}, the best so far.")
                self._checkpointer.save("model_best")

        on_main_rank(save)

    def _score(self) -> float:
        latest = self.trainer.storage.latest()
        if self.metric in latest:
            return latest[self.metric][0]
        self._evaluation.save_as_before()
        names = list(self._checkpointer.scores[self.trainer.iter])
        raise ConfigError(
            f"train.best_checkpoint.metric={self.metric!r} is not among the evaluation's metrics: "
            f"{', '.join(names) or 'it gave none'}.{did_you_mean(self.metric, names)} The run is "
            f"saved, so correct that and add --resume."
        )


class _EarlyStop(HookBase):
    stage = Stage.ENDING

    def __init__(self, best: BestCheckpoint, saver: PeriodicCheckpointer) -> None:
        self._best, self._saver = best, saver

    def before_step(self) -> None:
        if self._best.reason_to_stop:  # since the checkpoint that this run has resumed
            self.trainer.iter = self.trainer.storage.iter = self.trainer.iter - 1
            self.after_step()

    def after_step(self) -> None:
        if reason := self._best.reason_to_stop:
            logger.info(f"Stopping early, after iteration {self.trainer.iter}: {reason}.")
            self._saver.save_final()
            raise StoppedEarly(reason)
