"""An evaluation is its weights and its test, and nothing of it passes for another's."""

import csv
import multiprocessing
import os
import re
import shutil

import pytest
from omegaconf import OmegaConf

from d2dist import config_values
from d2dist.checkpoint.trained import kept_open
from d2dist.cli import main
from d2dist.evaluation.identity import identify
from d2dist.output_dir import scores
from d2dist.output_dir.scores import Scored, add_scores, read_scores
from d2dist.reports.run_scores import by_test, curves_of_the_training
from tests.support import json_lines

long = pytest.mark.long


def id_of(root, *, pixels=b"0", image_id=1, label=0, size=64):
    root.mkdir(exist_ok=True)
    (root / "a.jpg").write_bytes(pixels)
    record = {"file_name": f"{root}/a.jpg", "image_id": image_id}
    cfg = OmegaConf.create({"dataloader": {"test": {"root": str(root), "size": size}}})
    return identify([record | {"annotations": [{"category_id": label}]}], [], config_values(cfg))


def test_a_test_that_has_only_moved_is_the_same_and_any_other_is_not(tmp_path):
    assert id_of(tmp_path / "a") == id_of(tmp_path / "b")
    edits = [{}, {"pixels": b"1"}, {"image_id": 2}, {"label": 1}, {"size": 32}]
    assert len({id_of(tmp_path / str(n), **edit) for n, edit in enumerate(edits)}) == len(edits)


def scored(iteration, value, test="day", **facts):
    return Scored({"bbox/AP": value}, iteration, {"": {"name": test, "id": test}}, **facts)


def test_only_scores_of_one_test_and_of_steps_that_were_kept_are_compared():
    lines = [scored(1, 90), scored(3, 10, "night"), scored(5, 80, "night"), scored(5, 20, "night")]
    lines += [scored(9, 70, "night"), scored(3, 99, "rain", checkpoint="model.pth")]
    assert curves_of_the_training(lines, 6) == {"bbox/AP": [(3, 10), (5, 20)]}
    rows = [(row["test_set"], row["scores"]["bbox/AP"]) for row in by_test(lines, 6)]
    assert rows == [("day", 90), ("night", 20), ("rain", 99)]


def test_writers_take_turns_and_a_killed_ones_lock_is_broken(tmp_path, monkeypatch):
    def write(number):
        for iteration in range(10):
            add_scores(tmp_path, scored(iteration, number))

    monkeypatch.setattr(scores, "_LONGEST_WRITE_S", 0.5)
    (tmp_path / ".d2dist.scores.lock").mkdir()
    fork = multiprocessing.get_context("fork")
    for writer in (writers := [fork.Process(target=write, args=(n,)) for n in range(3)]):
        writer.start()
    for writer in writers:
        writer.join()
    assert (len(read_scores(tmp_path)), os.listdir(tmp_path)) == (30, ["scores.jsonl"])


def test_weights_stay_as_they_were_opened(tmp_path):
    (path := tmp_path / "model_best.pth").write_text("first")
    with kept_open(str(path)) as source:
        path.unlink()
        path.write_text("second")
        with open(source) as file:
            assert file.read() == "first"


@long
def test_a_second_file_gets_its_own_results_its_row_and_a_report(oracle, capsys):
    oracle.start().succeeds()
    night = oracle.clean()
    first, second = (category["id"] for category in night["categories"][:2])
    for label in night["annotations"]:
        label["category_id"] = second if label["category_id"] == first else label["category_id"]
    oracle.save("=<b>x^", night)
    oracle.d2dist("eval", "out").succeeds()
    submission = oracle.files("inference/model_final-*/coco*.json")
    data = "--data", "=<b>x^.json", "tiny", "--report=report"
    oracle.d2dist("eval", "out/model_0000000.pth", "out", *data).succeeds()
    assert submission.items() < oracle.files("inference/model_final-*/coco*.json").items()
    assert "b_x_" in str((oracle.folder / "inference/model_final").readlink())

    page = (oracle.cwd / "report/index.html").read_text()
    assert "<b>" not in page and "=&lt;b&gt;x^.json" in page
    assert "within the noise" in page
    assert page.count("<img") == len(list(oracle.cwd.glob("report/*.png")))
    main(["status", str(oracle.folder), "--csv"])
    other, day = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (day["test_set"], float(day["bbox/AP"])) == ("val", pytest.approx(100))
    assert other["test_set"] == "'=<b>x^.json" and 20 < float(other["bbox/AP"]) < 99


@long
def test_each_run_has_its_own_modules_and_a_failure_costs_no_row(scalar, cluster):
    scalar.edit("import sys; sys.path.append(os.getcwd()); import fold")
    scalar.edit(
        "Scorer.evaluate = lambda _: {'toy': {'score': 1 / fold.N if 'NOW' in os.environ else 0}}"
    )
    for number, name in enumerate("abc", -1):
        (run := scalar.beside(name)).cwd.joinpath("fold.py").write_text(f"N = {number}")
        run.start("train.max_iter=1").succeeds()
    launch = cluster.srun("-N2", "-n2")
    ended = scalar.d2dist("eval", "a/out", "b/out", "c/out", env={"NOW": 1}, launch=launch)
    rows = re.findall(r"^(\w)/out/\S+ +\d+ +(\S+)$", ended.fails("No score for b/out").output, re.M)
    assert rows == [("a", "-1"), ("c", "1")]


@long
def test_a_runs_paths_count_from_its_own_project_or_from_a_copy_that_holds_it(scalar):
    scalar.edit("Scorer.evaluate = lambda _: {'toy': {'score': int(open('data').read())}}")
    first, second = scalar.beside("first"), scalar.beside("second")
    for number, run in enumerate((first, second), 1):
        (run.cwd / "data").write_text(str(number))
    first.start("train.max_iter=1").succeeds()
    second.d2dist("eval", "../first/out", "train.output_dir=results").succeeds()
    shutil.copytree(first.folder, second.folder)
    second.d2dist("eval", "out").succeeds()
    found = [json_lines(second.cwd / name / "scores.jsonl")[-1] for name in ("results", "out")]
    assert [line["scores"]["toy/score"] for line in found] == [1, 2]


@long
def test_what_the_user_names_wins_and_random_weights_are_no_score(oracle):
    oracle.start("dataloader.evaluator=None").succeeds()
    oracle.start("--eval-only").fails("random ones")
    oracle.start("--eval-only", "--resume").succeeds()
    assert oracle.is_perfect()
    (oracle.cwd / "other.py").write_text(
        "from .config import dataloader, model, train\nmodel.anchor = 16"
    )
    oracle.d2dist("eval", "out", "--config-file=other.py").succeeds()
    assert not oracle.is_perfect("bbox/AP")
    first, second = (line["tests"][""]["id"] for line in json_lines(oracle.folder / "scores.jsonl"))
    assert first != second
    oracle.d2dist("eval", "out", "train.output_dir=val.json/results").fails("Cannot write to")
    assert not oracle.trace("predicted", latest=True)


@long
def test_kept_predictions_never_count_for_renumbered_images(oracle):
    oracle.start(faults={"image 000031.jpg": "SIGUSR1 and hang"}).fails("Stopping")
    coco = oracle.clean()
    for entry, key in [(i, "id") for i in coco["images"]] + [
        (a, "image_id") for a in coco["annotations"]
    ]:
        entry[key] = 41 - entry[key]
    oracle.save("val", coco)
    oracle.start("--resume").succeeds()
    assert oracle.is_perfect()


@long
def test_the_best_weights_and_the_patience_start_again_on_another_test(scalar):
    scalar.edit("Scorer.__init__ = lambda self, folder, less=0: setattr(self, 'less', less)")
    scalar.edit("Scorer.evaluate = lambda s: {'toy': {'score': get_event_storage().iter - s.less}}")
    scalar.edit("train['best_checkpoint']['patience'] = 1")
    scalar.start(faults={"step 2": "SIGUSR1"}).fails("Stopping")
    scalar.start("--resume", "dataloader.evaluator.less=40").succeeds()
    assert [scalar.checkpoint(name)["iteration"] for name in ("model_best", "stock_best")] == [8, 8]
    scalar.start("train.best_checkpoint.metric=caltech/MR").fails("Set the mode")


def test_other_data_is_refused_for_weights_whose_classes_are_unknown(oracle):
    oracle.edit("Oracle.num_classes = 3")
    oracle.start().succeeds()
    oracle.d2dist("export", "out", "--output=bare.pth").succeeds()
    words = "bare.pth", "dataloader.train.dataset.names=gone", "--config-file=config.py"
    words += "--data", "val.json", "tiny"
    oracle.d2dist("eval", *words).is_refused("names no classes", "match_classes=false")
    oracle.d2dist("eval", "d2dist.eval.match_classes=false", *words).succeeds()
