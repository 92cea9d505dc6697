"""`eval`, `predict`, `export` and `status` on the folder of a yacs script's run."""

import json
import shutil

import pytest
import torch

from tests.script.conftest import Project
from tests.support import json_lines


@pytest.fixture(scope="module")
def _trained(tmp_path_factory, datasets):
    project = Project(tmp_path_factory.mktemp("trained") / "project", datasets, "own_init")
    text = f"# coding: latin-1\n# by Zo\xeb\n{project.script.read_text()}"
    project.script.write_text(text, "latin-1", newline="\r\n")
    project.run("--num-gpus=2").succeeds()
    project.script.write_text(text.replace("SCALE = 1.0", "SCALE = 2.0"), "latin-1")
    return project


@pytest.fixture
def trained(_trained, project):
    """A copy of that project, whose script has been edited since."""
    shutil.copytree(_trained.cwd, project.cwd, dirs_exist_ok=True)
    project.habits = _trained.habits
    return project


def rows(command):
    output = command.succeeds().output
    return json.loads(output[output.index("[\n {") : output.rindex("]") + 1])


def test_eval_gives_the_runs_own_scores_and_overwrites_nothing(trained):
    before = trained.files()
    last, earlier = rows(trained.d2dist("eval", "out", "out/model_0000005.pth", "--json"))
    logged = json_lines(trained.folder / "scores.jsonl")[1]
    assert (last["scores"], last["tests"]) == (logged["scores"], logged["tests"])
    assert last["scores"]["toy/scale"] == 1 and earlier["scores"] != last["scores"]
    after = trained.files()
    assert [name for name in before if before[name] != after[name]] == ["scores.jsonl"]
    assert all(name.startswith("inference/model_") for name in after.keys() - before.keys())
    assert (trained.folder / "inference/model_final/coco_instances_results.json").exists()


def test_a_typed_key_makes_another_test(trained):
    (row,) = rows(trained.d2dist("eval", "out", "INPUT.MIN_SIZE_TEST=24", "--json"))
    assert row["tests"] != json_lines(trained.folder / "scores.jsonl")[0]["tests"]
    trained.d2dist("eval", "out", "INPUT.MIN_SIZE=24").is_refused("cannot be applied")


def test_other_data_is_matched_by_name_and_gets_a_report(trained, datasets):
    coco = json.loads((datasets / "tiny" / "annotations.json").read_text())
    for entry, key in [(c, "id") for c in coco["categories"]] + [
        (a, "category_id") for a in coco["annotations"]
    ]:
        entry[key] = 10 - entry[key]
    (trained.cwd / "other.json").write_text(json.dumps(coco))
    words = "--data", "other.json", datasets / "tiny", "--report", "report", "--json"
    (row,) = rows(trained.d2dist("eval", "out", *words))
    assert row["tests"][""]["name"] == "other.json"
    found = json.loads(next(trained.folder.glob("*/*other*/coco_*.json")).read_text())
    assert {each["category_id"] for each in found} == {coco["categories"][-1]["id"]}
    assert coco["categories"][0]["name"] in (trained.cwd / "report" / "index.html").read_text()


def test_predict_needs_no_dataset_and_export_gives_its_weights(trained, datasets):
    image = next((datasets / "tiny").glob("*.jpg"))
    words = "predict", "out", image, "--output", "found"
    trained.d2dist(*words, env={"DETECTRON2_DATASETS": "/nowhere"}).succeeds()
    trained.d2dist("export", "out", "--output", "weights.pth").succeeds()
    bias = torch.load(trained.cwd / "weights.pth")["model"]["level.bias"]
    assert bias.equal(trained.checkpoint()["ema_state"]["level.bias"])
    (found,) = json.loads((trained.cwd / "found" / "predictions.json").read_text())
    assert found["score"] == pytest.approx(bias.sigmoid().item(), abs=1e-4)


def test_weights_without_their_folder_get_advice_for_yacs(trained):
    shutil.copy(trained.folder / "model_final.pth", trained.cwd)
    refused = trained.d2dist("eval", "model_final.pth").is_refused("--eval-only MODEL.WEIGHTS")
    assert "--config-file." not in refused.output


def test_eval_finds_its_run_among_those_of_a_script(project):
    project.habits = "two_folds"
    project.run("SOLVER.MAX_ITER", 1).succeeds()
    found = rows(project.d2dist("eval", "fold", "out", "--json"))
    assert [row["tests"][""]["name"] for row in found] == ["other", "tiny"]


def test_a_config_that_follows_the_environment_is_refused(trained):
    other = {"OPTS": "INPUT.MIN_SIZE_TEST 24"}
    trained.d2dist("eval", "out", env=other).is_refused("INPUT.MIN_SIZE_TEST was 32 and is now 24")
    trained.d2dist("eval", "out", "INPUT.MIN_SIZE_TEST=32", env=other).succeeds()


def test_predict_takes_no_average_that_the_file_lacks(trained, datasets):
    weights = trained.checkpoint()["model"]
    torch.save({"model": weights}, trained.folder / "model_best.pth")
    image = next((datasets / "tiny").glob("*.jpg"))
    trained.d2dist("predict", "out", image, "--output", "found").succeeds()
    (found,) = json.loads((trained.cwd / "found" / "predictions.json").read_text())
    assert found["score"] == pytest.approx(weights["level.bias"].sigmoid().item(), abs=1e-4)


def test_eval_destroys_nothing(project):
    project.habits = "two_folds writes_a_result"
    project.run("SOLVER.MAX_ITER", 1).succeeds()
    (project.cwd / "result.pth").write_text("trained")
    before = project.files()
    project.d2dist("eval", "out").is_refused("would remove or overwrite result.pth")
    project.habits = "clears_its_folder"
    project.d2dist("eval", "out").is_refused("would remove or overwrite out")
    assert project.files() == before and (project.cwd / "result.pth").read_text() == "trained"


def test_the_weights_of_an_early_stop_are_the_runs(project):
    project.habits = "stops_early"
    project.run().succeeds()
    exported = project.d2dist("export", "out", "--output", "weights.pth").succeeds()
    assert "model_final.pth" in exported.output and project.checkpoint()["iteration"] == 4
