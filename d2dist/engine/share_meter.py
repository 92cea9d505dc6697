"""Measures the useful share of the batches that the model really gets, from any loader."""

import logging
from typing import Any

import numpy as np
from detectron2.engine import HookBase
from detectron2.utils import comm

from d2dist.batching.cost import paid_pixels, real_pixels
from d2dist.engine.shapes import delivered_shape, padding_of

logger = logging.getLogger(__name__)


class UsefulShare(HookBase):
    """Logs `useful_share`, since this start, every `period` steps. Register it on every rank."""

    def __init__(self, period: int = 20) -> None:
        self._period = period
        self._steps: list[tuple[int, int]] = []  # real and padded pixels, since the last report
        self._real = self._paid = 0

    def before_train(self) -> None:
        self._padding = padding_of(self.trainer.model)
        self._watching = self.trainer.model.register_forward_pre_hook(self._see)

    def before_step(self) -> None:
        self._steps.append((0, 0))

    def after_step(self) -> None:
        done = self.trainer.iter + 1
        if done % self._period and done != self.trainer.max_iter:
            return
        ranks, self._steps = comm.gather(self._steps), []
        if comm.is_main_process():
            real, padded = np.array(ranks).T
            self._real += int(real.sum())
            self._paid += paid_pixels(padded)
        if self._paid:
            share = self._real / self._paid
            self.trainer.storage.put_scalar("useful_share", share, smoothing_hint=False)
            logger.info(f"useful_share: {share:.3f}")

    def after_train(self) -> None:
        if hasattr(self, "_watching"):
            self._watching.remove()

    def _see(self, model: Any, inputs: tuple) -> None:
        batch = inputs[0] if inputs and isinstance(inputs[0], list | tuple) else ()
        shapes = [delivered_shape(sample) for sample in batch]
        if model.training and self._steps and shapes and all(shapes):
            array, (real, padded) = np.array(shapes), self._steps[-1]
            self._steps[-1] = (
                real + int(real_pixels(array)),
                padded + int(self._padding.pixels(array)),
            )
