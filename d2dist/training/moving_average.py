"""`train.clip_grad` and `train.model_ema`, which detrex's configs set and detectron2 lacks."""

import copy
import itertools
from typing import Any

import torch
from detectron2.engine import HookBase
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


class MovingAverage(HookBase):
    """Keeps an exponential moving average of a model's weights, in a model of its own."""

    def __init__(self, model: nn.Module, decay: float, device: str | None = None) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False).to(device or None)
        self._source = model
        self._decay = decay
        self.saved = _SavedAverage(self.model)

    def before_train(self) -> None:
        if not self.saved.was_loaded:
            self._blend(0.0)

    def after_step(self) -> None:
        self._blend(self._decay)

    @torch.no_grad()
    def _blend(self, decay: float) -> None:
        olds, news = [], []
        pairs = zip(_tensors(self.model).values(), _tensors(self._source).values(), strict=True)
        for old, new in pairs:
            if decay and old.is_floating_point():
                olds.append(old)
                news.append(new.to(old.device))
            else:
                old.copy_(new)
        if olds:
            torch._foreach_lerp_(olds, news, 1 - decay)


class _SavedAverage(nn.Module):
    """The average as detrex stores it, under `ema_state`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.was_loaded = False

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return {name: each.detach() for name, each in _tensors(self.model).items()}

    def load_state_dict(self, state_dict: Any, *_: Any, **__: Any) -> Any:
        self.was_loaded = True
        return self.model.load_state_dict(state_dict, strict=False)


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))
