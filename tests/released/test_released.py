"""What the releases gave stays as it was. Never record these files again to make a test pass."""

import json
import pydoc
import shutil

import pytest
import torch
from detectron2.config import get_cfg

from d2dist.cli import main
from tests.released.plans import plans
from tests.released.record import HERE, JOB, results_in
from tests.runs import Run
from tests.support import TRAIN_NET

long = pytest.mark.long
on_0_6 = pytest.mark.skipif(
    "USE_FED_LOSS" in get_cfg().MODEL.ROI_BOX_HEAD,
    reason="The main branch has more yacs keys than the recorded run, which a requeue refuses.",
)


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
        pytest.param("format_3/train", TRAIN_NET, "hooks_config.py", 10, marks=long),
        pytest.param("format_3/train_in_evaluation", TRAIN_NET, "hooks_config.py", 11, marks=long),
        ("format_3/train_requeued", TRAIN_NET, "hooks_config.py", 10),
        ("format_3/script_in_evaluation", "hooks_train_net.py", "hooks_config.py", 8),
        pytest.param(
            "format_3/yacs_requeued", "yacs_train_net.py", "hooks_config.py", 6, marks=on_0_6
        ),
    ],
    ids=lambda value: value if "format" in str(value) else "",
)
def test_a_stopped_run_resumes_to_the_same_weights(tmp_path, name, script, config, start):
    folder = shutil.copytree(HERE / name, tmp_path / "output")
    best_before = {each: torch.load(each)["model"] for each in folder.glob("*_best.pth")}
    (run := Run(tmp_path, None)).config = HERE / config
    how = {"env": JOB | {"SLURM_RESTART_COUNT": 2}} if "requeued" in name else {}
    flags = ["--num-gpus=2", *["--resume"] * (not how)]
    output = run.start(*flags, script=HERE / script, **how).succeeds().output
    assert f"Starting training from iteration {start}" in output
    assert "differs from the one that it resumes" not in output
    assert results_in(folder) == json.loads((HERE / f"{name}.json").read_text())
    if start > 8:  # the best evaluation is behind it
        torch.testing.assert_close({f: torch.load(f)["model"] for f in best_before}, best_before)


@pytest.mark.parametrize("name", ["format_1/train", "format_2/train", "format_3/train"])
def test_status_and_eval_read_a_stopped_run(tmp_path, capsys, name):
    folder = shutil.copytree(HERE / name, tmp_path / "output")
    assert main(["status", str(folder)]) == 0
    assert capsys.readouterr().out.startswith("stopped")
    # The first release's config has no score, and the second kept no config that can be loaded.
    (config := tmp_path / "scoring.py").write_text(
        f"from detectron2.config import LazyConfig, LazyCall\n"
        f"from detectron2.evaluation import DatasetEvaluator\n"
        f"globals().update(LazyConfig.load({str(HERE / 'config.py')!r}))\n"
        f"dataloader.evaluator = LazyCall(DatasetEvaluator)()\n"
    )
    words = ["dataloader.evaluator._target_=detectron2.evaluation.DatasetEvaluator"]
    words += [f"--config-file={config}"] * (name != "format_3/train")
    assert "output/model_" in Run(tmp_path, None).d2dist("eval", "output", *words).succeeds().output
