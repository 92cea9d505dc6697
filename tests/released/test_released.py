"""What the releases gave stays as it was. Never record these files again to make a test pass."""

import json
import pydoc
import shutil

import pytest
import torch

from tests.released.plans import plans
from tests.released.record import HERE, results_in
from tests.runs import Run
from tests.support import TRAIN_NET

long = pytest.mark.long


def test_plans():
    assert plans() == json.loads((HERE / "plans.json").read_text())


@pytest.mark.parametrize(
    "path", ["d2dist.synthetic.CLASSES", "d2dist.synthetic.draw_dataset", "d2dist.cli.main"]
)
def test_what_their_configs_and_tools_import(path):
    assert pydoc.locate(path)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("name", "script", "config", "start"),
    [
        pytest.param("format_1/train", TRAIN_NET, "config.py", 6, marks=long),
        pytest.param("format_1/script", "lazy_train_net.py", "config.py", 6, marks=long),
        pytest.param("format_2/train", TRAIN_NET, "hooks_config.py", 10, marks=long),
        ("format_2/train_in_evaluation", TRAIN_NET, "hooks_config.py", 12),
        ("format_2/script_in_evaluation", "hooks_train_net.py", "hooks_config.py", 8),
    ],
    ids=lambda value: value if "format" in str(value) else "",
)
def test_a_stopped_run_resumes_to_the_same_weights(tmp_path, name, script, config, start):
    folder = shutil.copytree(HERE / name, tmp_path / "output")
    best_before = {each: torch.load(each)["model"] for each in folder.glob("*_best.pth")}
    (run := Run(tmp_path, None)).config = HERE / config
    output = run.start("--num-gpus=2", "--resume", script=HERE / script).succeeds().output
    assert f"Starting training from iteration {start}" in output
    assert "differs from the one that it resumes" not in output
    assert results_in(folder) == json.loads((HERE / f"{name}.json").read_text())
    if start > 8:  # the best evaluation is behind it
        torch.testing.assert_close({f: torch.load(f)["model"] for f in best_before}, best_before)
