from signal import SIGTERM, SIGUSR1

import pytest

from d2dist.cluster.job import Job, Status, was_cancelled

RUNNING = {"JobState": "RUNNING", "StartTime": "1000", "EndTime": "9000", "PreemptTime": "None"}


@pytest.mark.parametrize(
    ("changes", "number", "now", "cancelled"),
    [
        ({}, SIGUSR1, 2000, False),
        ({}, SIGTERM, 2000, True),  # scancel of the step
        ({}, SIGTERM, 8900, False),  # --signal=TERM@100
        ({"PreemptTime": "2026-01-02T03:04:05"}, SIGTERM, 2000, False),
        ({"JobState": "COMPLETING"}, SIGTERM, 8900, True),
        ({"JobState": "CANCELLED", "PreemptTime": "1990"}, SIGUSR1, 2000, True),
        ({"JobState": "COMPLETING", "Reason": "TimeLimit"}, SIGTERM, 9010, False),
    ],
)
def test_why_a_job_stops(changes, number, now, cancelled):
    assert was_cancelled(Status(RUNNING | changes), number, now) == cancelled


def test_an_array_element_is_named_as_one():
    env = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}
    assert Job.from_env(env).id == "7_0"
    assert Job.from_env({"SLURM_JOB_ID": "7; true"}) is None
