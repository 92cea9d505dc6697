"""A config whose model and mapper only sleep, for as long as overrides tell each rank to.

With $PRETEND, a sleep only moves the clock on, by a hundred times as much.
"""

import os
import time

import numpy as np
import torch
import torch.distributed as dist
from detectron2.config import LazyCall as L
from detectron2.data import build_detection_train_loader
from detectron2.engine import HookBase
from detectron2.solver import get_default_optimizer_params
from detectron2.utils import comm
from fvcore.common.param_scheduler import LinearParamScheduler
from torch.distributed import all_reduce

_clock, _pretended = time.perf_counter, [0.0]
if "PRETEND" in os.environ:
    time.perf_counter = lambda: _clock() + _pretended[0]


def sleep(seconds):
    if "PRETEND" in os.environ:
        _pretended[0] += 100 * seconds
    else:
        time.sleep(seconds)


def own(by_rank):
    return by_rank[comm.get_rank() % len(by_rank)]


class Sleeping(torch.nn.Module):
    """`forward_s` is for an image of 32 x 32, and grows with the `power` of the pixels."""

    def __init__(self, forward_s, backward_s, collective, power):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("for_ddp_to_broadcast", torch.zeros(1))
        self.forward_s, self.backward_s = own(forward_s), own(backward_s)
        self.collective, self.power = collective, power

    def forward(self, batch):
        batch = batch["samples"] if isinstance(batch, dict) else batch
        sleep(self.forward_s * (sum(each["image"].numel() for each in batch) / 32**2) ** self.power)
        if self.collective:
            {"seen": dist.all_reduce, "unseen": all_reduce}[self.collective](torch.zeros(1))
        (loss := self.weight.square()).register_hook(lambda _: sleep(self.backward_s))
        return {"loss": loss}


class Mapper:
    def __init__(self, seconds, widths):
        self.seconds, self.widths = own(seconds), list(widths)

    def output_shape(self, height, width):
        return height, int(np.random.choice(self.widths))

    def __call__(self, record):
        sleep(self.seconds)
        return {**record, "image": torch.zeros(1, *self.output_shape(32, 32))}


class Pause(HookBase):
    def __init__(self, seconds):
        self.seconds = own(seconds)

    def after_step(self):
        sleep(self.seconds)


def records():
    return [{"height": 32, "width": 32}] * 40


as_a_dict = L(lambda: lambda samples: {"samples": samples})()  # a collate_fn
model = L(Sleeping)(forward_s=[0.025], backward_s=[0], collective=None, power=1)
optimizer = L(torch.optim.SGD)(params=L(get_default_optimizer_params)(), lr=0.01)
lr_multiplier = L(LinearParamScheduler)(start_value=1, end_value=1)
dataloader = dict(
    train=L(build_detection_train_loader)(
        dataset=L(records)(),
        mapper=L(Mapper)(seconds=[0], widths=[32]),
        total_batch_size=2,
        num_workers=1,
    )
)
train = dict(
    output_dir="out",
    max_iter=36,
    eval_period=0,
    log_period=20,
    checkpointer=dict(period=100),
    device="cpu",
    seed=0,
    hooks=[L(Pause)(seconds=[0])],
    ddp=dict(broadcast_buffers=True),
)
