"""The state of hooks that detectron2's trainer leaves out of a checkpoint.

That trainer stores only the main rank's `state_dict`, and only of the first hook of each class.
`BestCheckpointer` and `PreciseBN` have no `state_dict` at all.
"""

from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

import torch
from detectron2.engine import HookBase, hooks
from detectron2.utils import comm

from d2dist import d2compat, rng
from d2dist.checkpoint.plain_types import plain, unloadable_in
from d2dist.checkpoint.snapshot import plain_tensors
from d2dist.errors import ConfigError
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.unplanned import read_past

_LARGE_BYTES = 2**20


def large_tensors(trainer: Any) -> dict[str, list[torch.Tensor]]:
    """The tensors of hooks so large that a rank stores them only if they differ from rank 0's."""
    found = {key: list(plain_tensors(hook.state_dict())) for key, hook in _by_key(trainer)}
    return {key: own for key, own in found.items() if sum(t.nbytes for t in own) > _LARGE_BYTES}


def require_loadable(trainer: Any) -> None:
    """Refuse a hook whose state would make this run's checkpoints useless for a resume."""
    for _, hook in _by_key(trainer):
        name, state = type(hook).__qualname__, plain(hook.state_dict())
        if problem := unloadable_in(state):
            raise ConfigError(f"The state of the hook {name} holds {problem}")
        if state and not hasattr(hook, "load_state_dict"):
            raise ConfigError(f"The hook {name} has a state_dict. Give it a load_state_dict too.")


def capture(trainer: Any, as_on_main: Container[str] = ()) -> dict[str, Any]:
    """This rank's hooks' state by key, without those that `as_on_main` names."""
    states: dict[str, Any] = {}
    for key, hook in _by_key(trainer):
        if _is_stocks_best(hook):
            states[key] = {"best_metric": hook.best_metric, "best_iter": hook.best_iter}
        elif batches := batches_of(hook, trainer):
            states[key] = batches.state_dict()
        elif isinstance(hook, hooks.LRScheduler):
            continue
        elif comm.is_main_process():
            states[key] = None if key.endswith("#0") else hook.state_dict()
        elif key not in as_on_main:
            states[key] = hook.state_dict()
    return {key: state for key, state in states.items() if state}


def restore(trainer: Any, states: dict[str, Any]) -> None:
    for key, hook in _by_key(trainer):
        if key not in states:
            continue
        if _is_stocks_best(hook):
            vars(hook).update(states[key])
        else:
            (batches_of(hook, trainer) or hook).load_state_dict(states[key])


def batches_of(hook: HookBase, trainer: Any) -> "_Batches | None":
    """A `PreciseBN`'s iterator. The first call gives the hook one whose place can be saved."""
    if not isinstance(hook, hooks.PreciseBN):
        return None
    batches = d2compat.wrap_batches_of(hook, lambda own: _Batches(own, own is trainer.data_loader))
    return batches if isinstance(batches, _Batches) else None


def _is_stocks_best(hook: HookBase) -> bool:
    return isinstance(hook, hooks.BestCheckpointer) and not hasattr(hook, "load_state_dict")


def _by_key(trainer: Any) -> Iterator[tuple[str, Any]]:
    seen: Counter[str] = Counter()
    is_trainer = hasattr(trainer, "register_hooks")
    for hook in d2compat.hooks_of(trainer) if is_trainer else ():
        name = type(hook).__qualname__
        yield f"{name}#{seen[name]}", hook
        seen[name] += 1


class _Batches(Iterator):
    """A loader's batches, which depend on nothing but how many came before."""

    def __init__(self, loader: Any, is_the_trainers: bool) -> None:
        self._loader, self._taken = loader, 0
        self._has_own_seed = isinstance(loader, PlannedLoader) and not is_the_trainers
        self._open: Iterator | None = None
        self._random = rng.Private(comm.get_rank())

    def __next__(self) -> Any:
        if self._open is None and isinstance(self._loader, PlannedLoader):
            self._open = self._loader.unsplit_from(self._taken)
        with self._random:
            if self._open is None:
                self._open = read_past(self._loader, self._taken)
            batch = next(self._open)
        self._taken += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        loader = self._loader.state_dict() if self._has_own_seed else None
        return {"taken": self._taken, "loader": loader}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._taken, self._open = state["taken"], None
        if self._has_own_seed and state["loader"]:
            self._loader.seed_was_drawn = True
            self._loader.load_state_dict(state["loader"], allow_changes=True)
