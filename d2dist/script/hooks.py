"""Puts d2dist's saver, evaluation hooks and writers in the place of a script's stock ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

from detectron2 import engine
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, JSONWriter

from d2dist import d2compat
from d2dist.checkpoint.checkpointer import RunCheckpointer
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import require_even_split
from d2dist.hooks.bundle import training_hooks
from d2dist.hooks.evaluation import EvalHook
from d2dist.hooks.order import HookGroups
from d2dist.hooks.periodic import PeriodicCheckpointer
from d2dist.hooks.preemption import Preemption
from d2dist.hooks.writers import Console
from d2dist.loader.planned import PlannedLoader
from d2dist.script.gradients import PendingGradients
from d2dist.script.parts import Parts
from d2dist.script.scoring import score

_LOG_PERIOD = 20


def replace_hooks(parts: Parts, trainer: Any, checkpointer: RunCheckpointer) -> None:
    """Every rank must call this, and gets the saver that the main rank had."""
    hooks, settings, max_iter = d2compat.hooks_of(trainer), parts.settings, trainer.max_iter
    if parts.is_unchanged:
        _keep_their_order(hooks)
    loader = getattr(trainer, "data_loader", None)
    if isinstance(loader, PlannedLoader) and any(isinstance(h, engine.PreciseBN) for h in hooks):
        require_even_split(loader.sampling.batch_size, comm.get_world_size())  # it never splits
    saving = _take_savers(hooks, checkpointer)
    saving = on_main_rank(lambda: saving) or [{"period": max(1, max_iter)}]
    writers, log_period = _take_writers(hooks, max_iter)
    evaluations: list[tuple[int, Callable]] = [
        (d2compat.period_of(hook), partial(_evaluate, parts, hook, checkpointer))
        for hook in _take(hooks, engine.EvalHook)
    ]
    (eval_period, evaluate), *others = evaluations or [(0, dict)]
    own = training_hooks(
        checkpointer,
        evaluate,
        max_iter=max_iter,
        eval_period=eval_period,
        log_period=log_period,
        writers=writers,
        stopper=parts.stopper,
        optimize_jit=settings.resume.optimize_jit,
        save_every_s=settings.preemption.save_every_s,
        **saving[0],
    )
    preemption = parts.undo.enter_context(own).find(Preemption)
    preemption.stopper.settings = settings.preemption
    own += [EvalHook(period, function, preemption) for period, function in others]
    own += [PeriodicCheckpointer(checkpointer, **keys, save_every_s=None) for keys in saving[1:]]
    own.append(own.enter_context(PendingGradients(checkpointer.model)))
    trainer.register_hooks(own)


def _keep_their_order(hooks: list) -> None:
    """Have the hooks that the main rank has ahead of its evaluation still run ahead of it."""
    first = next((n for n, hook in enumerate(hooks) if type(hook) is engine.EvalHook), 0)
    ahead = [hook for hook in HookGroups.of(hooks[:first]).users if not d2compat.metric_of(hook)]
    names = on_main_rank(lambda: [type(hook).__qualname__ for hook in ahead])
    for hook in hooks:
        if (name := type(hook).__qualname__) in names:
            names.remove(name)
            hook.before_evaluation = getattr(hook, "before_evaluation", True)


def _take(hooks: list, kind: type, is_wanted: Callable[[Any], bool] = lambda _: True) -> list:
    """Remove the hooks of exactly that class. One of a subclass stays, as the script's own."""
    taken = [hook for hook in hooks if type(hook) is kind and is_wanted(hook)]
    hooks[:] = [hook for hook in hooks if hook not in taken]
    return taken


def _take_savers(hooks: list, checkpointer: RunCheckpointer) -> list[dict[str, Any]]:
    """The arguments of each."""
    savers = [hook for hook in hooks if isinstance(hook, engine.PeriodicCheckpointer)]
    savers = [hook for hook in savers if hook.checkpointer == checkpointer]
    names = "period", "max_to_keep", "file_prefix"
    saving = [{name: getattr(hook, name) for name in names} for hook in savers]
    for hook in savers:
        hook.max_to_keep = None  # a subclass's hook stays, and leaves the pruning to d2dist's
    _take(hooks, engine.PeriodicCheckpointer, lambda hook: hook in savers)
    return saving


def _take_writers(hooks: list, max_iter: int) -> tuple[list, int]:
    """The writers and the period of the first hook. No other writes metrics.json after this."""
    periodic = [hook for hook in hooks if isinstance(hook, engine.PeriodicWriter)]
    for writers in map(d2compat.writers_of, periodic):
        for writer in [writer for writer in writers if type(writer) is JSONWriter]:
            if d2compat.file_of(writer).name == "metrics.json":
                writers.remove(writer)
                writer.close()
    first = periodic[0] if periodic and comm.is_main_process() else None
    for hook in _take(hooks, engine.PeriodicWriter, lambda hook: hook is first):
        given = d2compat.writers_of(hook)
        writers = [Console(max_iter) if type(w) is CommonMetricPrinter else w for w in given]
        return writers, d2compat.period_of(hook)
    return [], _LOG_PERIOD


def _evaluate(parts: Parts, hook: Any, checkpointer: RunCheckpointer) -> Any:
    if hook.trainer.iter >= hook.trainer.max_iter and not d2compat.evaluates_at_the_end(hook):
        return None
    return score(parts, d2compat.evaluation_of(hook), checkpointer.model, {})
