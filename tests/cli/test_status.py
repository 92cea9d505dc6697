import json
import shutil

import pytest

from d2dist.cli import main
from d2dist.cluster.job import Job
from d2dist.output_dir.attempts import NAME, Attempt, AttemptLine, read_attempts
from tests.commands import Command
from tests.released.record import HERE
from tests.support import PYTHON


@pytest.fixture
def status(capsys):
    def ask(folder, *flags):
        assert main(["status", str(folder), *flags]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in flags else text

    return ask


def spans(found):
    keys = "start_step", "end_step", "steps_lost", "state"
    return [tuple(each[key] for key in keys) for each in found["attempts"]]


@pytest.mark.long
def test_a_run_through_all_its_states(run, status, tmp_path):
    first = run.start("model.step_s=0.02", faults={"step 3": (0, 200)})
    first.until(lambda: run.trace("step 3"))
    found = status(run.folder, "--json")
    assert (found["state"], found["steps"], found["max_iter"]) == ("running", 3, 20)
    assert found["seconds_left"] > 17 * 0.02
    first.kill()
    first.wait()
    assert status(run.folder).startswith("failed: 3 of 20 steps")

    run.start("--resume", faults={"step 4": (0, "SIGUSR1")}).wait()
    assert "stopped: SIGUSR1" in status(run.folder)
    run.start("--resume", faults={"step 11": (0, "raise")}).wait()
    assert "failed: RuntimeError: object store" in status(run.folder)
    run.start("--resume").succeeds()

    files = {each: each.stat().st_mtime_ns for each in run.folder.iterdir()}
    found = status(run.folder, "--json", "--plot", str(tmp_path / "run.png"))
    assert (found["state"], found["seconds_left"]) == ("finished", None)
    assert spans(found)[-3:] == [(0, 5, 0, "stopped"), (5, 11, 3, "failed"), (8, 20, 0, "finished")]
    assert min(found["seconds"][k] for k in ("training", "data", "saving", "evaluating")) > 0
    score = found["scores"]["toy/score"]
    assert (score["latest"], score["best"]) == (run.scores()[20], max(run.scores().values()))
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    assert files == {each: each.stat().st_mtime_ns for each in run.folder.iterdir()}

    (run.folder / NAME).unlink()  # as release 0.1.0 would have left it
    unrecorded = status(run.folder, "--json")
    assert (spans(unrecorded), unrecorded["max_iter"]) == ([(0, 20, 0, "finished")], 20)
    assert unrecorded["scores"] == found["scores"]


@pytest.mark.parametrize(
    ("ended", "answer", "state"),
    [
        ("stopped", "echo JobState=PENDING Restarts=1", "queued"),
        ("stopped", "echo JobState=RUNNING Restarts=1", "running"),
        ("stopped", "echo JobState=RUNNING Restarts=0", "stopped"),
        ("stopped", "exec /bin/sleep 60", "stopped"),
        ("running", "echo JobState=RUNNING Restarts=0", "running"),
        ("running", "echo JobState=NODE_FAIL Restarts=0", "failed"),
        ("running", "exit 1", "failed"),
    ],
)
def test_what_slurm_says(tmp_path, scontrol, status, ended, answer, state):
    scontrol(answer)
    attempt = Attempt(0, 9, 5, state=ended, job="7", restart=0, nodes=["far"], updated=2e9)
    AttemptLine(tmp_path).write(attempt)
    assert status(tmp_path, "--json")["state"] == state


def test_an_arrays_element_is_named_as_squeue_does(tmp_path, scontrol, status):
    scontrol("echo JobId=9 ArrayJobId=7 ArrayTaskId=3 JobState=RUNNING Restarts=0")
    env = {"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}
    assert Job.from_env(env).listed_id() == "7_3"
    AttemptLine(tmp_path).write(Attempt(0, 9, job="9"))  # as 0.2 recorded it
    assert "(job 7_3)" in status(tmp_path)
    scontrol("echo JobId=9 JobState=RUNNING")  # an element has submitted this job
    assert Job.from_env(env).listed_id() == "9"


def test_a_line_that_a_kill_cut_short_spoils_no_other(tmp_path):
    (tmp_path / NAME).write_text('{"version": 1, "start_')
    (line := AttemptLine(tmp_path)).write(Attempt(0, 1, reason="a long one"))
    line.write(Attempt(0, 2))
    assert read_attempts(tmp_path) == [Attempt(0, 2)]


def test_a_released_folder_needs_no_torch_and_another_is_refused(tmp_path, capsys):
    folder = shutil.copytree(HERE / "format_1" / "train", tmp_path / "run")
    code = "import sys; sys.modules['torch'] = None; from d2dist.cli import main; exit(main())"
    assert "stopped: 6 steps" in Command(PYTHON, "-c", code, "status", folder).succeeds().output
    assert main(["status", str(tmp_path / "absent")]) == 1
    assert "holds no run" in capsys.readouterr().err
