"""Carries a step's losses in the step's message, where stock gathers them before the update."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage

from d2dist import d2compat
from d2dist.compat import patched
from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.distributed.step_message import Messages
from d2dist.training.trainer import Losses, Trainer


class LossLog(contextlib.ExitStack):
    """Logs for a `Trainer` until it is closed, unless that logs or steps in a way of its own.

    Every rank must make one. The message has a place for each loss that any rank has had so far.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._stepper = stepper = d2compat.stepper_of(trainer)
        self._held: tuple[Losses, float] | None = None  # the losses, and the wait for data
        self._own: dict[str, float] = {}
        self._names: list[str] = []  # the same on all ranks
        is_plain = isinstance(stepper, Trainer) and d2compat.logs_as_stock_does(trainer, Trainer)
        if all(on_all_ranks(lambda: is_plain)):
            self.enter_context(d2compat.logging_through(stepper, self._hold))
            self.enter_context(patched(stepper, logs_after_the_update=True))

    def report(self) -> dict[str, float]:
        """This rank's fields for the step's message. Waits for the GPU, and raises on a NaN."""
        if self._held is None:
            return {}
        (losses, data_time), self._held = self._held, None
        self._own = self._stepper.read_losses(losses)
        known = {f"loss {name}": self._own.get(name, 0) for name in self._names}
        has_new_names = not self._own.keys() <= set(self._names)
        return {"data_time": data_time, "new_losses": has_new_names, **known}

    def log(self, ranks: Messages) -> None:
        """Put the step's mean losses into the storage, as stock would have."""
        if "data_time" not in ranks:
            return
        if ranks["new_losses"].any():
            by_rank = on_all_ranks(lambda: self._own)
            self._names = sorted(set(self._names).union(*by_rank))
            ranks |= {f"loss {n}": np.array([own.get(n, 0) for own in by_rank]) for n in self._own}
        d2compat.log_own_data_time(self._stepper, float(ranks["data_time"][comm.get_rank()]))
        if comm.is_main_process():
            columns = np.array([ranks[f"loss {name}"] for name in self._own])
            means = dict(zip(self._own, columns.mean(axis=1).tolist(), strict=True))
            totals = {"data_time": ranks["data_time"].max(), "total_loss": sum(means.values())}
            get_event_storage().put_scalars(**totals | (means if len(means) > 1 else {}))

    def _hold(
        self, log: Callable, losses: Losses, data_time: float, *args: Any, **kwargs: Any
    ) -> None:
        if losses is self._stepper.step_losses:
            self._held = losses, data_time
        else:  # a hook's own, such as a validation loss
            log(losses, data_time, *args, **kwargs)
