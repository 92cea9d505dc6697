"""The GPU targets in their CPU mode, so that a first run on a GPU does not fail on a typo."""

import json

import pytest

from d2dist.compat import TORCH
from tests.support import PYTHON, ROOT, Command

pytestmark = pytest.mark.long

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "MAKEFLAGS": ""}


def make(target, arguments=""):
    return Command("make", target, f"PYTHON={PYTHON}", f"ARGS={arguments}", cwd=ROOT, env=NO_GPU)


def test_without_a_gpu_they_say_so():
    assert "SKIPPED" in make("test-gpu").succeeds().output
    make("bench-gpu").fails("sees no GPU")


def test_the_checks():
    skipped = 3 if TORCH < (2, 3) else 2
    assert f"OK (skipped={skipped})" in make("test-gpu", "--cpu").wait(400).succeeds().output


def test_the_benchmark(tmp_path):
    command = make("bench-gpu", f"--cpu --output {tmp_path}/bench.json").succeeds()
    command.leaves_nothing()
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [each["model"] for each in results] == ["mask_rcnn_R_50", "retinanet_R_50"]
    for each in results:
        assert 0 < each["whole_run_ratio"] < each["speed_ratio"]
        assert "These overrides repeat its result" in each["log"]
