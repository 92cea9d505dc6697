"""`d2dist eval`, `predict` and `export`, and `--eval-only`."""

import json
import os
import shutil
import subprocess

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from PIL import Image

from d2dist.checkpoint.trained import checkpoint_at, export
from d2dist.errors import D2DistError
from tests.conftest import needs_module
from tests.support import INHERITED_PATH, PYTHON, ROOT, json_lines

long = pytest.mark.long


def test_eval_needs_only_the_folder(oracle):
    oracle.start("model.anchor=40").succeeds()
    oracle.config.unlink()
    before = oracle.files()
    output = oracle.d2dist("eval", "out", "out/model_0000000.pth").succeeds().output
    rows = [each.split() for each in output.splitlines()[-2:]]
    assert [row[:3] for row in rows] == [
        ["out/model_final.pth", "1", "100"],
        ["out/model_0000000.pth", "0", "100"],
    ]
    lines = json_lines(oracle.folder / "scores.jsonl")
    assert [(each["version"], each["iteration"]) for each in lines] == [(2, 2), (2, 1), (2, 0)]
    assert {name for name, data in before.items() if oracle.files()[name] != data} == {
        "scores.jsonl"
    }
    oracle.d2dist("eval", "out", "model.anchor=20").succeeds()
    assert not oracle.is_perfect("bbox/AP")


@long
def test_json_is_all_that_eval_prints_from_anywhere_on_two_ranks(oracle):
    oracle.start().succeeds()
    words = [PYTHON, "-m", "d2dist", "eval", "../out", "--json", "--num-gpus=2"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *INHERITED_PATH])}
    done = subprocess.run(words, cwd=oracle.cwd / "tiny", env=env, capture_output=True, check=True)
    (row,) = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (row["iteration"], row["scores"]["bbox/AP"]) == (1, pytest.approx(100))


@long
def test_eval_and_predict_under_srun(oracle, cluster):
    oracle.start().succeeds()
    srun = cluster.srun("-N2", "-n3")
    output = oracle.d2dist("eval", "out", launch=srun).succeeds().output
    assert (output.count("bbox/AP "), oracle.is_perfect()) == (1, True)
    oracle.d2dist("predict", "out", "tiny", "--output=found", launch=srun).succeeds()
    found = json.loads((oracle.cwd / "found/predictions.json").read_text())
    assert len(found) == len(oracle.clean()["annotations"])


@long
@pytest.mark.parametrize("how", ["--resume", "train.init_checkpoint=out/model_final.pth"])
def test_eval_only_has_the_trained_settings(oracle, how):
    oracle.start("model.anchor=40").succeeds()
    if how != "--resume":
        oracle.edit("model.anchor = 16")
    oracle.start("--eval-only", how).succeeds()
    assert len(json_lines(oracle.folder / "scores.jsonl")) == 2
    assert oracle.is_perfect()


@long
def test_stocks_checkpoint_needs_a_config_and_an_unlabelled_set_gives_a_file(oracle):
    state = {"weight": torch.ones(()), "anchor_in_training": torch.tensor(32.0)}
    torch.save({"model": state}, oracle.cwd / "stock.pth")
    oracle.d2dist("eval", "stock.pth").fails("Add --config-file")
    oracle.d2dist("eval", "stock.pth", "--config-file=config.py").succeeds()
    assert oracle.is_perfect(folder=".")
    oracle.save("val", {k: v for k, v in oracle.clean().items() if k != "annotations"})
    oracle.start("--eval-only", "train.init_checkpoint=stock.pth").succeeds()
    assert json.loads((oracle.folder / "inference/coco_instances_results.json").read_text())
    torch.save({"model": {"other": torch.ones(1)}}, oracle.cwd / "stock.pth")
    oracle.d2dist("eval", "stock.pth", "--config-file=config.py").fails(
        "no weights that fit weight"
    )


@long
def test_a_checkpoint_chooses_no_code_under_a_config_file(oracle):
    oracle.start().succeeds()
    contents = torch.load(oracle.folder / "model_final.pth")
    contents["d2dist"]["config"]["model._target_"] = "builtins.dict"
    contents["d2dist"]["command"] = None
    torch.save(contents, oracle.cwd / "foreign.pth")
    oracle.d2dist("eval", "foreign.pth", "--config-file=config.py").fails("with another model")


@long
def test_the_moving_average_is_what_eval_scores_and_export_writes(scalar):
    scalar.start("train.model_ema={enabled:true,decay:0.5}").succeeds()
    logged = {
        each["iteration"]: each["scores"] for each in json_lines(scalar.folder / "scores.jsonl")
    }
    best = torch.load(scalar.folder / "model_best.pth")
    scalar.start("--eval-only", "train.init_checkpoint=out/model_best.pth").succeeds()
    again = json_lines(scalar.folder / "scores.jsonl")[-1]["scores"]["toy/score"]
    assert (
        again
        == logged[best["iteration"]]["toy/score"]
        != logged[best["iteration"]]["no_ema/toy/score"]
    )
    assert export(checkpoint_at(str(scalar.folder)), scalar.cwd / "alone.pth")
    assert torch.load(scalar.cwd / "alone.pth")["model"]["weight"] == best["ema_state"]["weight"]


@pytest.mark.smoke
def test_predict(oracle):
    needs_module("cv2")
    train = oracle.clean()
    for part in (train, truth := oracle.clean()):
        part["categories"][0]["name"] = "$a^^$"
    oracle.save("train", train), oracle.save("val", train), oracle.save("tiny/annotations", truth)
    oracle.start().succeeds()
    for folder in ("photos/a", "photos/b"):
        (oracle.cwd / folder).mkdir(parents=True)
        for name in ("000001.jpg", "000002.jpg", "000003.jpg"):
            shutil.copy(oracle.cwd / "tiny" / name, oracle.cwd / folder)
    Image.new("L", (20, 9)).save(oracle.cwd / "photos/EMPTY.BMP")
    for name in ("notes.txt", "broken.jpg"):
        (oracle.cwd / "photos" / name).write_text("no image")
    words = "predict", "out", "photos", "photos/a/000001.jpg", "--output=photos", "--draw"
    for threshold in (0, 0.8):
        output = oracle.d2dist(*words, f"--threshold={threshold}").succeeds().output
        assert "Cannot read photos/broken.jpg: it is not an image." in output
        assert "in 7 of 8 images" in output
    found = json.loads((oracle.cwd / "photos/predictions.json").read_text())
    names = [f"{folder}/00000{n}.jpg" for folder in "ab" for n in (1, 2, 3)]
    assert [each["file_name"] for each in found] == [f"photos/{each}" for each in names]
    first = truth["annotations"][0]
    assert (found[0]["category_id"], found[0]["bbox"]) == (
        first["category_id"],
        pytest.approx(first["bbox"]),
    )
    assert found[0]["category"] == truth["categories"][first["category_id"] - 1]["name"]
    drawn = oracle.cwd / "photos/drawn"
    assert sorted(str(each.relative_to(drawn)) for each in drawn.rglob("*.*")) == [
        "EMPTY.BMP.png",
        *names,
    ]


def tied():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    model[1].weight = model[0].weight
    return model


def test_export_keeps_tied_weights_and_never_overwrites_a_checkpoint(tmp_path):
    average = {name: torch.full_like(each, 7) for name, each in tied().named_parameters()}
    contents = {"model": tied().state_dict(), "ema_state": average, "trainer": {}, "d2dist": {}}
    torch.save(contents, source := tmp_path / "model_final.pth")
    export(checkpoint_at(str(tmp_path)), tmp_path / "alone.pth")
    assert not DetectionCheckpointer(model := tied()).load(str(tmp_path / "alone.pth"))
    assert {each.item() for each in model.parameters()} == {7}
    for name in (source.name, "alone.pkl"):
        with pytest.raises(D2DistError):
            export(source, tmp_path / name)
