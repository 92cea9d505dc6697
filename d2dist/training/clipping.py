"""`train.clip_grad`, which detrex's configs set and detectron2 lacks."""

from typing import Any

import torch
from torch import nn


def clip_gradients(optimizer: torch.optim.Optimizer, max_norm: float, **options: Any) -> None:
    """Clip the gradients' total norm before each step. `options` are `clip_grad_norm_`'s."""

    def clip(*_: Any) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        # Under AMP, a fused optimizer is handed gradients that are still scaled. The scale is on
        # the GPU, so scaling max_norm by it would wait for the backward pass.
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            for each in parameters:
                if each.grad is not None:
                    each.grad.div_(scale)
            vars(optimizer)["grad_scale"] = None
        nn.utils.clip_grad_norm_(parameters, max_norm, **options)

    optimizer.register_step_pre_hook(clip)
