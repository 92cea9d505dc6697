"""d2dist's hooks, as one list. `checkpoint/hook_order.py` places users' hooks among them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, TensorboardXWriter

from d2dist import rng
from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.hooks.attempt_log import Progress
from d2dist.hooks.data_checks import DataChecks
from d2dist.hooks.evaluation import EvalHook
from d2dist.hooks.metrics_file import MetricsFile
from d2dist.hooks.order import Stage
from d2dist.hooks.preemption import Preemption
from d2dist.hooks.saving import PeriodicCheckpointer
from d2dist.hooks.stalls import Stalls
from d2dist.hooks.useful_share import UsefulShare
from d2dist.hooks.writers import Console, Epochs, Writers
from d2dist.preemption.stopper import Stopper

Hook = TypeVar("Hook")


class Hooks(contextlib.ExitStack, list):
    """A list of hooks. Leaving its `with` block removes their signal handlers and threads."""

    def find(self, kind: type[Hook]) -> Hook:
        """The last of that class."""
        return next(hook for hook in reversed(self) if isinstance(hook, kind))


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
    """d2dist's hooks and the usual writers. Register them on every rank.

    Args:
        writers: beside metrics.json's. By default, the console's and TensorBoard's.
        optimize_jit: let TorchScript optimise, at the price of an exact resume. By default it
            does on CUDA, unless torch's deterministic mode is on.
        saving: for `PeriodicCheckpointer`: `period`, and optionally `max_to_keep`.
    """
    hooks, saver = Hooks(), PeriodicCheckpointer(checkpointer, **saving)
    preemption = hooks.enter_context(Preemption(saver, stopper))
    evaluation, checks = EvalHook(eval_period, evaluate, preemption), DataChecks(checkpointer)
    early = late = progress = None
    if comm.is_main_process():
        metrics, progress = MetricsFile(checkpointer), Progress(evaluation, preemption)
        if writers is None:
            writers = [Console(max_iter), TensorboardXWriter(checkpointer.save_dir)]
            hooks.callback(_close_quietly, writers[-1])
        early = Writers([metrics], log_period, checkpointer, Stage.BEFORE_EVALUATION)
        late = Writers([metrics, *writers], log_period, checkpointer, Stage.WRITING)
    jit = None if optimize_jit else _PlainTorchScript(always=optimize_jit is not None)
    hooks.extend([saver, jit, progress, checks.sender, UsefulShare(log_period), checks, Epochs()])
    hooks.extend([early, evaluation, late, Stalls(preemption), preemption])
    return hooks


def _close_quietly(writer: EventWriter) -> None:
    with contextlib.suppress(OSError):
        writer.close()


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
