"""DistributedDataParallel that follows the model's device, and resumes to the same bits."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from detectron2.utils import comm
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from d2dist.compat import broadcast_buffers_allowed, patched
from d2dist.rng import can_resume_exactly

logger = logging.getLogger(__name__)


def create_ddp_model(
    model: nn.Module,
    *,
    fp16_compression: bool = False,
    fixed_buckets: bool | None = None,
    **kwargs: Any,
) -> nn.Module:
    """detectron2's `create_ddp_model`, but right on the CPU and where a task sees one GPU.

    Args:
        fixed_buckets: lay the gradient buckets out before the first step, for an exact resume.
            By default, on CUDA only in torch's deterministic mode.
        kwargs: for `DistributedDataParallel`.
    """
    if comm.get_world_size() == 1:
        return model
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) == 1 and (device := devices.pop()).type != "cpu":
        kwargs.setdefault("device_ids", [device])
    with broadcast_buffers_allowed():
        ddp = DistributedDataParallel(model, **kwargs)
    if fp16_compression:
        ddp.register_comm_hook(state=None, hook=fp16_compress_hook)
    fix_buckets(ddp, fixed_buckets)
    return ddp


def bare(model: nn.Module) -> nn.Module:
    """The model inside DDP."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def run_dummy_pass(ddp: DistributedDataParallel, loss: Callable[[], Any]) -> None:
    """Have DDP reduce the gradients, in a pass that calls `loss` in the place of the model."""
    with patched(ddp, module=_Dummy(ddp.module, loss)), torch.enable_grad():
        ddp.forward(None).backward()


class _Dummy(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[[], Any]) -> None:
        super().__init__()
        self.model, self._loss = model, loss

    def forward(self, _: object) -> torch.Tensor:
        return self._loss()


def fix_buckets(ddp: nn.Module, is_wanted: bool | None) -> None:
    """Spend DDP's first step on a dummy model, by default where a resume can be exact.

    DDP rearranges its buckets after its first step, and a gradient's place in a bucket decides
    the order in which ranks add it up. So a resumed run's first step would round differently.
    """
    # Two ranks have only one order to add in, and find_unused_parameters never rearranges.
    if not isinstance(ddp, DistributedDataParallel) or comm.get_world_size() <= 2:
        return
    model = ddp.module
    if ddp.find_unused_parameters or not (
        can_resume_exactly(model) if is_wanted is None else is_wanted
    ):
        return
    if ddp.static_graph or any(getattr(each, "sparse", False) is True for each in model.modules()):
        logger.warning(
            "With static_graph or sparse gradients, a resumed run may differ from an "
            "uninterrupted one in its last bits."
        )
        return
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # This sum's gradients become ready from the last parameter to the first.
    run_dummy_pass(ddp, lambda: sum(parameter.sum().abs() * 0 for parameter in trained))
    model.zero_grad(set_to_none=True)
