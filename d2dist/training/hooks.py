"""The hooks that save, evaluate and stop. Unlike detectron2's, they go on every rank."""

import contextlib
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.engine.hooks import PeriodicWriter
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, EventWriter, TensorboardXWriter

from d2dist import rng, signals
from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.distributed.step_message import messages
from d2dist.distributed.together import on_main_rank
from d2dist.errors import require_int
from d2dist.launcher import lifecycle
from d2dist.preemption.stopper import Stopper, reason
from d2dist.settings import PreemptionSettings
from d2dist.training.metrics import MetricsFile
from d2dist.training.useful_share import UsefulShare

logger = logging.getLogger(__name__)


def training_hooks(
    checkpointer: Checkpointer,
    evaluate: Callable[[], Any],
    *,
    max_iter: int,
    eval_period: int,
    log_period: int = 20,
    writers: Sequence[EventWriter] | None = None,
    stopper: Stopper | None = None,
    optimize_jit: bool | None = None,
    **saving: Any,
) -> list[HookBase | None]:
    """d2dist's hooks and the usual writers, in the order that they need. Register them last.

    Args:
        writers: beside metrics.json's. By default, the console's and TensorBoard's.
        optimize_jit: let TorchScript optimise, at the price of an exact resume. By default it
            does on CUDA, unless torch's deterministic mode is on.
        saving: for `PeriodicCheckpointer`: `period`, and optionally `max_to_keep`.
    """
    saver = PeriodicCheckpointer(checkpointer, **saving)
    preemption = Preemption(saver, stopper)
    early = late = None
    if comm.is_main_process():
        metrics = MetricsFile(checkpointer)
        # Before a save, so that a kill after it loses no line, and again after an evaluation.
        early = PeriodicWriter([metrics], log_period)
        if writers is None:
            writers = [CommonMetricPrinter(max_iter), TensorboardXWriter(checkpointer.save_dir)]
        late = PeriodicWriter([*writers, metrics], log_period)
    evaluation = EvalHook(eval_period, evaluate, preemption)
    jit = None if optimize_jit else _PlainTorchScript(always=optimize_jit is not None)
    return [jit, UsefulShare(log_period), early, saver, evaluation, late, preemption]


class _PlainTorchScript(HookBase):
    """Runs scripted functions, such as RetinaNet's focal loss, as they are written.

    TorchScript otherwise rewrites a function after its first calls in a process. The result rounds
    differently, so a resumed run's first steps would not match an uninterrupted run's.
    """

    def __init__(self, always: bool) -> None:
        self._always = always
        self._stack = contextlib.ExitStack()

    def before_train(self) -> None:
        if self._always or rng.can_resume_exactly(self.trainer.model):
            self._stack.enter_context(torch.jit.optimized_execution(False))

    def after_train(self) -> None:
        self._stack.close()


class PeriodicCheckpointer(HookBase):
    """Saves every `period` steps and at the end. `max_to_keep` holds across restarts."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        period: int,
        max_to_keep: int | None = None,
        file_prefix: str = "model",
        max_iter: int | None = None,  # as in stock, the trainer's counts
    ) -> None:
        self.checkpointer = checkpointer
        self._period = require_int("train.checkpointer.period", int(period), 1)
        self._keep = None if max_to_keep is None else require_int("max_to_keep", max_to_keep, 1)
        self._prefix = file_prefix
        self._saved_at: int | None = None

    @property
    def name(self) -> str:
        return f"{self._prefix}_{self.trainer.iter:07d}"

    @property
    def has_unsaved_steps(self) -> bool:
        return self._stepped and self._saved_at != self.trainer.iter

    def before_train(self) -> None:
        self._stepped = False
        if (
            self.trainer.start_iter == self.trainer.max_iter > 0
        ):  # killed between the last two saves
            final = self.checkpointer.folder.path / f"{self._prefix}_final.pth"
            if not on_main_rank(
                lambda: final.name in self.checkpointer.folder.journal().checkpoints
            ):
                self.trainer.iter -= 1
                self.checkpointer.save_together(final.stem)
                self.trainer.iter += 1

    def after_step(self) -> None:
        self._stepped = True
        done = self.trainer.iter + 1
        if done % self._period == 0:
            self.save()
        if done >= self.trainer.max_iter:
            self.checkpointer.save_together(f"{self._prefix}_final")
            self._stepped = False

    def save(self) -> None:
        contents = self.checkpointer.snapshot()
        on_main_rank(lambda: self.write(contents))
        self._saved_at = self.trainer.iter

    def write(self, contents: dict[str, Any]) -> None:
        self.checkpointer.write(self.name, contents)
        if self._keep is not None:
            self.checkpointer.folder.prune(self._prefix, self._keep)


class Preemption(HookBase):
    """On a notice, or near the job's end, saves at the step's boundary and requeues. It goes last.

    It then raises `SystemExit` with status 75 on every rank.
    """

    def __init__(self, saver: PeriodicCheckpointer, stopper: Stopper | None = None) -> None:
        self.saver = saver
        self._listens_alone = stopper is None
        self._stopper = stopper or Stopper(saver.checkpointer.save_dir, PreemptionSettings())

    def before_train(self) -> None:
        messages.reset()

    def after_step(self) -> None:
        if self.trainer.iter + 1 < self.trainer.max_iter and self._stopper.is_due(
            self.trainer.iter
        ):
            logger.info(f"Stopping after iteration {self.trainer.iter}, on {reason()}.")
            self.saver.save()
            on_main_rank(self._stopper.settle_job)
            raise lifecycle.Stopped

    def after_train(self) -> None:
        if self._listens_alone and sys.exc_info()[0] is None:  # the script may have more to do
            signals.stop_listening()

    def while_no_step_runs(self) -> contextlib.AbstractContextManager:
        """A long stretch that a notice may cut short. Every rank must call this."""
        if not self.saver.has_unsaved_steps:
            return self._stopper.at_any_moment()
        # Taken now, since the ranks cannot talk then, and an evaluation may swap weights.
        contents = self.saver.checkpointer.snapshot(copy_weights=True)
        return self._stopper.at_any_moment(lambda: self.saver.write(contents))


class EvalHook(HookBase):
    """detectron2's `EvalHook`, for runs that get stopped.

    An evaluation that was cut short is run after the resume, and none is run on the way out of a
    stop or an error. Ranks wait for the main rank's scoring for as long as `eval_timeout` allows.
    """

    def __init__(self, period: int, evaluate: Callable[[], Any], preemption: Preemption) -> None:
        self._period = period
        self._evaluate = evaluate
        self._preemption = preemption
        self._checkpointer = preemption.saver.checkpointer

    def before_train(self) -> None:
        last = self.trainer.start_iter - 1
        if last > self._checkpointer.evaluated_at and self._is_due(last):
            logger.info(
                f"The evaluation after iteration {last} may not have ended, so it runs now."
            )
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
        with self._preemption.while_no_step_runs(), lifecycle.evaluating(), rng.preserved():
            results = self._evaluate()
        storage = self.trainer.storage
        now, storage.iter = storage.iter, iteration
        storage.put_scalars(**flatten_results_dict(results or {}), smoothing_hint=False)
        storage.iter = now
        self._checkpointer.evaluated_at = iteration
