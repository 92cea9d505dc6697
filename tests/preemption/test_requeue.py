"""The last line of a stopped run says what SLURM has done. test_slurm.py has real SLURM."""

import logging

import pytest

from d2dist.cluster.job import Job
from d2dist.preemption.requeue import settle
from d2dist.settings import PreemptionSettings

RUNNING = "JobState=RUNNING Restarts=0 Requeue=1 BatchFlag=1 Priority=9 PreemptTime=None"
REQUEUED = "JobState=COMPLETING Restarts=1"


@pytest.mark.parametrize(
    ("state", "wanted", "on_requeue", "requests", "phrase"),
    [
        ("", True, "true", 1, "is requeued. It will resume by itself"),
        ("", True, f"echo {REQUEUED} >state; kill $$", 1, "is requeued"),
        ("", True, "echo Access denied; exit 1", 1, "(Access denied). If squeue no longer shows"),
        ("", False, "true", 0, "not requeued: d2dist.preemption.requeue is false"),
        ("PreemptTime=5", False, "true", 0, "has left its job to SLURM"),
        (REQUEUED, False, "true", 0, "is requeued"),
        (f"{REQUEUED} Priority=0", True, "true", 0, "after `scontrol release`"),
        ("JobState=CANCELLED Restarts=1", True, "true", 0, "not requeued: it was cancelled"),
        ("JobState=COMPLETING Reason=NonZeroExitCode", True, "true", 0, "script has failed"),
        ("Requeue=0", True, "true", 0, "not requeued: SLURM requeues only jobs from sbatch"),
    ],
)
def test_the_log(scontrol, tmp_path, caplog, state, wanted, on_requeue, requests, phrase):
    (tmp_path / "state").write_text(f"{state}\n")
    (tmp_path / "requests").touch()
    scontrol(
        f'if [ "$1" = requeue ]; then echo "$*" >>requests; {on_requeue}\n'
        f"else read -r state <state; echo $state {RUNNING}; fi"
    )
    with caplog.at_level(logging.INFO):
        settle(Job.from_env({"SLURM_JOB_ID": "7"}), PreemptionSettings(requeue=wanted))
    assert phrase in caplog.text
    assert (tmp_path / "requests").read_text() == "requeue 7\n" * requests


@pytest.mark.parametrize(
    ("state", "requeued"), [("", False), ("PreemptTime=5", True), ("EndTime=5", True)]
)
def test_under_another_launcher_term_needs_a_reason_from_slurm(scontrol, tmp_path, state, requeued):
    scontrol(f'[ "$1" != requeue ] || : >requeued; echo {state} {RUNNING}')
    settle(Job.from_env({"SLURM_JOB_ID": "7"}), PreemptionSettings(), may_have_failed=True)
    assert (tmp_path / "requeued").exists() == requeued


def test_the_third_attempt_in_a_row_that_saves_nothing_is_not_requeued(scontrol, tmp_path):
    def is_requeued(restart):
        scontrol(f'[ "$1" != requeue ] || : >requeued{restart}; echo Restarts={restart} {RUNNING}')
        job = Job.from_env({"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restart)})
        settle(job, PreemptionSettings())
        return (tmp_path / f"requeued{restart}").exists()

    assert [is_requeued(restart) for restart in (4, 5, 7, 8, 9)] == [True] * 4 + [False]
