"""Times a rank's forward and backward passes, without the time that it waits for other ranks."""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from d2dist import compat
from d2dist.training.ddp import bare

_WATCHED_PARAMETERS = 8


class PassTimer(contextlib.ExitStack):
    """Times the passes of `model` until it is closed. It never waits for a GPU.

    In a synchronous step, all ranks' clocks show the slowest rank's time. So a pass is timed from
    after DDP's broadcast of buffers to its last gradient, which comes before DDP waits for the
    all-reduce. The clock also stops during the model's own collectives, such as SyncBN's.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        trained = [each for each in model.parameters() if each.requires_grad]
        self._gpu = next((each.device for each in trained if each.is_cuda), None)
        self.first_pass_at: float | None = None  # by the host's clock, since the last `take`
        self._start: Any = None  # None between steps
        self._pending: list[tuple] = []  # spans that count once a gradient follows them
        self._spans: deque[tuple] = deque()
        # torch.compile would trace a hook or a wrapper inside the model.
        is_compiled = any(map(compat.is_compiled, model.modules()))
        entry = model if is_compiled else bare(model)
        self.enter_context(entry.register_forward_pre_hook(compat.NotCopied(self._begin_pass)))
        if not is_compiled:
            self.enter_context(compat.collectives_wrapped(self._untimed))
        # Which gradient comes last is not known, and a hook on each would slow the step.
        for each in trained[:: 1 + len(trained) // _WATCHED_PARAMETERS]:
            self.enter_context(each.register_hook(self._see_gradient))

    def take(self) -> float:
        """The seconds of the passes that the device has finished since the last call."""
        self._start, self.first_pass_at, seconds = None, None, 0.0
        while self._spans and (not self._gpu or self._spans[0][1].query()):
            start, end = self._spans.popleft()
            seconds += start.elapsed_time(end) / 1000 if self._gpu else end - start
        return seconds

    def _begin_pass(self, model: nn.Module, _: tuple) -> None:
        self._start, self._pending = self._now() if model.training else None, []
        self.first_pass_at = self.first_pass_at or time.perf_counter()

    def _see_gradient(self, _: torch.Tensor) -> None:
        if self._start is not None:
            self._spans.extend([*self._pending, (self._start, now := self._now())])
            self._start, self._pending = now, []

    def _untimed(self, collective: Callable, *args: Any, **kwargs: Any) -> Any:
        if compat.is_compiling() or self._start is None:
            return collective(*args, **kwargs)
        self._pending.append((self._start, self._now()))
        result = collective(*args, **kwargs)
        self._start = self._now()
        return result

    def _now(self) -> Any:
        if not self._gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record(torch.cuda.current_stream(self._gpu))
        return event
