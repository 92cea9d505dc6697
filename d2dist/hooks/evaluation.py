"""The hook that evaluates during training."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from detectron2.engine import HookBase
from detectron2.evaluation.testing import flatten_results_dict

from d2dist import rng
from d2dist.distributed import world
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.evaluation.identity import describe_by_config
from d2dist.evaluation.scoring import Results
from d2dist.hooks.preemption import Preemption
from d2dist.output_dir.scores import Tests


class EvalHook(HookBase):
    """detectron2's `EvalHook`, for runs that get stopped. The step boundary runs it.

    An evaluation that was cut short is run after the resume, and so are the hooks that follow it.
    None is run on the way out of a stop or an error. Ranks wait for the main rank's evaluator for
    as long as `eval_timeout` allows.
    """

    def __init__(self, period: int, evaluate: Callable[[], Any], preemption: Preemption) -> None:
        self.preemption = preemption
        self.tests: Tests = {}  # those of the latest evaluation
        self.weights: str | None = None  # and a digest of what it scored
        self.seconds = 0.0  # spent evaluating, in this attempt
        self._period, self._evaluate = period, evaluate
        self._checkpointer = preemption.saver.checkpointer

    def before_train(self) -> None:
        """Put back into the event storage what hooks could have read there without the stop."""
        for iteration, scores in self._checkpointer.progress.scores.items():
            self._put(iteration, scores)
        for name, (value, iteration, is_smoothed) in self._checkpointer.progress.scalars.items():
            self._put(iteration, {name: value}, is_smoothed)

    def is_due(self, iteration: int) -> bool:
        """Whether an evaluation follows that step. The last step's comes when training ends."""
        done = iteration + 1
        return self._period > 0 and done % self._period == 0 and 0 < done < self.trainer.max_iter

    def is_unfinished(self, iteration: int) -> bool:
        return self.is_due(iteration) and self._checkpointer.progress.evaluated_at < iteration

    def evaluate(self) -> dict[str, float]:
        """Evaluate now, and log the scores, which only the main rank has."""
        start = time.perf_counter()
        with world.evaluating(), rng.preserved():
            results = self._evaluate()
        self.seconds += time.perf_counter() - start
        if isinstance(results, Results):
            self.tests, self.weights = results.tests, results.weights
        elif config := self._checkpointer.takeover.config:  # of a script, only that is known
            self.tests = {"": on_main_rank(lambda: describe_by_config(config))}
        scores = {name: float(v) for name, v in flatten_results_dict(results or {}).items()}
        self._put(self.trainer.iter, scores)
        return scores

    def _put(self, iteration: int, scores: Mapping[str, float], is_smoothed: bool = False) -> None:
        storage = self.trainer.storage
        now, storage.iter = storage.iter, iteration
        storage.put_scalars(**scores, smoothing_hint=is_smoothed)
        storage.iter = now
