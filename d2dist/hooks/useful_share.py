"""Measures the useful share of the batches that the model really gets, from any loader."""

import logging
from functools import partial
from typing import Any

import numpy as np
from detectron2.engine import HookBase
from detectron2.utils import comm

from d2dist.batching.cost import paid_pixels, real_pixels
from d2dist.distributed.step_message import messages
from d2dist.loader.passes import DummyPass
from d2dist.loader.shapes import image_shape, padding_of

logger = logging.getLogger(__name__)


class _NotCopied(partial):
    """A forward pre-hook that a copy or a pickle of the model has as one that does nothing."""

    def __reduce__(self) -> tuple:
        return getattr, ({}, "get")  # (module, inputs) gives inputs, and unpickles without d2dist


class UsefulShare(HookBase):
    """Logs `useful_share`, since this start, every `period` steps. Register it on every rank."""

    def __init__(self, period: int = 20) -> None:
        self._period = period
        self._real = self._padded = 0  # this rank's pixels in this step
        self._all_real = self._all_paid = 0

    def before_train(self) -> None:
        messages.reset()
        self._padding = padding_of(self.trainer.model)
        self._watching = self.trainer.model.register_forward_pre_hook(_NotCopied(self._see))

    def before_step(self) -> None:
        self._real = self._padded = 0

    def after_step(self) -> None:
        done = self.trainer.iter + 1
        messages.outgoing["real_pixels"] = self._real
        messages.outgoing["padded_pixels"] = self._padded
        if done == self.trainer.max_iter:  # a stream's messages carry them a step late
            messages.exchange()
        messages.end_step(self.trainer.iter)
        for ranks in messages.read():
            self._all_real += int(ranks["real_pixels"].sum())
            self._all_paid += paid_pixels(ranks["padded_pixels"][None])
        due = done % self._period == 0 or done == self.trainer.max_iter
        if due and self._all_paid and comm.is_main_process():
            share = self._all_real / self._all_paid
            self.trainer.storage.put_scalar("useful_share", share, smoothing_hint=False)
            logger.info(f"useful_share: {share:.3f}")

    def after_train(self) -> None:
        if hasattr(self, "_watching"):
            self._watching.remove()

    def _see(self, model: Any, inputs: tuple) -> None:
        batch = inputs[0] if inputs and isinstance(inputs[0], list | tuple) else ()
        shapes = [image_shape(sample) for sample in batch]
        if model.training and shapes and all(shapes):
            self._real += 0 if isinstance(batch, DummyPass) else int(real_pixels(np.array(shapes)))
            self._padded += int(self._padding.pixels(np.array(shapes)))
