"""DistributedDataParallel that follows the model's device, and resumes to the same bits."""

import logging
from typing import Any

import torch
from detectron2.utils import comm
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from d2dist.compat import broadcast_buffers_allowed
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
    if fixed_buckets is None:
        fixed_buckets = can_resume_exactly(model)
    # Two ranks have only one order to add in, and find_unused_parameters never rearranges.
    if fixed_buckets and comm.get_world_size() > 2 and not ddp.find_unused_parameters:
        _fix_buckets(ddp)
    return ddp


def bare(model: nn.Module) -> nn.Module:
    """The model inside DDP."""
    return model.module if isinstance(model, DistributedDataParallel) else model


class _SumOfAll(nn.Module):
    """A dummy model, whose gradients become ready from the last parameter to the first."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, _: object) -> Any:
        return sum(each.sum().abs() * 0 for each in self.model.parameters() if each.requires_grad)


def _fix_buckets(ddp: DistributedDataParallel) -> None:
    """Spend DDP's first step on a dummy model.

    DDP rearranges its buckets after its first step, and a gradient's place in a bucket decides
    the order in which ranks add it up. So a resumed run's first step would round differently.
    """
    model = ddp.module
    if ddp.static_graph or any(getattr(each, "sparse", False) is True for each in model.modules()):
        logger.warning(
            "With static_graph or sparse gradients, a resumed run may differ from an "
            "uninterrupted one in its last bits."
        )
        return
    ddp.module = _SumOfAll(model)
    try:
        with torch.enable_grad():
            ddp(None).backward()
    finally:
        ddp.module = model
    model.zero_grad(set_to_none=True)
