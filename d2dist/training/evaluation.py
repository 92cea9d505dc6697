"""The hook that evaluates. It goes on every rank."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from detectron2.engine import HookBase
from detectron2.evaluation.testing import flatten_results_dict

from d2dist import rng
from d2dist.distributed import world
from d2dist.preemption.hook import Preemption

logger = logging.getLogger(__name__)


class EvalHook(HookBase):
    """detectron2's `EvalHook`, for runs that get stopped.

    An evaluation that was cut short is run after the resume, and none is run on the way out of a
    stop or an error. Ranks wait for the main rank's evaluator for as long as `eval_timeout` allows.
    """

    def __init__(self, period: int, evaluate: Callable[[], Any], preemption: Preemption) -> None:
        self._period = period
        self._evaluate = evaluate
        self._preemption = preemption
        self._checkpointer = preemption.saver.checkpointer

    def before_train(self) -> None:
        last = self.trainer.start_iter - 1
        if last > self._checkpointer.evaluated_at and self._is_due(last):
            logger.info(f"The evaluation after iteration {last} may be unfinished. It runs now.")
            self._run(last)

    def after_step(self) -> None:
        if self._is_due(self.trainer.iter):
            self._run(self.trainer.iter)

    def after_train(self) -> None:
        if sys.exc_info()[0] is None:  # this is called from a `finally`
            self.trainer.storage.iter = max(self.trainer.max_iter, self.trainer.start_iter)
            self._run(self.trainer.storage.iter)

    def _is_due(self, iteration: int) -> bool:
        done = iteration + 1
        return self._period > 0 and done % self._period == 0 and done < self.trainer.max_iter

    def _run(self, iteration: int) -> None:
        with self._preemption.while_no_step_runs(), world.evaluating(), rng.preserved():
            results = self._evaluate()
        storage = self.trainer.storage
        now, storage.iter = storage.iter, iteration
        storage.put_scalars(**flatten_results_dict(results or {}), smoothing_hint=False)
        storage.iter = now
        self._checkpointer.evaluated_at = iteration
