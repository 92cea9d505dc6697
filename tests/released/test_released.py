"""What release 0.1.0 gave stays as it was. Never record these files again to make a test pass."""

import importlib
import json
import pydoc
import shutil

import pytest
import torch

import d2dist
from tests.released import record
from tests.released.record import HERE
from tests.support import PYTHON, TRAIN_NET, Command

RECORDED = json.loads((HERE / "0.1.0.json").read_text())
# These defaults follow the device. On the CPU, and in deterministic mode, they act as released.
BY_DEVICE = {"fixed_buckets=True": "fixed_buckets=None", "optimize_jit=False": "optimize_jit=None"}


def test_plans():
    assert record.plans() == RECORDED["plans"]


@pytest.mark.parametrize("path", RECORDED["signatures"])
def test_names_and_signatures(path):
    """Both as `d2dist.NAME` and where the name was defined, which is what a pickle holds."""
    module, _, name = path.partition(":")
    exported = name.partition(".")[0]
    assert getattr(importlib.import_module(module), exported) is getattr(d2dist, exported)
    released = RECORDED["signatures"][path]
    for old, new in BY_DEVICE.items():
        released = released.replace(old, new)
    if released != "class":
        assert record.parameters(pydoc.locate(f"d2dist.{name}")) == released


@pytest.mark.parametrize(
    "path", ["d2dist.synthetic.CLASSES", "d2dist.synthetic.draw_dataset", "d2dist.cli.main"]
)
def test_what_its_configs_and_tools_import(path):
    assert pydoc.locate(path)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("name", "script"),
    [("stopped_train", TRAIN_NET), ("stopped_script", HERE / "lazy_train_net.py")],
    ids=["d2dist train", "its example script"],
)
def test_a_stopped_run_resumes_to_the_same_weights(tmp_path, name, script):
    if script != TRAIN_NET and torch.__version__ >= "2.16":
        pytest.skip("it imports detectron2 before d2dist, which fails on this torch")
    folder = shutil.copytree(HERE / name, tmp_path / name)
    flags = ["--config-file", HERE / "config.py", "--num-gpus=2", "--resume"]
    output = Command(PYTHON, script, *flags, f"train.output_dir={folder}").succeeds().output
    assert "Starting training from iteration 6" in output
    final = torch.load(folder / "model_final.pth", weights_only=True)
    assert final["model"]["weight"].tolist() == RECORDED["weights"][name]
