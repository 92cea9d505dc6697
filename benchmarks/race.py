"""Trainers that take turns on one model, so that a noisy machine affects them all."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from detectron2.utils import comm


class Contestant:
    """A trainer at a learning rate of 0. Its first step, which holds any trial, is timed apart."""

    def __init__(self, kind: Any, model: Any, loader: Any) -> None:
        self.trainer = kind(model, loader, torch.optim.SGD(model.parameters(), 0.0, momentum=0.9))
        self.seconds = self.pixels = 0.0
        self.run(1)
        self.first_step_s, self.seconds, self.pixels = self.seconds, 0.0, 0.0

    @property
    def megapixels_per_s(self) -> float:
        """Real pixels, of all ranks. They count and not steps, since steps differ in size."""
        return sum(comm.all_gather(self.pixels)) / self.seconds / 1e6

    @property
    def choices(self) -> dict[str, Any]:
        size = self.trainer.data_loader.split.size
        return {"micro_batch_size": size, "speedups": list(self.trainer.active_speedups)}

    def run(self, steps: int) -> None:
        with self.trainer.model.register_forward_pre_hook(self._count):
            start = _clock()
            for _ in range(steps):
                self.trainer.run_step()
            self.seconds += _clock() - start

    def _count(self, _: Any, inputs: tuple) -> None:
        self.pixels += sum(each["image"][0].numel() for each in inputs[0])


def race(contestants: Mapping[str, Contestant], turns: int, steps_a_turn: int = 1) -> None:
    for turn in range(turns):
        for each in list(contestants.values())[:: -1 if turn % 2 else 1]:
            each.run(steps_a_turn)


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
