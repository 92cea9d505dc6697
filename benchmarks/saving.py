"""How long training stalls for a periodic checkpoint of 1 GB, beside stock's save.

The stall is all the time that a save adds to the steps until its file is in place. A step is a
sleep of 20 ms, as if it waited for a GPU. Memory is the rise of the process's peak.
"""

import argparse
import itertools
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path

import torch
from detectron2 import engine
from detectron2.checkpoint import DetectionCheckpointer

import d2dist
from d2dist.d2compat import silence_iopath

STEP_S, PERIOD, SAVES = 0.02, 400, 3


class Sleeping(engine.TrainerBase):
    def run_step(self) -> None:
        time.sleep(STEP_S)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure(ours: bool, parent: str | None) -> tuple[list[float], float]:
    silence_iopath()
    model = torch.nn.ParameterList(torch.randn(1_250_000) for _ in range(200))
    trainer, before, stamps = Sleeping(), peak_megabytes(), []
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        kind = d2dist.Checkpointer if ours else DetectionCheckpointer
        checkpointer = kind(model, folder, trainer=trainer)
        saver = (d2dist if ours else engine).PeriodicCheckpointer(checkpointer, PERIOD)
        clock = engine.CallbackHook(before_step=lambda _: stamps.append(time.perf_counter()))
        trainer.register_hooks([clock, saver])
        trainer.train(0, (SAVES + 1) * PERIOD - 1)
        assert len(list(Path(folder).glob("model_0*.pth"))) == SAVES
    steps = [later - earlier for earlier, later in itertools.pairwise(stamps)]
    usual = statistics.median(steps)
    periods = (steps[n * PERIOD - 1 : (n + 1) * PERIOD - 1] for n in range(1, SAVES + 1))
    return [sum(each) - usual * len(each) for each in periods], peak_megabytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the filesystem to measure")
    folder = parser.parse_args().folder
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        found = pool.starmap(measure, [(False, folder), (True, folder)], chunksize=1)
    for name, (stalls, megabytes) in zip(("stock", "d2dist"), found, strict=True):
        ratio = sum(stalls) / sum(found[0][0])
        seconds = ", ".join(f"{each:.3f}" for each in stalls)
        print(f"{name}: stalls of {seconds} s ({ratio:.2f}x), and {megabytes:.0f} MB more")


if __name__ == "__main__":
    main()
