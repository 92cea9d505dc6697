"""The order of d2dist's hooks, and those that belong to no other feature."""

import contextlib
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.engine import HookBase, PeriodicWriter
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, EventWriter, TensorboardXWriter

from d2dist import rng
from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.checkpoint.periodic import PeriodicCheckpointer
from d2dist.checkpoint.storage import cannot_write
from d2dist.distributed import world
from d2dist.errors import CheckpointError, is_disk_full
from d2dist.preemption.hook import Preemption
from d2dist.preemption.stalls import Stalls, data_has_failed
from d2dist.preemption.stopper import Stopper
from d2dist.training.data_checks import DataChecks
from d2dist.training.metrics import MetricsFile
from d2dist.training.useful_share import UsefulShare

logger = logging.getLogger(__name__)


class Hooks(contextlib.ExitStack, list):
    """A list of hooks. Leaving its `with` block removes their signal handlers and threads."""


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
) -> Hooks:
    """d2dist's hooks and the usual writers. Register them last, on every rank.

    Args:
        writers: beside metrics.json's. By default, the console's and TensorBoard's.
        optimize_jit: let TorchScript optimise, at the price of an exact resume. By default it
            does on CUDA, unless torch's deterministic mode is on.
        saving: for `PeriodicCheckpointer`: `period`, and optionally `max_to_keep`.
    """
    hooks, saver = Hooks(), PeriodicCheckpointer(checkpointer, **saving)
    preemption = hooks.enter_context(Preemption(saver, stopper))
    early = late = None
    if comm.is_main_process():
        metrics = MetricsFile(checkpointer)
        # Before a save, so that a kill after it loses no line, and again after an evaluation.
        early = _Writers([metrics], log_period, checkpointer.folder.path)
        if writers is None:
            writers = [CommonMetricPrinter(max_iter), TensorboardXWriter(checkpointer.save_dir)]
            hooks.callback(_close_quietly, writers[-1])
        late = _Writers([metrics, *writers], log_period, checkpointer.folder.path)
    evaluation = EvalHook(eval_period, evaluate, preemption)
    jit = None if optimize_jit else _PlainTorchScript(always=optimize_jit is not None)
    checks = DataChecks(checkpointer)
    hooks.extend([jit, checks.sender, UsefulShare(log_period), checks])
    hooks.extend([early, saver, evaluation, late])
    hooks.extend([Stalls(preemption), preemption])
    return hooks


class _Writers(PeriodicWriter):
    """With one clear error on a full disk, which never takes the place of an earlier error."""

    def __init__(self, writers: list[EventWriter], period: int, folder: Path) -> None:
        super().__init__(writers, period)
        self._folder = folder

    def after_step(self) -> None:
        self._run(super().after_step)

    def after_train(self) -> None:
        has_failed = sys.exc_info()[0] is not None
        try:
            self._run(super().after_train)
        except CheckpointError:
            if not has_failed:
                raise

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise cannot_write(self._folder, error) from None


def _close_quietly(writer: EventWriter) -> None:
    with contextlib.suppress(OSError):
        writer.close()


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
        if self._is_due(self.trainer.iter) and not data_has_failed(self.trainer.iter):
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


class _PlainTorchScript(HookBase):
    """Runs scripted functions, such as RetinaNet's focal loss, as they are written.

    TorchScript otherwise rewrites a function after its first calls in a process. The result rounds
    differently, so a resumed run's first steps would not match an uninterrupted run's.
    """

    def __init__(self, always: bool) -> None:
        self._always, self._undo = always, contextlib.ExitStack()

    def before_train(self) -> None:
        if self._always or rng.can_resume_exactly(self.trainer.model):
            self._undo.enter_context(torch.jit.optimized_execution(False))

    def after_train(self) -> None:
        self._undo.close()
