"""A second experiment, or an evaluation, in a folder that holds a first."""

import os
import shutil

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from omegaconf import OmegaConf

from d2dist import config_values
from d2dist.output_dir import previous
from d2dist.output_dir.run_folder import RunFolder
from tests.checkpoint.small_trainer import build, save


def test_a_script_that_only_loads_moves_nothing(tmp_path, caplog):
    save(tmp_path)
    before = contents(tmp_path)
    build(tmp_path)[0].resume_or_load(str(tmp_path / "model_0000004.pth"), resume=False)
    assert contents(tmp_path) == before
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


def start_afresh(folder):
    checkpointer, *_ = build(folder)
    checkpointer.resume_or_load("", resume=False)
    checkpointer.save("model_0000000")
    return checkpointer


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.glob("[!.]*") if each.is_file()}


def test_what_a_hook_overwrites_in_place_stays_whole_in_previous(tmp_path):
    save(tmp_path)
    for name in (names := ["prototypes.pth", "counts.npy"]):
        (tmp_path / name).write_text("first")
    (tmp_path / "old_input.pth").touch()
    os.utime(tmp_path / "old_input.pth", (0, 0))
    start_afresh(tmp_path)
    for name in names:
        (tmp_path / name).write_text("second")
        assert (tmp_path / "previous-1" / name).read_text() == "first"
    assert [each.parent for each in tmp_path.rglob("old_input.pth")] == [tmp_path]


def test_subfolders_move_if_the_run_filled_them_and_are_copied_if_they_may_be_inputs(tmp_path):
    def write(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(name)

    write("data/old.json")
    os.utime(tmp_path / "data/old.json", (0, 0))
    first = start_afresh(tmp_path)
    write(
        "teacher/deep/last_checkpoint", "data/new.json", "pseudo/labels.json", "other/config.yaml"
    )
    first.save("model_0000001")
    checkpointer, *_ = build(tmp_path)
    keys = {"model": {"labels": f"{tmp_path}/pseudo/labels.json"}}
    checkpointer.config = config_values(
        OmegaConf.create(keys | {"train": {"output_dir": str(tmp_path)}})
    )
    checkpointer.resume_or_load("", resume=False)
    checkpointer.save("model_0000000")

    def places(name):
        return [(tmp_path / place / name).exists() for place in (".", "previous-1")]

    assert places("teacher/deep/last_checkpoint") == [False, True]
    assert places("data/new.json") == places("pseudo/labels.json") == [True, True]
    assert places("data/old.json") == places("other/config.yaml") == [True, False]


def test_no_name_makes_anothers_file_d2dists(tmp_path):
    stay = ["teacher_final.pth", "model_0000002.pth", "7.pth"]
    in_the_way = ["model_0000000.pth", "model_best.pth"]
    for name in stay + in_the_way:
        (tmp_path / name).write_text(name)
    checkpointer = start_afresh(tmp_path)
    for name in ("model_best", "model_3", "model_0000005"):
        checkpointer.save(name)
    checkpointer.folder.prune("model", keep=1)
    assert contents(tmp_path / "previous-1") == {name: name.encode() for name in in_the_way}
    assert all((tmp_path / name).read_text() == name for name in stay)
    assert (tmp_path / "model_3.pth").exists()


def test_stocks_checkpoint_is_resumed_from_and_never_pruned(tmp_path):
    stock, _, hook = build(tmp_path, DetectionCheckpointer)
    hook.count = 0
    stock.save("model_0000000", iteration=0)
    save(tmp_path, 4), save(tmp_path, 9)
    RunFolder(tmp_path).prune("model", keep=1)
    kept = ["model_0000000.pth", "model_0000009.pth"]
    assert sorted(each.name for each in tmp_path.glob("*.pth")) == kept
    start_afresh(tmp_path)
    assert sorted(each.name for each in tmp_path.glob("previous-1/*.pth")) == kept


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("files_done", range(6))
def test_a_kill_during_the_move_loses_and_splits_nothing(tmp_path, monkeypatch, files_done, resume):
    def is_pending(*paths):
        if next(count) == files_done:
            raise KeyboardInterrupt
        return real(*paths)

    save(tmp_path, 4), save(tmp_path, 9)
    for name in ("metrics.json", "prototypes.pth"):
        (tmp_path / name).write_text(name)
    before, real, count = contents(tmp_path), previous._is_pending, iter(range(99))
    monkeypatch.setattr(previous, "_is_pending", is_pending)
    with pytest.raises(KeyboardInterrupt):
        start_afresh(tmp_path)
    checkpointer, *_ = build(tmp_path)
    checkpointer.resume_or_load("", resume=resume)
    checkpointer.save("model_0000020")
    if checkpointer.start_iter:  # the move had not begun
        assert (files_done, checkpointer.start_iter) == (0, 10)
    else:
        assert contents(tmp_path / "previous-1") == before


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
    run.edit(f"train['init_checkpoint'] = '{uninterrupted.folder}/model_final.pth'")
    run.start("--eval-only", "--resume").fails("holds no checkpoint")
    run.use("tiny_config.py")
    shutil.copytree(uninterrupted.folder, run.folder, dirs_exist_ok=True)
    score = f"'score': {uninterrupted.scores()[20]}"
    assert score in run.start("--eval-only", "--resume").succeeds().output
    named = f'train.init_checkpoint="{run.folder}/model_0000007.pth"'
    assert score not in run.start("--eval-only", "--resume", named).succeeds().output
    for name in ("config.yaml", "metrics.json", "d2dist_run.json"):
        assert (run.folder / name).read_bytes() == (uninterrupted.folder / name).read_bytes()
