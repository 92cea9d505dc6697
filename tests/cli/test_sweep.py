"""`d2dist status` on several folders."""

import json
import os
import shutil

import pytest

from d2dist.cli import main
from d2dist.cluster.job import JobAttempt
from d2dist.output_dir.attempts import Attempt, AttemptLine
from d2dist.output_dir.metrics import read_curves
from d2dist.output_dir.record import Command, Record
from tests.released.record import HERE
from tests.support import json_lines


@pytest.fixture
def status(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def ask(*words):
        assert main(["status", *map(str, words)]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in words else " ".join(text.split())

    return ask


@pytest.fixture
def made(tmp_path):
    """Writes the folder of a run of 10 steps, with an evaluation after 5 and at the end."""

    def make(name, score=1.0, seed=0, config=(), record=(), **attempt):
        (folder := tmp_path / name).mkdir()
        values = {"train.output_dir": name, "train.seed": seed, "optimizer.lr": 0.1, **dict(config)}
        record = dict(record)
        own = {"sources": record.pop("sources", {}), "seed_keys": ["train.seed", "model.init_seed"]}
        Record(commands=[Command(config=values, **own)], **record).write(folder)
        usual = {
            "max_iter": 10,
            "state": "finished",
            "ranks": 2,
            "micro_batch_size": 1,
            "metrics": ["bbox/AP"],
        }
        AttemptLine(folder).write(Attempt(0, 10, 10, **usual | attempt))
        last = {} if score is None else {"bbox/AP": score}
        lines = [{"iteration": 4, "total_loss": 2, "bbox/AP": 50}, {"iteration": 10, **last}]
        (folder / "metrics.json").write_text("".join(f"{json.dumps(each)}\n" for each in lines))
        return name

    return make


@pytest.mark.long
def test_real_runs_are_grouped_by_all_but_their_seed(scalar, status):
    scalar.edit("train['seed'] = '${oc.decode:${oc.env:SEED}}'")
    for name, lr, seed in [("a", 0.01, 0), ("b", 0.01, 1), ("c", 0.02, 0)]:
        scalar.start(
            f"optimizer.lr={lr}", f"train.output_dir={name}", env={"SEED": seed, "DRIFT": seed}
        ).succeeds()
    scalar.start(
        "optimizer.lr=0.01", "train.output_dir=d", faults={"step 4": "SIGUSR1"}, env={"SEED": 2}
    ).fails()
    for each in scalar.cwd.glob("*/*.pth"):
        each.unlink()

    found = status(*"abcd", "--json")
    assert [(each["folder"], each["state"], each["config"]) for each in found["runs"]] == [
        ("a", "finished", {"optimizer.lr": 0.01, "train.seed": 0}),
        ("b", "finished", {"optimizer.lr": 0.01, "train.seed": 1}),
        ("c", "finished", {"optimizer.lr": 0.02, "train.seed": 0}),
        ("d", "stopped", {"optimizer.lr": 0.01, "train.seed": 2}),
    ]
    assert status("a", "--json").items() <= found["runs"][0].items()
    a, b, c = (json_lines(scalar.cwd / each / "metrics.json")[-1]["toy/score"] for each in "abc")
    first, second = found["groups"]
    assert (first["folders"], first["config"]) == (["a", "b", "d"], {"optimizer.lr": 0.01})
    assert first["scores"]["toy/score"] == pytest.approx(
        {"mean": (a + b) / 2, "sd": abs(a - b) / 2**0.5, "n": 2}
    )
    assert second["scores"] == {"toy/score": {"mean": c, "sd": None, "n": 1}}
    assert found["notes"] == []
    text = status(*"abcd")
    assert "d stopped 5 of 8 1 0.01 2" in text
    assert f"0.01 3 {(a + b) / 2:#.4g} ± " in text


@pytest.mark.parametrize(
    ("key", "values", "is_one_group"),
    [
        ("dataloader.train.sampler.seed", (0, 1), True),
        ("model.init_seed", (0, 1), True),
        ("dataloader.train.num_workers", (2, 4), True),
        ("train.wandb.params.name", ("first", "second"), True),
        (
            "train.hooks.0.file",
            [{"path": f"{n}/log", "contents": "${output_dir}/log"} for n in "ab"],
            True,
        ),
        ("train.wandb.params.key", ("hf_one" * 3, "hf_two" * 3), True),
        ("train.eval_period", (5, 10), True),
        ("model.hub_token", ("hf_one", "hf_two"), False),
        ("model.weights", ("https://me:hf_one@example.org/a", "https://example.org/b"), False),
        ("model.name", ("a", "b"), False),
        ("model.split_seed", (0, 1), False),
        ("model.words", [{"path": n, "contents": "file 1"} for n in "ab"], True),
        ("model.words", [{"path": "a", "contents": f"file {n}"} for n in "12"], False),
        ("model.share", [{"object": "<lambda>", "source": n} for n in "12"], False),
        ("train.init_checkpoint", ("r50.pkl", ""), False),
        ("model.learn_seed", (True, False), False),
        ("model.test.threshold", (0.1, 0.5), False),
        ("DATALOADER.REPEAT_THRESHOLD", (0.0, 0.001), False),
        ("dataloader.train.sampler.seed_subset", (0, 0), True),
        ("dataloader.train.sampler.seed_subset", (7, 8), False),
        ("train.init_checkpoint", ("/x/model_final.pth", "/y/model_final.pth"), False),
        ("dataloader.train.dataset.json_file", ("data/few.json", "data/all.json"), False),
        ("dataloader.test.dataset.names", ("day", "night"), False),
        ("train.best_checkpoint.patience", (1, 5), False),
        ("optimizer.lr", [{"object": "${oc.env:LR}", "digest": each} for each in "12"], False),
    ],
)
def test_what_makes_another_experiment(made, status, key, values, is_one_group):
    folders = [made(name, seed=n, config={key: values[n]}) for n, name in enumerate("ab")]
    assert len(status(*folders, "--json")["groups"]) == 2 - is_one_group
    assert "hf_one" not in status(*folders) + str(status(*folders, "--json"))


@pytest.mark.parametrize("score", [None, float("nan")])
def test_an_earlier_score_never_stands_in_for_a_final_one(made, status, score):
    folders = made("a", 30), made("b", score, seed=1)
    assert status(*folders, "--json")["groups"][0]["scores"]["bbox/AP"]["mean"] == 30
    assert "The mean leaves out b, which ended with no bbox/AP." in status(*folders)


def test_other_training_data_makes_another_group(made, status):
    found = status(made("a", data="1"), made("b", seed=1, data="2"), "--json")
    assert [each["folders"] for each in found["groups"]] == [["a"], ["b"]]
    assert "other training data" in found["notes"][0]


@pytest.mark.long
def test_a_run_that_a_resume_has_changed_is_no_plain_seed(scalar, status):
    scalar.edit("Scorer.__init__ = lambda self, folder, add=0: setattr(self, 'folder', folder)")
    scalar.start("train.output_dir=plain").succeeds()
    edited = "train.output_dir=edited", "train.seed=2"
    scalar.start(*edited, "optimizer.lr=0.3", faults={"step 3": "SIGUSR1"}).fails()
    scalar.start(*edited, "--resume", "train.log_period=4").succeeds()
    retested = "train.output_dir=retested", "train.seed=3"
    scalar.start(*retested).succeeds()
    scalar.start(*retested, "--resume", "dataloader.evaluator.add=100").succeeds()
    assert len(status("plain", "edited", "retested", "--json")["groups"]) == 3
    text = status("plain", "edited", "retested")
    assert "0.3 then 0.01" in text and "unset then 100" in text


def test_the_table_shows_the_means_and_what_slows_the_runs(made, status):
    wait = {"slow_ranks": [], "data_wait": {"share": 0.4, "advice": "Raise it."}}
    slow = [{"rank": 1, "node": "n2", "ratio": 2.0, "cause": "loading"}]
    made("a", 30, **wait), made("b", 32, seed=1, **wait), made("c", 37, seed=2, slow_ranks=slow)
    text = status(*"abc")
    assert "a finished 10 of 10 1 0 30.00 50.00" in text and "3 33.00 ± 3.61 (3)" in text
    assert "c: Rank 1 (n2) is slow in loading" in text
    assert text.endswith("a, b: Steps spend 40% of their time waiting for data. Raise it.")


def test_it_points_out_what_no_config_shows(made, status):
    def code(digest, **more):
        return {"sources": {"net.py": {"digest": digest}, "same.py": {"digest": "0"}}, **more}

    made("a", record=code("1", commit="a" * 40))
    made("b", seed=1, record=code("1", commit="b" * 40))
    assert status("a", "b", "./a", "--json")["notes"] == []
    made("c", seed=2, ranks=4, micro_batch_size=2, record=code("2", commit="c" * 40))
    made("d", seed=1, record=code("1", code_changes=[{"step": 5, "files": ["net.py"]}]))
    assert status(*"abcd", "--json")["notes"] == [
        "The runs differ in their number of ranks: 4 in c; 2 in a, b, d.",
        "The runs differ in their micro-batch size: 2 in c; 1 in a, b, d.",
        "The runs differ in their code, in net.py: version 2 (commit cccccccc) in c; version 1 "
        "(commit aaaaaaaa) in a, b, d.",
        "The code changed in the course of d.",
        "b, d repeat a config and seed. Each counts in the mean.",
    ]


def test_a_broken_or_foreign_folder_gets_a_row(made, status, tmp_path):
    spoilt = {
        "later": ("d2dist_run.json", '{"version": 99}'),
        "cut": ("d2dist_run.json", '{"version": 3, "con'),
        "odd": (
            "d2dist_attempts.jsonl",
            '{"version": 1, "start_step": 0, "end_step": 1, "seconds": 3}',
        ),
        "wrong": (
            "d2dist_attempts.jsonl",
            '{"version": 1, "start_step": 0, "end_step": 1, "slow_ranks": [3]}',
        ),
        "yolo": ("metrics.json", '[1, 2]\n{"iteration": "last", "a/b": 1}\n\xff\0'),
    }
    for seed, (name, (file, text)) in enumerate(spoilt.items(), 1):
        (tmp_path / made(name, seed=seed) / file).write_text(text)
    (tmp_path / "empty").mkdir()
    (tmp_path / "slurm-1.out").touch()
    (tmp_path / "loop").symlink_to("loop")
    shutil.copytree(HERE / "format_2" / "train", tmp_path / "released")
    folders = [made("good"), *spoilt, "empty", "slurm-1.out", "loop", "absent", "released"]
    found = status(*folders, "--json", "--plot", "all.png")
    assert [each["folder"] for each in found["runs"]] == folders
    unreadable = [each["folder"] for each in found["runs"] if each["state"] == "unreadable"]
    assert unreadable == ["later", "odd", "wrong", "empty", "slurm-1.out", "loop", "absent"]
    assert [each["folders"] for each in found["groups"]] == [["good", "yolo"]]
    text = status(*folders)
    assert "empty unreadable" in text and "empty holds no run" in text and "Upgrade d2dist" in text
    assert "cut: in no group, since d2dist_run.json is damaged" in text
    assert "released stopped 10 of" in text
    assert "unreadable" in status("empty", "absent", "--plot", "none.png")


def test_users_text_stays_text(made, status, tmp_path):
    names = ["1e-3", "007", os.fsdecode(b"caf\xe9\n\x1b[2J")]
    for name, note in zip(names, [r"$\frac$", "_first", "a\tb"], strict=True):
        made(name, config={"model.note": note})
    text = status(*names, "--plot", "sweep.svg")
    for each in ["1e-3 finished", "007 finished", r"caf\udce9\n\x1b[2J", r"$\frac$", r"a\tb"]:
        assert each in text
    drawn = (tmp_path / "sweep.svg").read_text()
    assert r"model.note=$\frac$" in drawn and "model.note=_first" in drawn


def test_slurm_is_asked_once(made, status, scontrol, tmp_path):
    jobs = ["7_0", "7_1", "12"]
    for job in jobs:
        made(job, state="stopped", job=job, restart=0)
    scontrol(
        "echo $* >>asked\n"
        "echo JobId=8 ArrayJobId=7 ArrayTaskId=0 JobState=PENDING Restarts=1\n"
        "echo JobId=7 ArrayJobId=7 ArrayTaskId=1 JobState=FAILED Restarts=0\n"
        "echo JobId=12 JobState=RUNNING Restarts=1"
    )
    states = [each["state"] for each in status(*jobs, "--json")["runs"]]
    assert states == ["queued", "stopped", "running"]
    status(*jobs[:2])
    assert (tmp_path / "asked").read_text() == "--oneliner show job\n--oneliner show job 7\n"
    scontrol("exec /bin/sleep 60")
    assert "SLURM did not answer" in status(*jobs[:2])


def test_skipping_lines_loses_no_score(tmp_path):
    lines = [{"iteration": n, "total_loss": 1e-7 * n, "rpn/x": -n} for n in range(60)]
    for n in (9, 29, 30):
        lines[n] |= {"bbox/AP50": n / 7}
    lines[40] = {"iteration": 40, "bbox/AP50": float("inf"), "epoch": 1}
    (tmp_path / "metrics.json").write_text("\n".join(map(json.dumps, lines)) + '\n{"iteration": 6')
    whole, quick = read_curves(tmp_path), read_curves(tmp_path, "bbox/AP50".__eq__)
    assert str(quick["bbox/AP50"]) == str(whole["bbox/AP50"]) and len(whole["bbox/AP50"]) == 4
    assert quick["total_loss"][-1] == whole["total_loss"][-1] and len(quick["total_loss"]) < 9


def test_a_failed_run_stays_failed_when_another_job_has_its_id(made, status, scontrol, tmp_path):
    Record(commands=[Command(JobAttempt("main/7", 0, None, 100))]).write(
        tmp_path / made("a", state="running", job="7", restart=0)
    )
    for answer, state in [("Restarts=0 SubmitTime=200", "failed"), ("Restarts=1", "queued")]:
        scontrol(f"echo JobId=7 JobState=PENDING {answer}")
        assert status("a", "--json")["state"] == state
