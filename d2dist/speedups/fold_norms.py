"""`fold_norms`: scale a convolution's weight, where FrozenBN would scale its far larger output."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import nn

from d2dist import compat
from d2dist.speedups.protocol import ClassSwap, Temporary


class FoldNorms(ClassSwap):
    def __init__(self, model: nn.Module) -> None:
        convs = [m for m in model.modules() if type(m) is Conv2d and _is_frozen(m.norm)]
        super().__init__(model, convs, _FoldedConv2d)

    @contextlib.contextmanager
    def during_pass(self, inputs: Any) -> Iterator[Any]:
        folds = _Folds([conv.norm for conv in self.modules if _is_frozen(conv.norm)])
        with compat.patched(_FoldedConv2d, folds=folds), super().during_pass(inputs):
            yield inputs


class _Folds:
    """Each norm's scale and shift, computed for all norms at once in four operators.

    A result is used once and never kept, since a write through `.data` would leave no sign.
    """

    def __init__(self, norms: list[FrozenBatchNorm2d]) -> None:
        self._norms = norms
        self._ready: dict[nn.Module, tuple] = {}

    def take(self, norm: nn.Module) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The scale and shift of `norm`, or None if it must be called, as for a hook's sake."""
        if norm not in self._norms or compat.is_hooked(norm):
            return None
        if norm not in self._ready or self._ready[norm][0] != _versions(norm):
            self._compute()
        return self._ready.pop(norm)[1:]

    def _compute(self) -> None:
        norms = self._norms
        weights, biases, means, variances = zip(*map(_statistics, norms), strict=True)
        deviations = torch._foreach_sqrt(torch._foreach_add(variances, [n.eps for n in norms]))
        scales = torch._foreach_div(weights, deviations)
        shifts = torch._foreach_addcmul(biases, means, scales, -1)
        results = zip(map(_versions, norms), scales, shifts, strict=True)
        self._ready = dict(zip(norms, results, strict=True))


class _FoldedConv2d(Conv2d, Temporary):
    folds: ClassVar[_Folds] = _Folds([])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if (fold := self.folds.take(self.norm)) is None:
            return super().forward(x)
        scale, shift = fold
        bias = shift if self.bias is None else torch.addcmul(shift, self.bias, scale)
        weight = self.weight * scale.view(-1, 1, 1, 1)
        x = torch.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        return x if self.activation is None else self.activation(x)


def _is_frozen(norm: Any) -> bool:
    return type(norm) is FrozenBatchNorm2d and not compat.parameters_in(norm)


def _statistics(norm: nn.Module) -> list[Any]:
    buffers = compat.buffers_in(norm)  # ten times as quick as reading them as attributes
    return [buffers[name] for name in ("weight", "bias", "running_mean", "running_var")]


def _versions(norm: nn.Module) -> list[tuple[int, int]]:
    """Changes when a statistic is replaced or written to, as a module's hook may do in a pass."""
    return [(id(each), each._version) for each in _statistics(norm)]
