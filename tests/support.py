"""Paths, forked gloo ranks, and waiting for a condition."""

import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests import simulated_gpu

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "tests" / "programs"
TRAIN_NET = ROOT / "tools" / "train_net.py"
RECORDED = json.loads((ROOT / "tests" / "cluster" / "recorded_launches.json").read_text())
PYTHON = sys.executable

# detectron2 may be found through it.
INHERITED_PATH = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(":") if p]
INHERITED_PATH.append(str(ROOT / "tests" / "site"))  # which speeds up a start and an exit
# With these variables, a command and all that it starts see two simulated GPUs.
SIMULATED_GPUS = {
    "PYTHONPATH": os.pathsep.join([str(simulated_gpu.SITE), str(ROOT), *INHERITED_PATH]),
    "CUDA_VISIBLE_DEVICES": "0,1",
}


def on_ranks(world_size, function, *args):
    """`function(rank, *args)` on forked gloo ranks, in a group that d2dist did not start."""

    def run(rank, folder):
        try:
            url, timeout = f"file://{folder}/store", timedelta(seconds=90)
            dist.init_process_group("gloo", url, timeout, world_size, rank)
            outcome = (True, function(rank, *args))
            dist.barrier()
        except BaseException:
            outcome = (False, traceback.format_exc())
        torch.save(outcome, f"{folder}/{rank}")

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run, args=(rank, folder)) for rank in range(world_size)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        outcomes = [
            torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(world_size)
        ]
    failures = [value for passed, value in outcomes if not passed]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]


def wait_until(condition, timeout=150, explain=lambda: ""):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out. {explain()}"
        time.sleep(0.1)
    return value


def json_lines(path):
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]
