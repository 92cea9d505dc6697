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


@pytest.mark.skipif(TORCH < (2, 3), reason="channels_last can crash it on the CPU")
def test_the_benchmark(tmp_path):
    make("bench-gpu", f"--cpu --output {tmp_path}/bench.json").succeeds()
    report = json.loads((tmp_path / "bench.json").read_text())
    found = [each for model in report["results"].values() for each in model.values()]
    assert (report["device"], len(found)) == ("cpu", 4)
    for each in found:
        assert {"fixed_ms", "ms_per_megapixel"} <= each["pass"].keys()
        for name in ("d2dist", "micro_batches_of_1", "window"):
            assert each["step"][name]["speed_ratio"] > 0
        for name in ("channels_last", "cudnn_benchmark", "cuda_graph"):
            assert each[name]["speed_ratio"] > 0
