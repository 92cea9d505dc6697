"""A requeue restarts a job's script, and each of its commands goes on as it started."""

import json
import subprocess

import pytest

from d2dist.cli import main
from d2dist.output_dir.commands import earlier_start
from d2dist.output_dir.record import Command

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
    assert "base.py changed since" in scalar.start(job=9, restart=1).succeeds().output
    assert (scalar.steps(latest=True), scalar.labels()) == ([3, 4, 5, 6, 7], {1})
    assert (scalar.record()["config"]["optimizer.lr"], scalar.record()["code_changes"]) == (
        0.01,
        [],
    )


@pytest.mark.parametrize("is_typed", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_folder_and_a_seed_from_the_clock(scalar, is_typed):
    scalar.edit(
        "now = os.environ['NOW']; train.update(output_dir=f'runs/{now}', seed=int(now[-2:]))"
    )
    if not is_typed:
        scalar.edit("dataloader['evaluator'].folder = train['output_dir']")
    words = [[f"train.output_dir=runs/{now}"] * is_typed for now in ("1230-0101", "1231-0002")]
    stop(scalar, *words[0], env={"NOW": "1230-0101"})
    scalar.start(*words[1], job=9, restart=1, env={"NOW": "1231-0002"}).succeeds()
    assert scalar.steps(latest=True)[0] == 3
    assert {each.resolve().name for each in (scalar.cwd / "runs").iterdir()} == {"1230-0101"}


@pytest.mark.long
def test_a_typed_folder_that_is_never_the_same_ends_in_an_error(scalar):
    for restart, name in enumerate("ab"):
        stop(scalar, f"train.output_dir={name}", restart=restart)
    scalar.start("train.output_dir=c", job=9, restart=2).fails("from scratch in a new folder")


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
def test_an_edit_makes_no_stage_pass_for_another(scalar):
    scalar.edit("train['output_dir'] = 'out' + os.environ['STAGE']")
    scalar.start(job=9, env={"STAGE": 1}).succeeds()
    stop(scalar, env={"STAGE": 2})
    scalar.edit("# a comment")
    for stage, first_step in [(3, 0), (2, 3)]:
        scalar.start(job=9, restart=1, env={"STAGE": stage}).succeeds()
        assert scalar.steps(latest=True)[0] == first_step


@pytest.mark.long
def test_a_script_whose_stages_share_a_dated_folder(scalar):
    def stage(name, now, **options):
        words = [f"train.init_checkpoint=runs/{now}/a/model_final.pth"] * (name == "b")
        return scalar.start(
            f"train.output_dir=runs/{now}/{name}", *words, job=9, **options, env={"NOW": now}
        )

    scalar.edit("train['seed'] = int(os.environ['NOW'][-2:])")
    stage("a", "1230-0101").succeeds()
    for restart, now in enumerate(["1230-0202", "1230-0303"], 1):
        stage("a", now, restart=restart).succeeds()
        assert not scalar.steps(latest=True)
        ended = stage("b", now, restart=restart, faults=STOP).wait()
        assert ended.status == (75 if restart == 1 else 0)
    assert scalar.steps(latest=True)[0] == 3
    assert (scalar.cwd / "runs/1230-0303/b/model_final.pth").exists()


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
    seed = scalar.record()["config"]["train.seed"]
    scalar.start("train.seed=None", job=9, restart=1).succeeds()
    assert (scalar.steps(latest=True)[0], scalar.record()["config"]["train.seed"]) == (0, seed)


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
