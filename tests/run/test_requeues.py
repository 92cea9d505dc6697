"""A requeue restarts a job's script, and each of its commands goes on as it started."""

import json
import shutil
import subprocess

import pytest

from d2dist.cli import main

STOP = {"step 2": "SIGUSR1"}


def stop(scalar, *words, job=9, **options):
    ended = scalar.start(*words, job=job, faults=STOP, **options).wait()
    assert ended.status == 75, ended.output
    return ended


@pytest.mark.parametrize(
    "edit",
    [
        "import no_such_module",
        pytest.param("train['output_dir'] = 'next'; model.label = 2", marks=pytest.mark.long),
        pytest.param(None, marks=pytest.mark.long),
    ],
    ids=["broken", "the next experiment", "deleted"],
)
def test_it_goes_on_whatever_became_of_its_files(scalar, edit):
    (base := scalar.cwd / "base.py").write_text("shared = dict(lr=0.01)")
    scalar.edit("from .base import shared\noptimizer.lr = shared.lr")
    stop(scalar)
    base.write_text("shared = dict(lr=0.5)")
    scalar.edit(edit) if edit else scalar.config.unlink()
    scalar.start(job=9, restart=1).succeeds()
    assert (scalar.steps(latest=True), scalar.labels()) == ([3, 4, 5, 6, 7], {1})
    assert (scalar.recorded("optimizer.lr"), scalar.record()["code_changes"]) == (0.01, [])


def test_a_requeue_and_eval_run_the_folders_modules_and_a_resume_the_edited_ones(scalar):
    (pack := scalar.cwd / "pack").mkdir()
    (pack / "labels.py").write_text("from pathlib import Path\nfrom .value import LABEL")
    (pack / "value.py").write_text("LABEL = 1")
    scalar.edit("import sys; sys.path.append(os.getcwd()); from pack import labels")
    scalar.edit(
        "model.label = labels.LABEL; trace('loaded', label=labels.LABEL, at=labels.__file__)"
    )
    stop(scalar)
    (pack / "value.py").write_text("LABEL = 22")
    scalar.start(job=9, restart=1).succeeds()
    assert scalar.labels() == {1}
    assert scalar.trace("loaded")[-1]["at"] == str(pack / "labels.py")
    scalar.start("--resume", "train.max_iter=9").succeeds()
    assert scalar.labels() == {1, 22}
    assert scalar.files("d2dist_code/*/pack/value.py") == {
        "d2dist_code/1/pack/value.py": b"LABEL = 1",
        "d2dist_code/2/pack/value.py": b"LABEL = 22",
    }
    shutil.rmtree(pack)
    scalar.d2dist("eval", "out/model_0000004.pth").succeeds()
    assert scalar.trace("loaded")[-1]["label"] == 1


@pytest.mark.parametrize("is_typed", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_folder_and_a_seed_from_the_clock(scalar, is_typed):
    def attempt(now):
        (scalar.cwd / "clock").write_text(now)
        return [f"train.output_dir=runs/{now}"] * is_typed

    scalar.edit("now = open('clock').read(); train.update(output_dir=f'runs/{now}', seed=int(now))")
    if not is_typed:
        scalar.edit("dataloader['evaluator'].folder = train['output_dir']")
    stop(scalar, *attempt("1230"))
    scalar.start(*attempt("1231"), job=9, restart=1).succeeds()
    assert scalar.steps(latest=True)[0] == 3
    assert {path.resolve().name for path in (scalar.cwd / "runs").iterdir()} == {"1230"}


@pytest.mark.long
@pytest.mark.parametrize(
    "second",
    [["model.label=2"], ["model.label=2", "train.output_dir=other"], []],
    ids=["in one folder", "in two", "told apart by the environment"],
)
def test_two_stages_that_are_each_stopped(scalar, second):
    scalar.edit("model.label = int(os.environ.get('STAGE', 1))")
    stop(scalar)
    scalar.start(job=9, restart=1).succeeds()
    stop(scalar, *second, restart=1, env={"STAGE": 2})
    assert scalar.steps(latest=True) == [0, 1, 2]
    assert (
        "finished before its job was requeued" in scalar.start(job=9, restart=2).succeeds().output
    )
    assert not scalar.steps(latest=True)
    scalar.start(*second, job=9, restart=2, env={"STAGE": 2}).succeeds()
    assert scalar.steps(latest=True)[0] == 3
    assert sorted(map(tuple, map(scalar.labels, scalar.cwd.glob("**/model_final.pth")))) == [
        (1,),
        (2,),
    ]


@pytest.mark.long
def test_a_script_that_writes_each_experiment_into_one_file_is_never_passed_over(scalar):
    scalar.start(job=9).succeeds()
    scalar.edit("train['output_dir'] = 'next'; model.label = 2")
    scalar.start(job=9, restart=1).fails("a config file of its own")


@pytest.mark.long
def test_what_cannot_be_put_back_is_never_mixed_in(scalar):
    scalar.edit("model.label = '${oc.decode:${oc.env:LABEL}}'")
    stop(scalar, "dataloader.train.pin_memory=false", env={"LABEL": 1})
    before = scalar.files("*.pth")
    scalar.start("dataloader.train.pin_memory=false", job=9, restart=1, env={"LABEL": 2}).fails(
        "model.label has"
    )
    scalar.start("optimizer.lr=0.5", job=9, restart=1, env={"LABEL": 1}).fails(
        "optimizer.lr was 0.01"
    )
    assert scalar.files("*.pth") == before
    scalar.start("dataloader.test.num_workers=0", job=9, restart=1, env={"LABEL": 1}).succeeds()
    assert scalar.steps(latest=True)[0] == 3


@pytest.mark.long
def test_a_resume_with_a_new_rate_can_be_requeued_before_it_has_saved(scalar):
    stop(scalar, job=8)
    scalar.start("--resume", "optimizer.lr=0.02", job=9, faults={"step 3": "SIGKILL"}).wait()
    scalar.start("--resume", "optimizer.lr=0.02", job=9, restart=1).succeeds()
    assert json.loads(scalar.files()["metrics.json"].splitlines()[-2])["lr"] == 0.02


@pytest.mark.long
def test_a_drawn_seed_outlasts_a_kill_before_the_first_checkpoint(scalar):
    scalar.start("train.seed=None", job=9, faults={"step 1": "SIGKILL"}).wait()
    seed = scalar.recorded("train.seed")
    scalar.start("train.seed=None", job=9, restart=1).succeeds()
    assert (scalar.steps(latest=True)[0], scalar.recorded("train.seed")) == (0, seed)


@pytest.mark.long
def test_a_resume_and_status_say_which_code_has_changed(scalar, capsys):
    (scalar.cwd / "pack").mkdir()
    for name in ("pack/heads.py", "pack/late.py", "pack/unused.py"):
        (scalar.cwd / name).write_text("A = 1")
    scalar.edit("import sys; sys.path.append(os.getcwd()); import pack.heads")
    scalar.edit("Scorer.reset = lambda _: __import__('pack.late')")
    git = ["git", "-C", scalar.cwd, "-c", "user.name=test", "-c", "user.email="]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    stop(scalar, job=None)
    for name in ("heads", "late", "unused"):
        (scalar.cwd / f"pack/{name}.py").write_text("A = 22")
    assert "stopped: pack/heads.py, pack/late.py." in scalar.start("--resume").succeeds().output
    main(["status", str(scalar.folder)])
    shown = f"{commit[:12]}\ncode changed before iteration 3: pack/heads.py, pack/late.py"
    assert shown in capsys.readouterr().out
