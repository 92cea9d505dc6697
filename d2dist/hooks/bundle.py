"""`training_hooks`: all of d2dist's hooks and the usual writers, as one list."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, TensorboardXWriter

from d2dist import rng
from d2dist.checkpoint.checkpointer import RunCheckpointer
from d2dist.hooks.evaluation import EvalHook
from d2dist.hooks.periodic import PeriodicCheckpointer
from d2dist.hooks.preemption import Preemption
from d2dist.hooks.useful_share import UsefulShare
from d2dist.hooks.writers import Console, Epochs, Writers
from d2dist.preemption.stopper import Stopper

Hook = TypeVar("Hook")


class Hooks(contextlib.ExitStack, list):
    """A list of hooks. Leaving its `with` block ends their signal handlers, threads and lock."""

    def find(self, kind: type[Hook]) -> Hook:
        return next(hook for hook in self if isinstance(hook, kind))


def training_hooks(
    checkpointer: RunCheckpointer,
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
        writers: those beside metrics.json's. By default, the console's and TensorBoard's.
        optimize_jit: let TorchScript optimise, at the price of an exact resume. By default it
            does on CUDA, unless torch's deterministic mode is on.
        saving: for `PeriodicCheckpointer`: `period`, and optionally `max_to_keep` and
            `save_every_s`.
    """
    hooks, saver = Hooks(), PeriodicCheckpointer(checkpointer, **saving)
    hooks.callback(checkpointer.folder.release)
    preemption = hooks.enter_context(Preemption(saver, stopper))
    hooks += [saver, preemption, UsefulShare(log_period), Epochs()]
    if not optimize_jit:
        hooks.append(_PlainTorchScript(always=optimize_jit is not None))
    hooks.append(EvalHook(eval_period, evaluate, preemption))
    if comm.is_main_process():
        if writers is None:
            writers = [Console(max_iter), TensorboardXWriter(checkpointer.save_dir)]
            hooks.callback(_close_quietly, writers[-1])
        hooks.append(Writers(writers, log_period, checkpointer))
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
