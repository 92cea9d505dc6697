"""`sparse_rpn`: backpropagate through the RPN's convolution only where there is a gradient.

The RPN's loss samples 256 of an image's anchors, so the gradient is zero at nearly every position.
Stock's backward pass still convolves the whole of each feature map, twice.
"""

from typing import Any

import torch
from detectron2.layers import Conv2d
from detectron2.modeling.proposal_generator.rpn import StandardRPNHead
from torch import nn
from torch.nn.grad import conv2d_input, conv2d_weight

from d2dist.speedups.protocol import ClassSwap, Temporary

# On a smaller map, the dense backward pass costs less than finding the gradient's positions.
_FEWEST_POSITIONS = 4096
_LARGEST_SHARE = 0.1


class SparseRpn(ClassSwap):
    def __init__(self, model: nn.Module) -> None:
        heads = [each for each in model.modules() if isinstance(each, StandardRPNHead)]
        convs = [each for head in heads for each in head.modules() if _is_plain_3x3(each)]
        super().__init__(model, convs, _SparseConv2d)

    def needs_trial(self) -> bool:
        """A CPU's time follows the arithmetic. A GPU must also wait for the positions."""
        return not all(conv.weight.is_cpu for conv in self.modules)


class _SparseConv2d(Conv2d, Temporary):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel() < _FEWEST_POSITIONS * self.in_channels or not _is_plain_3x3(self):
            return super().forward(x)
        x = _Convolve.apply(x, self.weight, self.bias)
        return x if self.activation is None else self.activation(x)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        # Detached, or autocast would cache casts that have no gradient, and use them again.
        return torch.conv2d(x, weight.detach(), None if bias is None else bias.detach(), padding=1)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple:
        # Under AMP, the forward pass ran in the gradient's type. Autograd casts the results back.
        x, weight = (each.to(grad.dtype) for each in ctx.saved_tensors)
        used = (is_used := grad.any(dim=1)).nonzero()
        # A loss may sample no anchors, or differentiate this gradient again.
        if len(used) > _LARGEST_SHARE * is_used.numel() or torch.is_grad_enabled():
            of_x = conv2d_input(x.shape, weight, grad, padding=1)
            of_weight, of_bias = (
                conv2d_weight(x, weight.shape, grad, padding=1),
                grad.sum((0, 2, 3)),
            )
        else:
            of_x, of_weight, of_bias = _sparse_gradients(x, weight, grad, used)
        return of_x, of_weight, of_bias if ctx.needs_input_grad[2] else None


def _sparse_gradients(
    x: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor, used: torch.Tensor
) -> tuple:
    """The input's, the weight's and the bias's, if `grad` is zero except where `used` says."""
    images, channels, height, width = x.shape
    image, row, column = used[:, :, None, None].unbind(1)
    # Each used position saw a 3 x 3 patch of the input. Its part beyond the edge is padding.
    offsets = torch.arange(-1, 2, device=x.device)
    rows, columns = row + offsets[:, None], column + offsets
    patch = image, rows.clamp(0, height - 1), columns.clamp(0, width - 1)
    is_inside = ((patch[1] == rows) & (patch[2] == columns))[..., None]
    grads = grad.permute(0, 2, 3, 1)[image, row, column].flatten(1)
    patches = x.permute(0, 2, 3, 1)[patch] * is_inside

    of_weight = torch.einsum("po,phwi->oihw", grads, patches)
    of_patches = torch.einsum("po,oihw->phwi", grads, weight) * is_inside
    # Not `index_put_`, which on several CPU threads adds in an order that varies.
    of_x = x.new_zeros(images, height, width, channels)
    positions = (image * height + patch[1]) * width + patch[2]
    of_x.flatten(0, 2).index_add_(0, positions.flatten(), of_patches.flatten(0, 2))
    return torch.empty_like(x).copy_(of_x.permute(0, 3, 1, 2)), of_weight, grads.sum(0)


def _is_plain_3x3(conv: nn.Module) -> bool:
    if not isinstance(conv, Conv2d) or conv.norm is not None or conv.groups != 1:
        return False
    return conv.kernel_size == (3, 3) and conv.stride == conv.padding == conv.dilation == (1, 1)
