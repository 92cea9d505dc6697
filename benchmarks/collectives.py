"""d2dist's collectives beside detectron2's, ignite's and MONAI's, on 2 gloo ranks."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import ignite.distributed as ignite
import torch
import torch.distributed as dist
from detectron2.utils import comm
from ignite.distributed.utils import all_gather_tensors_with_shapes
from monai.utils import evenly_divisible_all_gather

import d2dist


def compare(title: str, calls: dict[str, Callable[[], Any]], rounds: int, repeats: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):  # in turns, so that a noisy machine affects all
        for name, call in calls.items():
            dist.barrier()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            dist.barrier()
            times[name].append((time.perf_counter() - start) / repeats)
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(title)
    for name, median in medians.items():
        print(
            f"  {name}: {1000 * median:.2f} ms; d2dist takes {medians['d2dist'] / median:.2f}x that"
        )


def main() -> None:
    rows = [15_000, 10_000]
    mine, scalar = torch.rand(rows[d2dist.get_rank()], 1000), torch.tensor(1.0)
    shapes = [[each, 1000] for each in rows]  # ignite has to be told them
    gathers = {
        "d2dist": lambda: d2dist.evenly_divisible_all_gather(mine),
        "detectron2": lambda: torch.cat(comm.all_gather(mine)),
        "ignite": lambda: torch.cat(all_gather_tensors_with_shapes(mine, shapes)),
        "MONAI": lambda: evenly_divisible_all_gather(mine, concat=True),
    }
    compare("uneven gather of 100 MB", gathers, 5, 1)
    numbers = {"d2dist": lambda: d2dist.all_reduce(1.0), "ignite": lambda: ignite.all_reduce(1.0)}
    compare("sum of a Python float", numbers, 15, 100)
    tensors = {
        "d2dist": lambda: d2dist.all_reduce(scalar),
        "ignite": lambda: ignite.all_reduce(scalar.clone()),
    }
    compare("sum of a 0-dim tensor", tensors, 15, 100)


if __name__ == "__main__":
    d2dist.launch(main, 2, device="cpu", quiet_ranks=True)
