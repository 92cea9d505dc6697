import pytest

from d2dist.cluster.job import Job, Status

ENDING = "JobState=COMPLETING Reason=None ExitCode=0:15 EndTime=2000 PreemptTime=None"


@pytest.mark.parametrize(
    ("changes", "ended_by"),
    [
        ("JobState=RUNNING", None),
        ("JobState=SIGNALING", None),
        ("", "scancel"),
        ("JobState=CANCELLED PreemptTime=2000", "scancel"),
        ("PreemptTime=1995", "scancel"),  # in the grace time
        ("PreemptTime=2000", "slurm"),
        ("PreemptTime=2026-01-02T03:04:05 EndTime=2026-01-02T03:04:06", "slurm"),
        ("Reason=TimeLimit", "slurm"),
        ("Reason=JobLaunchFailure ExitCode=0:10", "slurm"),  # --signal=B:USR1@60
        ("Reason=RaisedSignal:15(Terminated)", "slurm"),
        ("Reason=RaisedSignal:9(Killed) ExitCode=0:9", "script"),
        ("Reason=NonZeroExitCode ExitCode=1:0", "script"),
    ],
)
def test_what_ended_a_job(changes, ended_by):
    fields = dict(each.split("=") for each in f"{ENDING} {changes}".split())
    assert Status(fields).ended_by == ended_by


def in_array(job):
    env = {"SLURM_JOB_ID": job, "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}
    return Job.from_env(env)


def test_only_the_element_with_the_arrays_id_is_named_as_an_element():
    assert (in_array("7").id, in_array("8").id) == ("7_0", "8")
    assert Job.from_env({"SLURM_JOB_ID": "7; true"}) is None


def test_jobs_that_one_array_task_submitted_are_told_apart():
    assert not any(in_array("8").is_named(in_array(other).name) for other in "79")


@pytest.mark.parametrize(
    ("script", "restarts"),
    [("echo Restarts=0", 0), ("echo Restarts=2", 2), ("echo Restarts=3", 2), ("exit 1", 2)],
)
def test_an_inherited_restart_count_is_not_believed(scontrol, script, restarts):
    scontrol(script)
    assert Job.from_env({"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "2"}).restarts == restarts
