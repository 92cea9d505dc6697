"""Stops and requeues on real SLURM. A requeued job waits about 20 s, so none of these is quick."""

import shutil
import time
from datetime import datetime
from pathlib import Path

import pytest

from tests.support import PYTHON, wait_until

THREE_RANKS = ("-N2", "-n3")
ENDLESS = ("train.max_iter=9999", "train.eval_period=0", "dataloader.train.num_workers=0")


class Job:
    """A run in a batch job, with the waits and checks that these tests share."""

    def __init__(self, cluster, run, *overrides, options=("-n1",), env=None, faults=None):
        words = f'train.output_dir="{run.folder}"', "model.step_s=0.3", *overrides
        self._job = run.start(*words, launch=cluster.batch(*options), env=env, faults=faults)
        self.cluster, self.run, self.id = cluster, run, self._job.id

    @property
    def output(self):
        return self._job.output

    def after_steps(self, count):
        wait_until(lambda: len(self.run.steps()) >= count, explain=lambda: self.output)
        return self

    def assert_is_requeued(self, reason):
        wait_until(lambda: "The run has stopped" in self.output, explain=lambda: self.output)
        assert "its job is requeued" in self.output, self.output[-3000:]
        assert f"Stopping after iteration {self.run.steps()[-1]}, on {reason}" in self.output
        assert self.cluster.field(self.id, "Restarts") == "1"

    def assert_ends(self, state, restarts):
        found = self.cluster.final_state(self.id, 360), self.cluster.field(self.id, "Restarts")
        assert found == (state, str(restarts)), self.output[-5000:]

    def assert_ends_as_if_uninterrupted(self, ranks, *overrides, restarts=1):
        self.assert_ends("COMPLETED", restarts)
        uninterrupted = self.run.beside("uninterrupted")
        uninterrupted.start(f"--num-gpus={ranks}", *overrides).succeeds()
        self.run.assert_ends_like(uninterrupted)
        assert self.run.steps() == uninterrupted.steps()
        assert self.output.count("Starting training from iteration") == 1 + restarts


@pytest.mark.long
def test_a_preempted_run_comes_back_and_ends_bit_identical(cluster, run):
    job = Job(cluster, run, options=THREE_RANKS).after_steps(3)
    cluster.sbatch("-p", "high", "-N4", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    # From 24.05 on, SLURM still counts the job as preempted when it ends, and runs it once more.
    job.assert_ends_as_if_uninterrupted(
        3, restarts=1 + (cluster.ask("sinfo", "-V").split()[-1] > "24")
    )


@pytest.mark.long
def test_scancel_saves_and_stays_cancelled(cluster, run):
    job = Job(cluster, run).after_steps(2)
    cluster.ask("scancel", job.id)
    job.assert_ends("CANCELLED", restarts=0)
    assert run.checkpoints()[-1] == f"model_{run.steps()[-1]:07d}"
    assert "not requeued: it was cancelled" in job.output


@pytest.mark.long
def test_only_the_stopped_element_of_an_array_is_requeued(cluster, run):
    # Element 0 only waits. Element 1, the last, has the array's own id.
    script = 'if [ "$SLURM_ARRAY_TASK_ID" = 0 ]; then sleep 300; else srun {command}; fi'
    words = "model.step_s=1", "train.max_iter=999"
    sbatch = cluster.batch("--array=0-1", wrap=script)
    array = run.start(*words, launch=sbatch, faults={"step 1": (0, "SIGUSR1")}).id
    wait_until(lambda: run.checkpoints() and cluster.field(f"{array}_1", "Restarts") == "1")
    assert [cluster.field(f"{array}_0", name) for name in ("JobState", "Restarts")] == [
        "RUNNING",
        "0",
    ]


@pytest.mark.long
def test_preemption_that_cancels_is_no_scancel(cluster, run):
    job = Job(cluster, run, *ENDLESS, options=("-n1", "-p", "low")).after_steps(2)
    cluster.sbatch("-p", "high", "-N4", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    job.assert_is_requeued("SIGTERM")


@pytest.mark.long
@pytest.mark.parametrize("to", ["", pytest.param("B:", marks=pytest.mark.slow)])
def test_term_as_a_warning_of_the_time_limit_requeues(cluster, run, to):
    options = ("-n1", "--time=60", f"--signal={to}TERM@900")
    job = Job(cluster, run, *ENDLESS, options=options).after_steps(1)
    cluster.ask("scontrol", "update", f"JobId={job.id}", "TimeLimit=15")
    job.assert_is_requeued("SIGTERM")


@pytest.mark.long
def test_a_job_from_a_requeued_array_task_does_not_take_its_state(cluster, run):
    parent = cluster.sbatch("--array=3", "-o", "/dev/null", "--wrap", "true")
    cluster.final_state(parent)
    inherited = {"SLURM_ARRAY_JOB_ID": parent, "SLURM_ARRAY_TASK_ID": 3, "SLURM_RESTART_COUNT": 5}
    # With no checkpoint yet, five restarts would be five attempts without progress.
    job = Job(cluster, run, *ENDLESS, env=inherited, faults={"dataset": (0, "SIGUSR1")})
    wait_until(lambda: "The run has stopped" in job.output, explain=lambda: job.output)
    assert "its job is requeued" in job.output, job.output[-3000:]
    assert [cluster.field(each, "Restarts") for each in (job.id, parent)] == ["1", "0"]


@pytest.mark.long
def test_a_requeue_that_kills_its_own_scontrol_is_reported_as_one(cluster, run, tmp_path):
    real = shutil.which("scontrol")
    (slow := tmp_path / "scontrol").write_text(
        f'#!/bin/bash\n{real} "$@" || exit\n[ "$1" != requeue ] || exec sleep 5\n'
    )
    slow.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{Path(PYTHON).parent}:{Path(real).parent}:/usr/bin:/bin"}
    job = Job(cluster, run, *ENDLESS, env=env, faults={"step 1": (0, "SIGUSR1")})
    job.assert_is_requeued("SIGUSR1")


@pytest.mark.slow
def test_scancel_in_the_grace_time_stays_cancelled(cluster, run):
    job = Job(cluster, run, *ENDLESS, faults={"step 1": (0, 8)}).after_steps(2)
    cluster.sbatch("-p", "high", "-N4", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    wait_until(lambda: cluster.field(job.id, "PreemptTime") != "None")
    # d2dist takes an end within a second of PreemptTime for SLURM's, and not for an scancel.
    preempted = datetime.fromisoformat(cluster.field(job.id, "PreemptTime")).timestamp()
    wait_until(lambda: time.time() > preempted + 2.5)
    cluster.ask("scancel", job.id)
    job.assert_ends("CANCELLED", restarts=0)
    assert "not requeued: it was cancelled" in job.output


@pytest.mark.slow
def test_scontrol_requeue(cluster, run):
    job = Job(cluster, run, options=THREE_RANKS).after_steps(3)
    cluster.ask("scontrol", "requeue", job.id)
    job.assert_ends_as_if_uninterrupted(3)


@pytest.mark.long
def test_a_time_limit_needs_no_signal_line(cluster, run):
    """The job stops after 90 s of its 120. Its second attempt has time for the rest."""
    longer = "train.max_iter=92", "train.eval_period=0"
    job = Job(cluster, run, *longer, "model.step_s=1", options=(*THREE_RANKS, "--time=2"))
    wait_until(lambda: "The run has stopped" in job.output, explain=lambda: job.output)
    cluster.ask("scontrol", "update", f"JobId={job.id}", "TimeLimit=10")
    job.assert_ends_as_if_uninterrupted(3, *longer)
    assert "the approach of the job's time limit" in job.output


@pytest.mark.slow
def test_a_job_that_makes_no_progress_is_given_up(cluster, run):
    hopeless = ("d2dist.preemption.margin_s=59", "d2dist.preemption.max_stalled_attempts=2")
    job = Job(cluster, run, *hopeless, options=("--time=1",), faults={"dataset": (0, 50)})
    job.assert_ends("FAILED", restarts=1)
    assert "2 attempts in a row made no progress" in job.output


@pytest.mark.slow
@pytest.mark.parametrize(("option", "override"), [("--no-requeue", "true"), ("--requeue", "false")])
def test_where_requeueing_is_forbidden_it_says_how_to_continue(cluster, run, option, override):
    word, faults = f"d2dist.preemption.requeue={override}", {"step 1": (0, "SIGUSR1")}
    job = Job(cluster, run, word, options=(option,), faults=faults)
    job.assert_ends("FAILED", restarts=0)
    assert run.checkpoints() == ["model_0000001"]
    assert "--resume" in job.output
