"""`train.model_ema`, which detrex's configs set and detectron2 lacks."""

import copy
import itertools
from typing import Any

import torch
from detectron2.engine import CallbackHook
from torch import nn


class MovingAverage(nn.Module):
    """An exponential moving average of a model's weights. Its state is detrex's `ema_state`."""

    def __init__(self, model: nn.Module, decay: float, device: str | None = None) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).requires_grad_(False).to(device or None)
        self.was_loaded = False
        self.hook = CallbackHook(
            before_train=lambda _: self.was_loaded or self._blend(model, 0.0),
            after_step=lambda _: self._blend(model, decay),
        )
        self.hook.before_evaluation = True

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return {name: each.detach() for name, each in _tensors(self.model).items()}

    def load_state_dict(self, state_dict: Any, *_: Any, **__: Any) -> Any:
        self.was_loaded = True
        return self.model.load_state_dict(state_dict, strict=False)

    @torch.no_grad()
    def _blend(self, source: nn.Module, decay: float) -> None:
        olds, news = [], []
        for old, new in zip(_tensors(self.model).values(), _tensors(source).values(), strict=True):
            if decay and old.is_floating_point():
                olds.append(old)
                news.append(new.to(old.device))
            else:
                old.copy_(new)
        if olds:
            torch._foreach_lerp_(olds, news, 1 - decay)


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))
