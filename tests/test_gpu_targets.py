"""The GPU targets in their CPU mode, so that a first run on a GPU does not fail on a typo."""

import json

import pytest

from tests.commands import Command
from tests.simulated_gpu import WHY_UNAVAILABLE
from tests.support import PYTHON, ROOT

pytestmark = pytest.mark.long

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "MAKEFLAGS": ""}


def make(target, arguments=""):
    return Command("make", target, f"PYTHON={PYTHON}", f"ARGS={arguments}", cwd=ROOT, env=NO_GPU)


def test_without_a_gpu_they_say_so():
    assert "SKIPPED" in make("test-gpu").succeeds().output
    make("bench-gpu").fails("sees no GPU")


def test_the_checks_run_on_the_simulated_gpu():
    """tests/gpu/test_simulated.py runs them all."""
    output = make("test-gpu", "--cpu OnTheSimulatedGpu.test_nccl_is_refused_where_it_cannot_work")
    assert (WHY_UNAVAILABLE or "Ran 1 test") in output.succeeds().output


def test_the_benchmark(tmp_path):
    command = make("bench-gpu", f"--cpu --output {tmp_path}/bench.json").succeeds()
    command.leaves_nothing()
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [each["model"] for each in results] == ["mask_rcnn_R_50", "retinanet_R_50"]
    for each in results:
        assert 0 < each["whole_run_ratio"] < each["speed_ratio"]
        assert "These overrides repeat its result" in each["log"]
