"""Runs a trainer's passes outside its training, for a trial or `doctor`, and leaves no trace."""

import contextlib
import copy
import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from detectron2.utils.events import get_event_storage
from torch import nn

from d2dist import compat, d2compat, rng
from d2dist.distributed import world
from d2dist.model_state import scratch_pass
from d2dist.speedups import gradients
from d2dist.speedups.registry import Speedups
from d2dist.training.ddp import bare

_TRAINERS_LOGGER = logging.getLogger("d2dist.training.trainer")
_LOSS_SCALE = 128.0  # float16 overflows at a new scaler's 65,536
# A sum in float32 strays by several roundings, and cuDNN's Winograd and FFT convolutions by more.
_CPU_NUDGE, _GPU_NUDGE, _TF32_EPS = 1e-6, 1e-5, 2**-10
_CHANGEABLE: Any = nn.Module, torch.Tensor, list, dict, deque
_OF_ANY_TRAINER = "model", "data_loader", "active_speedups"


class StandIn(contextlib.ExitStack):
    """A copy of a trainer, whose model runs without DDP and without other ranks.

    Until it is closed, the model holds aliases of its parameters. These share the weights' memory,
    but not the gradients, nor the hooks by which DDP would count the passes.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self.model = bare(trainer.model)
        self.fatal_error: Exception | None = None  # of a pass that has spoilt the GPU for good
        aliases = {id(each): _alias(each) for each in self.model.parameters()}
        self._aliases = list(aliases.values())
        self._trained = [each for each in self._aliases if each.requires_grad]
        # What a subclass holds, such as a teacher or a queue, which its passes may change.
        own = (v for k, v in vars(trainer).items() if k not in _OF_ANY_TRAINER)
        self._held = [each for each in own if isinstance(each, _CHANGEABLE)]
        modules = nn.ModuleList([self.model, *(m for m in self._held if isinstance(m, nn.Module))])
        self._weights = [(p, p.detach().to("cpu", copy=True)) for p in modules.parameters()]
        self._on_gpu = any(each.is_cuda for each in self._aliases)
        self._trainer = twin = copy.copy(trainer)
        twin.model, twin.optimizer = self.model, torch.optim.SGD(self._aliases, lr=0)
        d2compat.replace_batches(twin, iter(()))
        for name in [name for name, each in vars(twin).items() if isinstance(each, Iterator)]:
            setattr(twin, name, iter(_refuse_a_batch, None))
        device, scales = "cuda" if self._on_gpu else "cpu", trainer.grad_scaler.is_enabled()
        twin.grad_scaler = compat.grad_scaler(device, scales, init_scale=_LOSS_SCALE)
        with contextlib.ExitStack() as undo:
            undo.callback(twin.optimizer.zero_grad)
            undo.callback(self._restore_weights)
            for held in map(compat.parameters_in, self.model.modules()):
                undo.callback(held.update, held.copy())
                held.update({name: aliases[id(p)] for name, p in held.items() if p is not None})
            undo.callback(self._state_like(trainer.optimizer, aliases).clear)
            self._restore_weights()
            self.push(undo.pop_all())

    @property
    def is_rough(self) -> bool:
        """Whether the passes compute in less than float32."""
        return self._rounding() > _GPU_NUDGE

    def run(
        self, batch: Any, speedups: Speedups, *, is_nudged: bool = False, in_float32: bool = False
    ) -> tuple[float, gradients.Gradients]:
        """The seconds that the passes of `batch` take, and a sample of their gradients."""
        batch, trainer = copy.deepcopy(batch), self._trainer
        with contextlib.ExitStack() as undo:
            undo.enter_context(world.alone())
            # A pass that does not fit is a finding here, and no error.
            undo.enter_context(compat.patched(_TRAINERS_LOGGER, disabled=True))
            undo.enter_context(compat.patched(trainer, active_speedups=speedups))
            if in_float32:
                undo.enter_context(compat.patched(trainer, amp=False))
                undo.enter_context(compat.without_tf32())
            if is_nudged:
                undo.callback(self._restore_weights)
                self._nudge_weights()
            # One iteration on, since what a model does every so often is due in a run's first.
            trainer.storage = undo.enter_context(
                scratch_pass(self.model, *self._held, iteration=_iteration() + 1, parameters=False)
            )
            if self._on_gpu:
                torch.cuda.reset_peak_memory_stats()
            start = self._clock()
            try:
                trainer.backward(batch)
                return self._clock() - start, gradients.sample(self._trained)
            except Exception as error:
                self.fatal_error = None if self._is_sound() else error
                raise

    def headroom(self) -> float:
        """The factor by which the memory of the latest pass could grow, and still fit the GPU."""
        if not self._on_gpu:
            return math.inf
        held = torch.cuda.memory_allocated()
        free = torch.cuda.mem_get_info()[0] + max(0, torch.cuda.memory_reserved() - held)
        return free / max(1, torch.cuda.max_memory_allocated() - held)

    def _is_sound(self) -> bool:
        try:
            self._clock()
        except RuntimeError:
            return False
        return True

    def _state_like(self, optimizer: Any, aliases: dict[int, Any]) -> dict:
        """Make the gradients and the state that `optimizer` will have, for the memory's sake."""
        for each in self._trained:
            each.grad = torch.zeros_like(each)
        try:
            with world.alone(), rng.seeded(0):
                if not optimizer.state:
                    twin = copy.deepcopy(optimizer, dict(aliases))
                    twin.step()
                    return twin.state
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception:
            pass  # an optimizer of another kind cannot be copied or stepped so, and is left out
        return {}

    def _rounding(self) -> float:
        """About how much one rounding changes a number, as the passes compute now."""
        if self._trainer.amp:
            return torch.finfo(self._trainer.precision).eps
        if not self._on_gpu:
            return _CPU_NUDGE
        return _TF32_EPS if compat.uses_tf32() else _GPU_NUDGE

    def _nudge_weights(self) -> None:
        with rng.seeded(1):
            for each in (each.data for each in self._aliases if each.is_floating_point()):
                most = max(self._rounding(), torch.finfo(each.dtype).eps)
                each.mul_(torch.empty_like(each).uniform_(1 - most, 1 + most))

    def _restore_weights(self) -> None:
        for parameter, weight in self._weights:
            parameter.data.copy_(weight)

    def _clock(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


def _refuse_a_batch() -> None:
    raise RuntimeError("its pass takes data of its own, which could not be put back")


def _alias(parameter: nn.Parameter) -> nn.Parameter:
    alias = nn.Parameter(parameter.data, parameter.requires_grad)
    vars(alias).update(vars(parameter))
    return alias


def _iteration() -> int:
    try:
        return get_event_storage().iter
    except AssertionError:  # outside a training
        return 0
