"""Every fault names its rank, exits non-zero, and leaves no process behind."""

import os
import signal
import socket
import time

import pytest

from tests.commands import Command, Forked
from tests.launcher.probing import PROBE, step_of
from tests.support import PYTHON

ENDS_WITHIN_S = 15


def srun(cluster, tmp_path, *flags):
    return cluster.run("srun", "--label", "-N3", "-n3", PYTHON, PROBE, tmp_path, *flags)


def assert_ends(command, tmp_path, *phrases, after=0):
    command.until(lambda: (tmp_path / "0.json").exists())
    start = time.monotonic()
    command.fails(*phrases)
    assert time.monotonic() - start < after + ENDS_WITHIN_S
    command.leaves_nothing()


@pytest.mark.long
@pytest.mark.parametrize(("absent", "name"), [(2, "rank 2 (n3)"), (0, "rank 0 (n1)")])
def test_a_rank_never_arrives(cluster, tmp_path, absent, name):
    command = srun(cluster, tmp_path, f"--absent={absent}", "--startup-timeout=6").fails("n1:2")
    assert command.output.count(f"{name} never arrived") == 2
    command.leaves_nothing()


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "diagnosis"),
    [
        ("--fault=raise --at=1 --others-sleep", "rank 1 (n2) raised ZeroDivisionError"),
        ("--fault=raise --at=0", "rank 0 (n1) raised ZeroDivisionError"),
        ("--fault=kill --at=2", "rank 2 (n3) was killed"),
        ("--fault=kill --at=0 --others-sleep", "rank 0 (n1) was killed"),
        ("--fault=exit --at=1", "rank 1 (n2) raised SystemExit: 3"),
        ("--fault=return --at=1", "rank 1 (n2) returned while"),
    ],
)
def test_the_others_name_a_failed_rank_and_end(cluster, tmp_path, flags, diagnosis):
    command = srun(cluster, tmp_path, *flags.split())
    assert_ends(command, tmp_path)
    assert command.output.count(diagnosis) >= 2, command.output
    if "ZeroDivisionError" in diagnosis:
        assert f"[{diagnosis[:11]}] Traceback" in command.output


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--fault=stick --at=1", ["rank 1 (n2) is stuck", "in sleep_for_ever"]),
        ("--fault=hold --at=2", ["rank 2 (n3) is stuck", "in hold_the_gil"]),
        ("--fault=freeze --at=0", ["rank 0 (n1) is stuck"]),
    ],
)
def test_a_stuck_rank_is_shown_at_the_timeout(cluster, tmp_path, flags, phrases):
    command = srun(cluster, tmp_path, *flags.split(), "--timeout=5")
    assert_ends(command, tmp_path, *phrases, after=5)


@pytest.mark.long
@pytest.mark.smoke
def test_ranks_wait_for_an_evaluation_beyond_the_timeout(tmp_path):
    flags = ["--num-gpus=2", "--fault=evaluate", "--seconds=6", "--timeout=5"]
    Forked(PYTHON, PROBE, tmp_path, *flags).succeeds()


@pytest.mark.parametrize(
    ("flags", "diagnosis"),
    [
        ("--fault=raise --at=1", "raised ZeroDivisionError"),
        ("--fault=kill --at=0", "was killed, or crashed"),
        ("--fault=return --at=1", "returned while rank 0"),
        ("--fault=stick --at=1 --timeout=2", "in sleep_for_ever"),
    ],
)
def test_faults_among_tasks_on_this_machine(tmp_path, flags, diagnosis):
    steps = [step_of(rank, 3, os.getpid()) for rank in range(3)]
    tasks = [Forked(PYTHON, PROBE, tmp_path, *flags.split(), env=step) for step in steps]
    assert_ends(tasks[2], tmp_path, diagnosis)


def test_ranks_wait_for_an_evaluation_only_until_its_timeout(tmp_path):
    command = Forked(
        PYTHON, PROBE, tmp_path, "--num-gpus=2", "--fault=evaluate", "--eval-timeout=2"
    )
    assert_ends(command, tmp_path, f"rank 0 ({socket.gethostname()}) is stuck", "eval_timeout_s")


def test_the_coordinator_does_not_wait_for_ever_for_a_rank_that_stays(tmp_path):
    command = Forked(
        PYTHON, PROBE, tmp_path, "--num-gpus=2", "--fault=stay", "--at=1", "--timeout=2"
    )
    assert_ends(command, tmp_path, f"rank 1 ({socket.gethostname()}) is stuck", "in sleep_for_ever")


def test_a_spawned_rank_is_killed(tmp_path):
    command = Forked(PYTHON, PROBE, tmp_path, "--num-gpus=2", "--fault=kill", "--at=1")
    assert_ends(command, tmp_path, f"rank 1 ({socket.gethostname()}) was killed by signal 9")


@pytest.mark.long
@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGINT), (os.kill, signal.SIGKILL)],
    ids=["Ctrl-C", "INT to the parent", "KILL to the parent"],
)
def test_ending_a_local_run_ends_every_rank_and_worker(tmp_path, send, number):
    command = Command(PYTHON, PROBE, tmp_path, "--num-gpus=2", "--fault=stick", "--others-sleep")
    command.until(lambda: len(list(tmp_path.iterdir())) == 2)
    assert len(command.descendants()) >= 7
    send(command.process.pid, number)
    assert_ends(command, tmp_path)
