"""`plan_start`, with no process and no file."""

import dataclasses
import random
from pathlib import Path

import pytest

from d2dist import D2DistError
from d2dist.cluster.job import JobAttempt
from d2dist.output_dir.record import Command, Record
from d2dist.start.history import History, JobRun
from d2dist.start.plan import Experiment, Mode, ResumePoint, plan_start

FRESH, RESUME, REQUEUE, FINISHED = Mode
USUAL = {"optimizer.lr": 0.1, "train.seed": 1}


def command(*typed, values=(), code="1", **fields):
    config = USUAL | dict(values) | dict(word.split("=") for word in typed)
    usual = {"config_file": "/config.py", "ranks": 2, "sources": {"net.py": {"digest": code}}}
    return Command(**{"overrides": list(typed), "config": config} | usual | fields)


def ran(folder, *typed, restart=0, moved=False, reached=False, **fields):
    """A command of an earlier attempt, which is its folder's only one."""
    own = command(*typed, job=JobAttempt("main/7", restart), **fields)
    place = Path(folder, "previous-1" * moved)
    return JobRun(Path(folder), own, Record(commands=[own]), place, reached)


def done(*args, **fields):
    return ran(*args, is_finished=True, **fields)


def plan(runs, folder, now, resume=False, saved=None, **asked):
    def newest_in(place, mode):
        return None if mode is FRESH else ResumePoint(place / "model.pth", 5, 3, config=saved)

    history = History(tuple(runs), frozenset(run.folder for run in runs))
    return plan_start(history, Experiment(Path(folder), now, **asked), resume, newest_in)


SEED_2, SCRIPT = {"train.seed": 2}, {"config_file": None}
CLOCK = {"environment": "the same"}
MOVED = [{"model.words": {"path": path, "contents": "file 1"}} for path in ("/1/w", "/2/w")]
TOKENS = [{"model.token": {"object": "${oc.env:T}", "digest": digest}} for digest in "12"]
IGNORED = {"d2dist.resume.ignore": ["*.token"]}

# What the job has run, the command's folder, the command, and the mode and folder or the refusal.
TABLE = {
    "a first attempt": ([], "a", command(), (FRESH, "a")),
    "stopped": ([ran("a")], "a", command(), (REQUEUE, "a")),
    "finished": ([done("a")], "a", command(), (FINISHED, "a")),
    "a second time in one attempt": ([done("a", reached=True)], "a", command(), (FRESH, "a")),
    "the script's retry": ([ran("a", reached=True)], "a", command(), (REQUEUE, "a")),
    "more workers": ([ran("a")], "a", command("dataloader.train.num_workers=9"), (REQUEUE, "a")),
    "moved data": ([ran("a", values=MOVED[0])], "a", command(values=MOVED[1]), (REQUEUE, "a")),
    "another typed rate": ([ran("a")], "a", command("optimizer.lr=9"), "optimizer.lr was 0.1"),
    "edited code": ([ran("a")], "a", command(code="2"), "net.py was edited"),
    "a new token": ([ran("a", values=TOKENS[0])], "a", command(values=TOKENS[1]), "resume.ignore"),
    "an ignored token": (
        [ran("a", values=TOKENS[0])],
        "a",
        command(values=TOKENS[1] | IGNORED),
        (REQUEUE, "a"),
    ),
    "a value that follows the ranks": (
        [ran("a")],
        "a",
        command(values=SEED_2, ranks=4),
        "seed was",
    ),
    "finished, with a seed from a variable": ([done("a")], "a", command(values=SEED_2), "another"),
    "finished, with a seed from the clock": (
        [done("a", **CLOCK)],
        "a",
        command(values=SEED_2, **CLOCK),
        (FINISHED, "a"),
    ),
    "a folder and a seed from the clock": (
        [ran("1230", **CLOCK)],
        "1231",
        command(values=SEED_2, **CLOCK),
        (REQUEUE, "1230"),
    ),
    "finished, with another typed token": (
        [done("a", "model.token=1")],
        "a",
        command("model.token=2"),
        "another config",
    ),
    "another file after a skipped stage": (
        [done("a", **CLOCK)],
        "a",
        command(values=SEED_2, config_file="/other.py", **CLOCK),
        (FRESH, "a"),
    ),
    "a function that reads the clock": (
        [ran("a", values={"model.f": {"object": "f", "source": "1"}})],
        "a",
        command(values={"model.f": {"object": "f", "source": "2"}}),
        (REQUEUE, "a"),
    ),
    "a stage that another has displaced": ([ran("a", moved=True)], "a", command(), "Another exp"),
    "finished, and displaced by another job": ([done("a", moved=True)], "a", command(), "Another"),
    "the first of two stages in a folder": (
        [done("a", moved=True), ran("a", "model.stage=2")],
        "a",
        command(),
        (FINISHED, "a"),
    ),
    "the second stage, not yet begun": (
        [done("a", reached=True)],
        "a",
        command("model.stage=2"),
        (FRESH, "a"),
    ),
    "an unfinished run goes before a finished one": (
        [done("a", moved=True), ran("a")],
        "a",
        command(),
        (REQUEUE, "a"),
    ),
    "a dated folder": ([ran("1230")], "1231", command(), (REQUEUE, "1230")),
    "a random folder": ([ran("xq")], "zv", command(), (REQUEUE, "xq")),
    "a dated folder, finished": ([done("1230")], "1231", command(), "SLURM_JOB_ID"),
    "a folder and a seed from a variable": (
        [ran("1230")],
        "1231",
        command(values=SEED_2),
        "SLURM_JOB_ID",
    ),
    "two alike in dated folders": ([done("1"), ran("2")], "3", command(), "SLURM_JOB_ID"),
    "a loop's next repeat": ([done("run1", reached=True)], "run2", command(), (FRESH, "run2")),
    "digits that are no date": (
        [done("from_0004999", "train.init_checkpoint=0004999.pth")],
        "from_0009999",
        command("train.init_checkpoint=0009999.pth"),
        (FRESH, "from_0009999"),
    ),
    "the next seed from the environment": (
        [done("s1")],
        "s2",
        command(values=SEED_2),
        (FRESH, "s2"),
    ),
    "another command beside a stopped one": ([ran("a")], "b", command("model.x=1"), (FRESH, "b")),
    "a third start from scratch": (
        [ran("1", "model.name=1"), ran("2", "model.name=2", restart=1)],
        "3",
        command("model.name=3"),
        "SLURM_JOB_ID",
    ),
    "a finished script": ([done("a", **SCRIPT)], "a", command(**SCRIPT), (REQUEUE, "a")),
    "a script's dated folder": ([ran("1", **SCRIPT)], "2", command(**SCRIPT), "SLURM_JOB_ID"),
    "a script's value": ([ran("a", **SCRIPT)], "a", command(values=SEED_2, **SCRIPT), "seed was"),
    "a job of an earlier release": ([ran("a", overrides=None)], "a", command(), (REQUEUE, "a")),
}


@pytest.mark.parametrize(("runs", "folder", "now", "outcome"), TABLE.values(), ids=TABLE)
def test_which_run_a_command_is(runs, folder, now, outcome):
    if isinstance(outcome, str):
        with pytest.raises(D2DistError, match=outcome):
            plan(runs, folder, now)
    else:
        found = plan(runs, folder, now)
        assert (found.mode, str(found.folder)) == outcome


def test_a_requeue_puts_a_value_from_the_clock_back():
    found = plan([ran("a")], "a", command(values=SEED_2), saved=USUAL)
    assert [(change.key, change.old) for change in found.undone] == [("train.seed", 1)]
    assert (found.command.config, found.changes) == (USUAL, [])


def test_the_seed_is_the_checkpoints_or_else_a_spare_one():
    assert plan([], "a", command(), resume=True, spare_seed=9).seed == 3
    assert plan([], "a", command(), spare_seed=9).seed == 9


@pytest.mark.parametrize(
    ("typed", "asked", "refusal"),
    [
        ("optimizer.lr=9", {"max_iter": 6}, None),
        ("optimizer.lr=9", {"max_iter": 5}, "no step to train"),
        ("optimizer.lr=9", {"max_iter": 5, "allow_changes": True}, None),
        ("train.init_checkpoint=", {"max_iter": 5}, None),
        ("train.init_checkpoint=other.pth", {"max_iter": 5}, "no step to train"),
        ("train.seed=-1", {"max_iter": 5, "open_keys": ["train.seed"]}, None),
        ("dataloader.test.dataset.names=night", {"max_iter": 5}, None),
        ("train.log_period=1", {"max_iter": 4}, "already trained for 5"),
    ],
)
def test_a_resume_needs_a_step_or_the_same_training(typed, asked, refusal):
    if refusal:
        with pytest.raises(D2DistError, match=refusal):
            plan([], "a", command(typed), True, USUAL, **asked)
    else:
        assert plan([], "a", command(typed), True, USUAL, **asked).mode is RESUME


def run_job(rng, stages, is_dated, skips_finished):
    """Run a batch script until it ends. Returns each stage's command, and all that were begun."""
    runs, results = [], {}
    for restart in range(99):
        runs = [dataclasses.replace(run, is_reached=False) for run in runs]
        for number, (name, typed, values) in enumerate(stages):
            folder, now = Path(f"{restart}/" * is_dated + name), command(*typed, values=values)
            if skips_finished and number in results and not is_dated:
                continue
            now.job = JobAttempt("main/7", restart)
            found = plan(runs, folder, now)
            own = next((run.command for run in runs if run.command.id == found.command.id), now)
            assert own.config == now.config  # no stage goes on with another's run, or passes for it
            if found.mode is FRESH:
                aside = folder / "previous"
                runs = [
                    dataclasses.replace(r, place=aside) if r.folder == folder else r for r in runs
                ]
                runs.append(JobRun(folder, now, Record(commands=[now]), folder))
            runs = [
                dataclasses.replace(r, is_reached=True) if r.command is own else r for r in runs
            ]
            if not own.is_finished and rng.random() < 0.5:
                break
            own.is_finished, results[number] = True, own
            if rng.random() < 0.2:
                break
        else:
            return results, runs
    raise AssertionError("The job never ends.")


@pytest.mark.parametrize("seed", range(8))
def test_each_stage_of_any_script_is_trained_once_or_the_job_is_refused(seed):
    rng = random.Random(seed)
    for _ in range(100):
        count, is_dated, skips = rng.randint(1, 4), rng.random() < 0.3, rng.random() < 0.5
        shares_a_folder, told_by = not skips and rng.random() < 0.5, rng.choice("tve")
        stages = [
            (
                "out" if shares_a_folder else f"out_{n:07d}",
                [f"model.stage={n}"] * (told_by == "t"),  # what is typed
                {"model.stage": n} if told_by == "v" else {},  # a variable, or else nothing
            )
            for n in range(count)
        ]
        if shares_a_folder and told_by == "e":
            continue
        try:
            results, runs = run_job(rng, stages, is_dated, skips)
        except D2DistError as error:
            assert "SLURM_JOB_ID" in str(error)
            assert is_dated or (skips and told_by == "e")
            continue
        assert len({own.id for own in results.values()}) == count == len(runs)
