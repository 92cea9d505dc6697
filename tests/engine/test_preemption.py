"""Stops and requeues on real SLURM. A requeued job waits about 20 s, so most of these are slow."""

import shlex

import pytest

from tests.support import wait_until

THREE_RANKS = ("-N2", "-n3")


class Job:
    def __init__(self, cluster, run, *overrides, options=("-n1",), **acts):
        self.cluster, self.run, self.log = cluster, run, run.folder.with_suffix(".log")
        command = shlex.join(map(str, ["srun", *run.words("model.step_s=0.3", *overrides)]))
        flags = ["-o", self.log, "--open-mode=append", *options]
        self.id = cluster.sbatch(*flags, "--wrap", command, env=run.env(**acts))

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def after_steps(self, count):
        wait_until(lambda: len(self.run.steps()) >= count, explain=lambda: self.output)
        return self

    def assert_ends(self, state, restarts):
        found = self.cluster.final_state(self.id, 360), self.cluster.field(self.id, "Restarts")
        assert found == (state, str(restarts)), self.output[-5000:]

    def assert_ends_as_if_uninterrupted(self, ranks, *overrides):
        self.assert_ends("COMPLETED", restarts=1)
        whole = self.run.beside("whole")
        whole.start(f"--num-gpus={ranks}", *overrides).succeeds()
        self.run.assert_ends_like(whole)
        assert self.run.steps() == whole.steps()
        assert self.output.count("Starting training from iteration") == 2


def test_a_preempted_run_comes_back_and_ends_bit_identical(cluster, run):
    job = Job(cluster, run, options=THREE_RANKS).after_steps(3)
    cluster.sbatch("-p", "high", "-N4", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    job.assert_ends_as_if_uninterrupted(3)


def test_scancel_saves_and_stays_cancelled(cluster, run):
    job = Job(cluster, run).after_steps(2)
    cluster.ask("scancel", job.id)
    job.assert_ends("CANCELLED", restarts=0)
    assert run.checkpoints()[-1] == f"model_{run.steps()[-1]:07d}"
    assert "not requeued: it was cancelled" in job.output


def test_only_the_stopped_element_of_an_array_is_requeued(cluster, run):
    words = shlex.join(map(str, run.words("model.step_s=1", "train.max_iter=999")))
    # Element 0 only waits. Element 1, the last, has the array's own id.
    script = f'if [ "$SLURM_ARRAY_TASK_ID" = 0 ]; then sleep 300; else srun {words}; fi'
    env = run.env(**{"step 1": [0, "SIGUSR1"]})
    array = cluster.sbatch("--array=0-1", "-o", "/dev/null", "--wrap", script, env=env)
    wait_until(lambda: run.checkpoints() and cluster.field(f"{array}_1", "Restarts") == "1")
    assert [cluster.field(f"{array}_0", name) for name in ("JobState", "Restarts")] == [
        "RUNNING",
        "0",
    ]


@pytest.mark.slow
def test_scontrol_requeue(cluster, run):
    job = Job(cluster, run, options=THREE_RANKS).after_steps(3)
    cluster.ask("scontrol", "requeue", job.id)
    job.assert_ends_as_if_uninterrupted(3)


@pytest.mark.slow
def test_a_time_limit_needs_no_signal_line(cluster, run):
    longer = "train.max_iter=260"
    job = Job(cluster, run, longer, options=(*THREE_RANKS, "--time=2"))
    job.assert_ends_as_if_uninterrupted(3, longer)
    assert "the approach of the job's time limit" in job.output


@pytest.mark.slow
def test_a_job_that_makes_no_progress_is_given_up(cluster, run):
    hopeless = ("d2dist.preemption.margin_s=59", "d2dist.preemption.max_stalled_attempts=2")
    job = Job(cluster, run, *hopeless, options=("--time=1",), dataset=[0, 50])
    job.assert_ends("FAILED", restarts=1)
    assert "2 attempts in a row made no progress" in job.output


@pytest.mark.slow
@pytest.mark.parametrize(("option", "override"), [("--no-requeue", "true"), ("--requeue", "false")])
def test_where_requeueing_is_forbidden_it_says_how_to_continue(cluster, run, option, override):
    acts = {"step 1": [0, "SIGUSR1"]}
    job = Job(cluster, run, f"d2dist.preemption.requeue={override}", options=(option,), **acts)
    job.assert_ends("FAILED", restarts=0)
    assert run.checkpoints() == ["model_0000001"]
    assert "--resume" in job.output
