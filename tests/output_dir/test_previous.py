"""A second experiment, or an evaluation, in a folder that holds a first."""

import shutil

import pytest
import torch

from tests.checkpoint.test_checkpointer import build, save


def test_a_script_that_only_loads_moves_nothing(tmp_path, caplog):
    save(tmp_path)
    before = {each.name: each.read_bytes() for each in tmp_path.glob("[!.]*")}
    build(tmp_path)[0].resume_or_load(str(tmp_path / "model_0000004.pth"), resume=False)
    assert {each.name: each.read_bytes() for each in tmp_path.glob("[!.]*")} == before
    assert "--resume" in caplog.text


def test_a_script_that_exports_a_file_moves_nothing(tmp_path):
    save(tmp_path)
    checkpointer, *_ = build(tmp_path)
    checkpointer.load(str(tmp_path / "model_0000004.pth"))
    checkpointer.save("exported")
    checkpointer.save("teacher_0000004")
    assert not list(tmp_path.glob("previous-*"))


def test_an_earlier_runs_side_file_is_kept(tmp_path):
    for number in (1, 2):
        checkpointer, *_ = build(tmp_path)
        checkpointer.resume_or_load("", resume=False)
        checkpointer.save("model_0000000")
        checkpointer.save("best_bbox", run=number)
    runs = [
        torch.load(each / "best_bbox.pth")["run"] for each in (tmp_path / "previous-1", tmp_path)
    ]
    assert runs == [1, 2]


def test_initial_weights_are_loaded_before_they_move_and_are_found_after(tmp_path):
    weight = save(tmp_path).model.weight
    for number in (1, 2):
        checkpointer, trainer, _ = build(tmp_path)
        checkpointer.resume_or_load(str(tmp_path / "model_0000004.pth"), resume=False)
        assert torch.equal(trainer.model.weight, weight)
        checkpointer.save("model_0000000")
        assert (tmp_path / f"previous-{number}" / "last_checkpoint").exists()
    files = sorted(str(each.relative_to(tmp_path)) for each in tmp_path.rglob("*.pth"))
    assert files == [
        "model_0000000.pth",
        "previous-1/model_0000004.pth",
        "previous-2/model_0000000.pth",
    ]


@pytest.mark.long
def test_eval_only_with_resume_scores_the_newest_and_changes_nothing(run, uninterrupted):
    run.start("--eval-only", "--resume").fails("holds no checkpoint")
    shutil.copytree(uninterrupted.folder, run.folder, dirs_exist_ok=True)
    score = f"'score': {uninterrupted.scores()[20]}"
    assert score in run.start("--eval-only", "--resume").succeeds().output
    named = f'train.init_checkpoint="{run.folder}/model_0000007.pth"'
    assert score not in run.start("--eval-only", "--resume", named).succeeds().output
    for name in ("config.yaml", "metrics.json", "d2dist_run.json"):
        assert (run.folder / name).read_bytes() == (uninterrupted.folder / name).read_bytes()
