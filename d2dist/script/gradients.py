"""Saves the gradients of a script that adds them up over several iterations."""

import contextlib
from collections.abc import Mapping

import torch
from detectron2.engine import HookBase

from d2dist import compat


class PendingGradients(HookBase, contextlib.ExitStack):
    """Its state is this rank's gradients, after an iteration in which no optimizer has stepped."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._parameters, self._has_stepped = dict(model.named_parameters()), False
        self.enter_context(compat.before_optimizer_steps(self._note_a_step))

    def before_step(self) -> None:
        self._has_stepped = False

    def state_dict(self) -> dict[str, torch.Tensor]:
        pending = () if self._has_stepped else self._parameters.items()
        return {name: parameter.grad for name, parameter in pending if parameter.grad is not None}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        for name in state.keys() & self._parameters.keys():
            self._parameters[name].grad = state[name].to(self._parameters[name].device, copy=True)

    def _note_a_step(self) -> None:
        self._has_stepped = True
