"""Measures the useful share of the batches that the model really gets, from any loader."""

import logging
import math
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage

from d2dist.compat import NotCopied
from d2dist.distributed.step_message import Messages, exchange
from d2dist.loader.passes import DummyPass, image_shapes
from d2dist.loader.shapes import padding_of

logger = logging.getLogger(__name__)

NO_PIXELS = {"real_pixels": 0, "padded_pixels": 0, "largest_pass": 0}


class UsefulShare(HookBase):
    """Logs this attempt's `useful_share` every `period` steps. Register it on every rank."""

    def __init__(self, period: int = 20) -> None:
        self.pixels = dict(NO_PIXELS)  # this rank's in the current step
        self.images_in_a_pass: int | None = None  # the most so far
        self.messages: Messages | None = None  # all ranks' pixels, if a step boundary has sent them
        self._period = period
        self._all_real = self._all_paid = 0

    def before_train(self) -> None:
        self._padding = padding_of(self.trainer.model)
        self._watching = self.trainer.model.register_forward_pre_hook(NotCopied(self._see))

    def before_step(self) -> None:
        self.pixels, self.messages = dict(NO_PIXELS), None

    def after_train(self) -> None:
        if hasattr(self, "_watching"):
            self._watching.remove()

    def after_step(self) -> None:
        ranks = self.messages or exchange(**self.pixels)
        self._all_real += sum(ranks["real_pixels"].tolist())
        self._all_paid += max(padded := ranks["padded_pixels"].tolist()) * len(padded)
        done = self.trainer.iter + 1
        is_due = done % self._period == 0 or done == self.trainer.max_iter
        if is_due and self._all_paid and comm.is_main_process():
            share = self._all_real / self._all_paid
            self.trainer.storage.put_scalar("useful_share", share, smoothing_hint=False)
            logger.info(f"useful_share: {share:.3f}")

    def _see(self, model: Any, inputs: tuple) -> None:
        # A trial and the validation loss run their passes under a storage of their own.
        is_step = model.training and get_event_storage() is self.trainer.storage
        if is_step and inputs and (shapes := image_shapes(inputs[0])):
            self.images_in_a_pass = max(len(shapes), self.images_in_a_pass or 0)
            pixels, padded = self.pixels, math.prod(self._padding.batch_shape(shapes))
            if not isinstance(inputs[0], DummyPass):
                pixels["real_pixels"] += sum(map(math.prod, shapes))
            pixels["padded_pixels"] += padded
            pixels["largest_pass"] = max(padded, pixels["largest_pass"])
