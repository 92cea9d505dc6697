"""A requeue restarts a job's script, and each of its commands goes on as it started."""

import json
import subprocess

import pytest

from d2dist.cli import main
from d2dist.output_dir.commands import earlier_start
from d2dist.output_dir.record import Command

STOP = {"FATE": "SIGUSR1 2"}


def stop(lab, *words, **options):
    ended = lab.train(*words, **{"job": 9, **STOP, **options})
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
def test_it_goes_on_whatever_became_of_its_files(lab, edit):
    (base := lab.path / "base.py").write_text("shared = dict(lr=0.01)")
    lab.edit("from .base import shared\noptimizer.lr = shared.lr")
    stop(lab)
    base.write_text("shared = dict(lr=0.5)")
    lab.edit(edit) if edit else lab.config.unlink()
    assert "base.py changed since" in lab.train(job=9, restart=1).succeeds().output
    assert (lab.steps(), lab.labels()) == ([3, 4, 5, 6, 7], {1})
    assert (lab.record()["config"]["optimizer.lr"], lab.record()["code_changes"]) == (0.01, [])


@pytest.mark.parametrize("is_typed", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_folder_and_a_seed_from_the_clock(lab, is_typed):
    lab.edit("now = os.environ['NOW']; train.update(output_dir=f'runs/{now}', seed=int(now[-2:]))")
    if not is_typed:
        lab.edit("dataloader['evaluator'].folder = train['output_dir']")
    words = [[f"train.output_dir=runs/{now}"] * is_typed for now in ("1230-0101", "1231-0002")]
    stop(lab, *words[0], NOW="1230-0101")
    lab.train(*words[1], job=9, restart=1, NOW="1231-0002").succeeds()
    assert lab.steps()[0] == 3
    assert {each.resolve().name for each in (lab.path / "runs").iterdir()} == {"1230-0101"}


@pytest.mark.long
def test_a_typed_folder_that_is_never_the_same_ends_in_an_error(lab):
    for restart, name in enumerate("ab"):
        stop(lab, f"train.output_dir={name}", restart=restart)
    lab.train("train.output_dir=c", job=9, restart=2).fails("from scratch in a new folder")


@pytest.mark.long
@pytest.mark.parametrize(
    "second",
    [["model.label=2"], ["model.label=2", "train.output_dir=other"], []],
    ids=["in one folder", "in two", "told apart by the environment"],
)
def test_two_stages_that_are_each_stopped(lab, second):
    lab.edit("model.label = int(os.environ.get('STAGE', 1))")
    stop(lab)
    lab.train(job=9, restart=1).succeeds()
    stop(lab, *second, restart=1, STAGE=2)
    assert lab.steps() == [0, 1, 2]
    assert "finished before its job was requeued" in lab.train(job=9, restart=2).succeeds().output
    assert not lab.steps()
    lab.train(*second, job=9, restart=2, STAGE=2).succeeds()
    assert lab.steps()[0] == 3
    assert sorted(map(tuple, map(lab.labels, lab.path.glob("**/model_final.pth")))) == [(1,), (2,)]


@pytest.mark.long
def test_an_edit_makes_no_stage_pass_for_another(lab):
    lab.edit("train['output_dir'] = 'out' + os.environ['STAGE']")
    lab.train(job=9, STAGE=1).succeeds()
    stop(lab, STAGE=2)
    lab.edit("# a comment")
    for stage, first_step in [(3, 0), (2, 3)]:
        lab.train(job=9, restart=1, STAGE=stage).succeeds()
        assert lab.steps()[0] == first_step


@pytest.mark.long
def test_a_script_whose_stages_share_a_dated_folder(lab):
    def stage(name, now, **options):
        words = [f"train.init_checkpoint=runs/{now}/a/model_final.pth"] * (name == "b")
        return lab.train(f"train.output_dir=runs/{now}/{name}", *words, job=9, NOW=now, **options)

    lab.edit("train['seed'] = int(os.environ['NOW'][-2:])")
    stage("a", "1230-0101").succeeds()
    for restart, now in enumerate(["1230-0202", "1230-0303"], 1):
        stage("a", now, restart=restart).succeeds()
        assert not lab.steps()
        assert stage("b", now, restart=restart, **STOP).status == (75 if restart == 1 else 0)
    assert lab.steps()[0] == 3
    assert (lab.path / "runs/1230-0303/b/model_final.pth").exists()


@pytest.mark.long
def test_what_cannot_be_put_back_is_never_mixed_in(lab):
    lab.edit("model.label = '${oc.decode:${oc.env:LABEL}}'")
    stop(lab, "dataloader.train.pin_memory=false", LABEL=1)
    before = lab.files("*.pth")
    lab.train("dataloader.train.pin_memory=false", job=9, restart=1, LABEL=2).fails(
        "model.label has"
    )
    lab.train("optimizer.lr=0.5", job=9, restart=1, LABEL=1).fails("optimizer.lr was 0.01")
    assert lab.files("*.pth") == before
    lab.train("dataloader.test.num_workers=0", job=9, restart=1, LABEL=1).succeeds()
    assert lab.steps()[0] == 3


@pytest.mark.long
def test_a_resume_with_a_new_rate_can_be_requeued_before_it_has_saved(lab):
    stop(lab, job=8)
    lab.train("--resume", "optimizer.lr=0.02", job=9, FATE="SIGKILL 3")
    lab.train("--resume", "optimizer.lr=0.02", job=9, restart=1).succeeds()
    assert json.loads(lab.files()["metrics.json"].splitlines()[-2])["lr"] == 0.02


@pytest.mark.long
def test_a_drawn_seed_outlasts_a_kill_before_the_first_checkpoint(lab):
    lab.train("train.seed=None", job=9, FATE="SIGKILL 1")
    seed = lab.record()["config"]["train.seed"]
    lab.train("train.seed=None", job=9, restart=1).succeeds()
    assert (lab.steps()[0], lab.record()["config"]["train.seed"]) == (0, seed)


def command(folder, restart, **facts):
    return Command("/9", restart, "words", folder, **facts)


@pytest.mark.parametrize(
    ("earlier", "now", "is_the_same"),
    [
        (command("/a", 0), command("/a", 0), False),
        (command("/a", 1), command("/a", 1), True),
        (command("/a", 1, is_finished=True), command("/a", 1), False),
        (command("/a", 0), command("/a", 1, values_digest="2"), True),
        (command("/2026/run1", 0), command("/2026/run2", 1), False),
        (command("/12-30/23-59", 0), command("/12-31/00-04", 1), True),
        (command("/Dec31_23-59", 0, is_finished=True), command("/Jan01_00-04", 1), True),
        (command("/s1001", 0, is_finished=True), command("/s1002", 1), False),
        (command("/a", 0, is_finished=True), command("/a", 1, values_digest="2"), False),
    ],
)
def test_which_command_starts_again(earlier, now, is_the_same):
    assert (earlier_start([earlier], lambda _: now) is earlier) is is_the_same


@pytest.mark.long
def test_a_resume_and_status_say_which_code_has_changed(lab, capsys):
    (lab.path / "pack").mkdir()
    for name in ("pack/heads.py", "pack/late.py", "pack/unused.py"):
        (lab.path / name).write_text("A = 1")
    lab.edit("sys.path.append(os.getcwd()); import pack.heads")
    lab.edit("Scorer.reset = lambda _: __import__('pack.late')")
    git = ["git", "-C", lab.path, "-c", "user.name=test", "-c", "user.email="]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    stop(lab, job=None)
    for name in ("heads", "late", "unused"):
        (lab.path / f"pack/{name}.py").write_text("A = 22")
    assert "stopped: pack/heads.py, pack/late.py." in lab.train("--resume").succeeds().output
    main(["status", str(lab.out)])
    shown = f"{commit[:12]}\ncode changed before iteration 3: pack/heads.py, pack/late.py"
    assert shown in capsys.readouterr().out
