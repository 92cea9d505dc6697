"""The process groups that d2dist uses beside the default one."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from d2dist import compat
from d2dist.distributed import identity


@dataclass
class World:
    """The groups that `launch` made. All but `local` are gloo's, and hold all ranks."""

    local: Any  # this node's ranks
    cpu: Any  # for detectron2's `comm`
    # For d2dist. detectron2's main branch may use `cpu` from a thread, and collectives that two
    # threads make on one group can pair up wrongly.
    own: Any
    evaluation: Any  # replaces `cpu` and `own` in an evaluation, and waits for `eval_timeout`
    store: Any  # torch's store, kept alive because one rank hosts it until all have left
    timeout: timedelta
    eval_timeout: timedelta
    evaluator: threading.Thread | None = None  # the thread that is inside `evaluating`, if any

    def cpu_group(self) -> Any:
        return self.evaluation if self.is_evaluating() else self.cpu

    def is_evaluating(self) -> bool:
        # Another thread's collective may have begun before the evaluation on some ranks only.
        return self.evaluator is threading.current_thread()

    def release_groups(self) -> None:
        """Drop the groups, so that gloo's sockets close and no rank waits for one that has left."""
        self.local = self.cpu = self.own = self.evaluation = None


current: World | None = None

# d2dist's own group where `launch` did not make the groups, keyed by the default group.
_own_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_lone_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def own_group() -> Any:
    """The gloo group that only d2dist uses, or None for a lone rank. Every rank must call this."""
    if current is not None:
        return current.evaluation if current.is_evaluating() else current.own
    if not identity.is_distributed():
        return None
    if dist.group.WORLD not in _own_groups:
        _own_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _own_groups[dist.group.WORLD]


def alone() -> contextlib.AbstractContextManager:
    """Inside, this rank is rank 0 of 1, so no collective waits."""
    if not identity.is_distributed():
        return contextlib.nullcontext()
    if dist.group.WORLD not in _lone_groups:
        own = dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
        _lone_groups[dist.group.WORLD] = own
    return compat.acting_alone(_lone_groups[dist.group.WORLD])


@contextlib.contextmanager
def evaluating() -> Iterator[None]:
    """Collectives inside wait for `eval_timeout`, since the main rank may evaluate for hours.

    That includes those between one evaluator and the next, and a barrier at the end.
    """
    with contextlib.ExitStack() as stack:
        if current is not None and current.evaluator is None:
            limits = current.eval_timeout, current.timeout
            stack.enter_context(compat.default_group_timeout(*limits, current.evaluation))
            stack.enter_context(compat.patched(current, evaluator=threading.current_thread()))
        yield
        if identity.is_distributed():
            dist.barrier(own_group())
