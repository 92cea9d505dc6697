"""All of d2dist's hooks, in the order that they need."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.engine.hooks import PeriodicWriter
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, EventWriter, TensorboardXWriter

from d2dist import rng
from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.checkpoint.periodic import PeriodicCheckpointer
from d2dist.preemption.hook import Preemption
from d2dist.preemption.stopper import Stopper
from d2dist.training.evaluation import EvalHook
from d2dist.training.metrics import MetricsFile
from d2dist.training.useful_share import UsefulShare


class Hooks(list, contextlib.AbstractContextManager):
    """A list of hooks. Leaving its `with` block removes their signal handlers and threads."""

    def __init__(self) -> None:
        self.undo = contextlib.ExitStack()

    def __exit__(self, *_: object) -> None:
        self.undo.close()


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
    preemption = hooks.undo.enter_context(Preemption(saver, stopper))
    early = late = None
    if comm.is_main_process():
        metrics = MetricsFile(checkpointer)
        # Before a save, so that a kill after it loses no line, and again after an evaluation.
        early = PeriodicWriter([metrics], log_period)
        if writers is None:
            writers = [CommonMetricPrinter(max_iter), TensorboardXWriter(checkpointer.save_dir)]
            hooks.undo.callback(writers[-1].close)
        late = PeriodicWriter([*writers, metrics], log_period)
    evaluation = EvalHook(eval_period, evaluate, preemption)
    jit = None if optimize_jit else _PlainTorchScript(always=optimize_jit is not None)
    hooks.extend([jit, UsefulShare(log_period), early, saver, evaluation, late, preemption])
    return hooks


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
