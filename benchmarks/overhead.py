"""What d2dist's own work adds to a step in the training process, beside stock's loop and hooks.

Two real ranks each act as one of 8 or 64, with 2 images. The model only sleeps.
"""

import argparse
import gc
import logging
import statistics
import tempfile
import time
from typing import Any

import numpy as np
import torch
from detectron2.data import build_detection_train_loader
from detectron2.engine import CallbackHook, IterationTimer, SimpleTrainer
from detectron2.utils import comm
from workloads import SIZES_HELP, WIDE, PixelFreeMapper, as_dicts, read_sizes

import d2dist
from d2dist.distributed.step_message import exchange

STEPS, STEP_S = 150, 0.04


class Sleeping(torch.nn.Linear):
    size_divisibility = 32

    def __init__(self, seconds: float = STEP_S, losses: int = 1) -> None:
        super().__init__(1, 1)
        self._seconds, self._names = seconds, [f"loss_{n}" for n in range(losses)]

    def forward(self, _: Any) -> Any:
        time.sleep(self._seconds)
        return {name: self.weight.sum() + self.bias.sum() for name in self._names}


def step_ms(bare: Any, dicts: list[dict], ranks: int | None, workers: int) -> tuple[float, float]:
    """A median step's wall time and the main thread's CPU time. Without `ranks`, it is stock's."""
    gc.collect()  # which ends the workers of the loader before
    model = d2dist.create_ddp_model(bare)
    optimizer, stamps = torch.optim.SGD(model.parameters(), 0), []
    data: dict[str, Any] = {"mapper": PixelFreeMapper(WIDE), "num_workers": workers}
    hooks: Any = []
    with tempfile.TemporaryDirectory() as own_folder:
        if ranks is None:
            total = 2 * comm.get_world_size()
            loader = build_detection_train_loader(dicts, total_batch_size=total, **data)
            trainer = SimpleTrainer(model, loader, optimizer)
        else:
            data |= {"rank": comm.get_rank(), "world_size": ranks, "seed": 0}
            loader = d2dist.build_train_loader(dicts, total_batch_size=2 * ranks, **data)
            trainer, folder = d2dist.Trainer(model, loader, optimizer), comm.all_gather(own_folder)
            checkpointer = d2dist.Checkpointer(bare, folder[0], trainer=trainer)
            periods: Any = {"max_iter": STEPS, "eval_period": 0, "period": STEPS}
            hooks = d2dist.training_hooks(checkpointer, dict, writers=[], **periods)
        stamp = CallbackHook(
            before_step=lambda _: stamps.append((time.perf_counter(), time.thread_time()))
        )
        trainer.register_hooks([stamp, IterationTimer(), *hooks])
        trainer.train(0, STEPS)
        comm.synchronize()
    wall, cpu = 1000 * np.median(np.diff(stamps[20:], axis=0), axis=0)
    return wall, cpu


def message_ms() -> float:
    costs = []
    for _ in range(STEPS):
        time.sleep(0.005 * (1 + comm.get_rank()))
        start = time.perf_counter()
        exchange(stop_signal=0)
        costs.append(time.perf_counter() - start)
    # The rank that comes first waits for the other, as it would in the next step anyway.
    return 1000 * statistics.mean(map(min, *comm.all_gather(costs)))


def main(args: argparse.Namespace) -> None:
    logging.disable(logging.WARNING)
    dicts = as_dicts(read_sizes(args.sizes))
    rounds = [
        [step_ms(Sleeping(), dicts, ranks, args.workers) for ranks in (None, 8, 64)]
        for _ in range(3)
    ]
    stock, *ours = np.median(rounds, axis=0)
    print(f"stock: {stock[0]:.2f} ms a step, {stock[1]:.2f} ms of it on the main thread")
    for ranks, own in zip((8, 64), ours, strict=True):
        wall, cpu = own - stock
        ratio = own[0] / stock[0]
        print(
            f"{ranks} x 2: {wall:+.2f} ms a step ({ratio:.3f}x), {cpu:+.2f} ms on the main thread"
        )
    print(f"the step's message, of that: {message_ms():.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", help=SIZES_HELP)
    parser.add_argument("--workers", type=int, default=2, help="of each rank's loader")
    d2dist.launch(main, 2, args=(parser.parse_args(),), device="cpu", quiet_ranks=True)
