"""The train step of `d2dist train`, of `DefaultTrainer` and of users' own scripts."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from detectron2.engine import SimpleTrainer
from detectron2.utils import comm
from torch.nn.parallel import DistributedDataParallel

from d2dist import compat, d2compat
from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.errors import DataEnded, NonFiniteLoss, first_few
from d2dist.loader.passes import MicroBatches, Pass
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.shapes import padding_of
from d2dist.settings import StepSettings
from d2dist.speedups.registry import Speedups
from d2dist.training import tuning
from d2dist.training.micro_batch_size import (
    cut,
    explain_lack_of_memory,
    require_runnable,
    without_empty_means,
)
from d2dist.training.reduction import SplitReduction

logger = logging.getLogger(__name__)

Losses = dict[str, torch.Tensor]


class Trainer(SimpleTrainer):
    """detectron2's `SimpleTrainer`, or with `amp` its `AMPTrainer`, in parts to override.

    A step calls `prepare_model` and `next_batch`. Then `backward` calls `run_pass` for each
    micro-batch, which calls `compute_losses`. The step logs the losses, and calls `update`.

    Args:
        precision: under `amp`, `torch.float16` or `torch.bfloat16`.
        micro_batch_size: the images in one pass. With m, a step computes what detectron2 does on
            total_batch_size / m GPUs. "auto" splits a planned loader's steps where that is faster.
        speedups: the names of the faster ways to run a pass that are to be used, or "auto".
        trial: whether the first step times what is "auto". "auto" does on a GPU, in a long run.
    """

    precision = torch.float16
    active_speedups = Speedups()
    logs_after_the_update = False  # while the step boundary reads and logs the losses
    step_losses: Losses | None = None  # the latest step's
    _image_names: Sequence[Any] = ()  # and its images'
    _prepared_for: Any = None  # the loader
    _reduction: SplitReduction | None = None
    _chosen_speedups: Sequence[str] | None = None  # by a trial or the user, which a resume keeps
    _batch_length: int | None = None  # of an unplanned loader

    def __init__(
        self,
        model: Any,
        data_loader: Iterable,
        optimizer: Any,
        *,
        amp: bool = False,
        precision: torch.dtype | None = None,
        micro_batch_size: int | str = "auto",
        speedups: Sequence[str] | str = "auto",
        trial: bool | str = "auto",
    ) -> None:
        super().__init__(model, data_loader, optimizer)
        self.amp, self.precision = amp, precision or self.precision
        self._step = StepSettings.checked(
            micro_batch_size=micro_batch_size, speedups=speedups, trial=trial
        )
        self._taken_early: list[Any] = []  # an unplanned loader's first batch, after a trial
        if isinstance(data_loader, PlannedLoader):
            require_runnable(self._step.size, model, data_loader)
        self._update_checks: list[Callable[[Trainer], None]] = []
        self._padding = padding_of(model)
        self._device = "cuda" if any(each.is_cuda for each in model.parameters()) else "cpu"
        self.grad_scaler = compat.grad_scaler(self._device, amp and self.precision == torch.float16)

    def run_step(self) -> None:
        if not self.model.training:
            raise RuntimeError("The model was left in eval mode. Call model.train() after its use.")
        self.prepare_model()
        start = time.perf_counter()
        batch = self.next_batch()
        data_time = time.perf_counter() - start
        self._image_names, losses = _names_in(batch), self.backward(batch)
        if not self._checks_after_the_update:
            self.read_losses(losses := {name: loss.detach().cpu() for name, loss in losses.items()})
        self.step_losses = losses
        d2compat.end_backward(self, losses, data_time)
        for check in self._update_checks:
            check(self)
        self.update()

    def check_before_each_update(self, check: Callable[["Trainer"], None]) -> None:
        self._update_checks.append(check)

    def prepare_model(self) -> None:
        """Decide how the model runs its passes: once for a loader, after any resume has loaded."""
        if self._prepared_for is not self.data_loader:
            self._prepared_for, self._batch_length = self.data_loader, None
            self.active_speedups, self._chosen_speedups = tuning.settle(
                self, self._step, self._chosen_speedups, self._peek
            )

    def next_batch(self) -> Any:
        """This rank's part of the next step, in micro-batches if the step is split."""
        if self._taken_early:
            return self._taken_early.pop()
        try:
            batch, size = next(d2compat.batches_of(self)), self._step.size
        except StopIteration:
            raise DataEnded(
                f"The training data ended at iteration {self.iter}. Make the stream or sampler "
                f"repeat endlessly, or lower train.max_iter."
            ) from None
        if not size or isinstance(self.data_loader, PlannedLoader) or type(batch) is MicroBatches:
            return batch
        if self._batch_length is None:
            self._batch_length = max(on_all_ranks(lambda: isinstance(batch, list) and len(batch)))
        return cut(batch, size, self._batch_length)

    def compute_losses(self, batch: Any) -> Losses:
        """The forward pass. The sum of these is minimised."""
        losses = self.model(batch)
        return {"total_loss": losses} if isinstance(losses, torch.Tensor) else losses

    def backward(self, batch: Any, *, accumulate: bool = False) -> Losses:
        """Compute the gradients, or with `accumulate` add to them. Returns the losses to log."""
        passes = batch.passes() if isinstance(batch, MicroBatches) else [(batch, 1.0)]
        logged: Losses = {}
        for number, (part, weight) in enumerate(passes, 1):
            one = Pass(part, weight, self._padding, is_whole=len(passes) == 1)
            with self._reducing(number, len(passes)):
                losses = self.run_pass(one, accumulate or number > 1)
            if one.is_whole and weight == 1:
                return {name: loss.detach() for name, loss in losses.items()}
            for name, loss in losses.items():
                logged[name] = logged.get(name, 0) + weight * loss.detach().double()
        return logged

    def run_pass(self, one: Pass, accumulate: bool) -> Losses:
        """Run one forward and one backward pass. Returns its losses, unweighted."""
        autocast = torch.autocast(self._device, self.precision) if self.amp else nullcontext()
        try:
            with self.active_speedups.during_pass(one.inputs) as inputs:
                with self._gradients_aside(keep=accumulate), autocast:
                    losses = self.compute_losses(inputs)
                if not one.is_whole:
                    losses = without_empty_means(losses, one.inputs, self.model)
                total: Any = sum(losses.values())
                total = total if one.weight == 1 else one.weight * total
                if one.is_whole or getattr(total, "requires_grad", False):
                    self.grad_scaler.scale(total).backward()
        except torch.cuda.OutOfMemoryError as error:
            if shape := one.padded_shape:
                logger.error("A pass of {} images, padded to {} x {}, does not fit.".format(*shape))
            explain_lack_of_memory(error, one.inputs, self.data_loader)
            raise
        return losses

    def update(self) -> None:
        """Apply the gradients. Under AMP they are still scaled."""
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()

    def read_losses(self, losses: Losses) -> dict[str, float]:
        """This rank's losses as numbers, in one wait for the GPU. Raises if one is not finite."""
        if gpu := next((loss.device for loss in losses.values() if loss.is_cuda), None):
            flat = [loss.detach().reshape(1).to(gpu) for loss in losses.values()]
            losses = dict(zip(losses, torch.cat(flat).cpu(), strict=True))
        values = {name: loss.item() for name, loss in losses.items()}
        bad = [f"{name} is {value}" for name, value in values.items() if not math.isfinite(value)]
        if not bad:
            return values
        images = f" Its images: {first_few(self._image_names, 64)}." if self._image_names else ""
        advice = "Check their annotations, or lower the learning rate."
        if not all(each.isfinite().all() for each in self.model.parameters()):
            if self._checks_after_the_update:
                advice += " If they are sound, the step before may have spoilt the weights."
            else:
                advice = "The weights were not finite either, so look at the step before."
        raise NonFiniteLoss(
            f"Loss became infinite or NaN at iteration={self.iter} on rank {comm.get_rank()}: "
            f"{', '.join(bad)}.{images} {advice}"
        )

    def state_dict(self) -> dict[str, Any]:
        scaler = self.grad_scaler.state_dict()  # which is empty while it is disabled
        state = super().state_dict() | ({"grad_scaler": scaler} if scaler else {})
        chosen = self._chosen_speedups
        return state if chosen is None else state | {"speedups": list(chosen)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict.get("grad_scaler"):
            self.grad_scaler.load_state_dict(state_dict["grad_scaler"])
        self._chosen_speedups = state_dict.get("speedups")

    @property
    def _checks_after_the_update(self) -> bool:
        """On the CPU, reading the losses costs no wait, so a NaN is kept from the weights."""
        return self.logs_after_the_update and self._device == "cuda"

    def _peek(self) -> Any:
        self._taken_early = [self.next_batch()]
        return self._taken_early[0]

    def _reducing(self, number: int, passes: int) -> AbstractContextManager:
        if not isinstance(self.model, DistributedDataParallel) or passes == 1:
            waits = number < passes and compat.can_skip_reduction(self.model)  # as FSDP can
            return self.model.no_sync() if waits else nullcontext()
        if self._reduction is None or self._reduction.ddp is not self.model:
            self._reduction = SplitReduction(self.model)
        return self._reduction.during_pass(is_last=number == passes)

    @contextmanager
    def _gradients_aside(self, keep: bool) -> Iterator[None]:
        """Hide the step's gradients from a forward pass, which may make or zero its own."""
        groups = self.optimizer.param_groups if keep else []
        kept = [(each, each.grad) for group in groups for each in group["params"]]
        for each, _ in kept:
            each.grad = None
        yield
        for each, gradient in kept:
            each.grad = gradient
        if not keep:
            self.optimizer.zero_grad()


def _names_in(batch: Any) -> list[Any]:
    samples = [s for s in batch if isinstance(s, Mapping)] if isinstance(batch, list) else []
    return [sample.get("file_name", sample.get("image_id", "unnamed")) for sample in samples]
