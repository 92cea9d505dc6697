"""`channels_last`: give the backbone its images in the layout that tensor cores work in.

Convolutions hand their input's layout on, so the heads get it too. The weights keep theirs, as
DDP's buckets, the optimizer and checkpoints expect.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from d2dist import compat
from d2dist.speedups.protocol import Speedup


class ChannelsLast(Speedup):
    def suits(self) -> bool:
        has_backbone = isinstance(getattr(self.model, "backbone", None), nn.Module)
        convs = [each for each in self.model.modules() if isinstance(each, nn.Conv2d)]
        return has_backbone and bool(convs) and not any(map(compat.crashes_in_channels_last, convs))

    @contextlib.contextmanager
    def during_pass(self, inputs: Any) -> Iterator[Any]:
        backbone = self.model.get_submodule("backbone")
        with backbone.register_forward_pre_hook(compat.NotCopied(_to_channels_last)):
            yield inputs


def _to_channels_last(_: nn.Module, arguments: tuple) -> tuple:
    return tuple(
        each.contiguous(memory_format=torch.channels_last)
        if isinstance(each, torch.Tensor) and each.dim() == 4
        else each
        for each in arguments
    )
