"""The train step of `d2dist train`, of `DefaultTrainer` and of users' own scripts."""

import contextlib
import time
from collections.abc import Iterable
from typing import Any

import torch
from detectron2.engine import SimpleTrainer

from d2dist import compat, d2compat

Losses = dict[str, torch.Tensor]


class Trainer(SimpleTrainer):
    """detectron2's `SimpleTrainer`, or with `amp` its `AMPTrainer`, in parts to override.

    A step calls `backward`, which calls `compute_losses`. It logs the losses, and calls `update`.
    """

    precision = torch.float16

    def __init__(self, model: Any, data_loader: Iterable, optimizer: Any, *, amp: bool = False):
        super().__init__(model, data_loader, optimizer)
        self.amp = amp
        self._device = "cuda" if any(each.is_cuda for each in model.parameters()) else "cpu"
        self.grad_scaler = compat.grad_scaler(self._device, enabled=amp)

    def run_step(self) -> None:
        if not self.model.training:
            raise RuntimeError("The model was left in eval mode. Call model.train() after its use.")
        start = time.perf_counter()
        batch = next(d2compat.batches_of(self))
        data_time = time.perf_counter() - start
        d2compat.end_backward(self, self.backward(batch), data_time)
        self.update()

    def compute_losses(self, batch: Any) -> Losses:
        """The forward pass. The sum of these is minimised."""
        losses = self.model(batch)
        return {"total_loss": losses} if isinstance(losses, torch.Tensor) else losses

    def backward(self, batch: Any, *, accumulate: bool = False) -> Losses:
        """Compute the gradients, or with `accumulate` add to them. Returns the losses to log."""
        with torch.autocast(self._device, self.precision) if self.amp else contextlib.nullcontext():
            losses = self.compute_losses(batch)
        if not accumulate:  # only now, as in stock: a forward pass may leave gradients of its own
            self.optimizer.zero_grad()
        self.grad_scaler.scale(sum(losses.values())).backward()
        return losses

    def update(self) -> None:
        """Apply the gradients. Under AMP they are still scaled."""
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()

    def state_dict(self) -> dict[str, Any]:
        scaler = {"grad_scaler": self.grad_scaler.state_dict()} if self.amp else {}
        return super().state_dict() | scaler

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict.get("grad_scaler"):
            self.grad_scaler.load_state_dict(state_dict["grad_scaler"])
