"""`channels_last`: give the backbone its images in the layout that tensor cores work in.

Convolutions hand their input's layout on, so the heads get it too. The weights keep theirs, as
DDP's buckets, the optimizer and checkpoints expect.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from detectron2.layers import DeformConv, ModulatedDeformConv
from torch import nn

from d2dist import compat
from d2dist.speedups.protocol import Speedup


class ChannelsLast(Speedup):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._convs = [each for each in model.modules() if isinstance(each, nn.Conv2d)]
        self._with_an_axis_of_1 = [each for each in self._convs if 1 in each.weight.shape[1:]]

    def suits(self) -> bool:
        has_backbone = isinstance(getattr(self.model, "backbone", None), nn.Module)
        # Their CUDA kernels write gradients in the usual layout, whatever the tensor's is.
        deforms = any(isinstance(m, DeformConv | ModulatedDeformConv) for m in self.model.modules())
        crashes = any(map(compat.crashes_in_channels_last, self._convs))
        return has_backbone and bool(self._convs) and not (deforms or crashes)

    @contextlib.contextmanager
    def during_pass(self, inputs: Any) -> Iterator[Any]:
        backbone = self.model.get_submodule("backbone")
        with contextlib.ExitStack() as undo:
            undo.push(backbone.register_forward_pre_hook(compat.NotCopied(_to_channels_last)))
            for weight in (each.weight for each in self._with_an_axis_of_1):
                if weight.requires_grad and weight.is_leaf and weight.is_contiguous():
                    undo.push(weight.register_hook(partial(_with_strides, weight.stride())))
            yield inputs


def _with_strides(strides: tuple[int, ...], gradient: torch.Tensor) -> torch.Tensor:
    """Autograd leaves the stride of an axis of 1 as it comes, but DDP and optimizers compare it."""
    return gradient.contiguous().as_strided(gradient.shape, strides)


def _to_channels_last(_: nn.Module, arguments: tuple) -> tuple:
    return tuple(
        each.contiguous(memory_format=torch.channels_last)
        if isinstance(each, torch.Tensor) and each.dim() == 4
        else each
        for each in arguments
    )
