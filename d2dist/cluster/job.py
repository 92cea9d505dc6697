"""The SLURM job around this process: when it ends, why it is stopping, and how to requeue it."""

import contextlib
import os
import re
import signal
import subprocess
import time
from dataclasses import dataclass
from datetime import datetime

from d2dist.cluster.placement import Environment
from d2dist.errors import LaunchError

# TERM that the job itself asked for, with --signal=TERM@N, comes about this near the limit.
_NEAR_THE_END_S = 600


@dataclass(frozen=True)
class Status:
    """A job as `scontrol show job` describes it. Times are in seconds since the epoch."""

    fields: dict[str, str]

    def time(self, name: str) -> float | None:
        value = self.fields.get(name, "")
        with contextlib.suppress(ValueError):  # "None", "Unknown" and the like
            return float(value) if value.isdecimal() else datetime.fromisoformat(value).timestamp()
        return None

    @property
    def end_time(self) -> float | None:
        # SLURM gives a job with no limit an end time too, a year away.
        return None if self.fields.get("TimeLimit") == "UNLIMITED" else self.time("EndTime")


@dataclass(frozen=True)
class Job:
    """The job as its environment describes it.

    Attributes:
        id: for scontrol. In an array it names the element, since one element has the array's id.
        name: the same for all attempts of this job, and for no other job.
        restarts: how often it has been requeued.
        start_time, end_time: known from SLURM 23.02 on.
    """

    id: str
    name: str
    restarts: int
    start_time: float | None = None
    end_time: float | None = None

    @classmethod
    def from_env(cls, env: Environment) -> "Job | None":
        def number(name: str) -> int | None:
            return int(env[name]) if env.get(name, "").isdecimal() else None

        job = number("SLURM_JOB_ID")
        if job is None:
            return None
        array, element = number("SLURM_ARRAY_JOB_ID"), number("SLURM_ARRAY_TASK_ID")
        own_id = str(job) if array is None or element is None else f"{array}_{element}"
        return cls(
            id=own_id,
            name=f"{env.get('SLURM_CLUSTER_NAME', '')}/{own_id}",
            restarts=number("SLURM_RESTART_COUNT") or 0,
            start_time=number("SLURM_JOB_START_TIME"),
            end_time=number("SLURM_JOB_END_TIME"),
        )

    def status(self) -> Status:
        line = _scontrol("--oneliner", "show", "job", self.id, tries=3)
        # Free text may look like fields. The name is cut out, and the rest follows the real ones.
        line = re.sub(r"JobName=.*? UserId=", "UserId=", line)
        return Status(dict(reversed(re.findall(r"(?:^|\s)(\w+)=(\S*)", line))))

    def requeue(self) -> None:
        _scontrol("requeue", self.id)


def is_requeued(job: Job, status: Status) -> bool:
    """Whether SLURM, or someone with scontrol, has already put the job back in the queue."""
    restarts = status.fields.get("Restarts", "")
    return restarts.isdecimal() and int(restarts) > job.restarts


def was_cancelled(status: Status, signal_number: int | None, now: float) -> bool:
    """Whether a person ended the job. SLURM sends the same TERM for that as for everything else."""
    state = status.fields.get("JobState", "RUNNING")
    if state == "TIMEOUT" or status.fields.get("Reason") == "TimeLimit":
        return False
    if state != "RUNNING":
        return state != "PREEMPTED"
    if signal_number != signal.SIGTERM or status.time("PreemptTime"):
        return False
    start, end = status.time("StartTime"), status.end_time
    return not (start and end and end - now < min(_NEAR_THE_END_S, now - start))


def _scontrol(*arguments: str, tries: int = 1) -> str:
    env = {**os.environ, "SLURM_TIME_FORMAT": "%s"}
    try:
        # In a session of its own, so that a signal to this job's process group spares it.
        done = subprocess.run(
            ["scontrol", *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=20,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LaunchError(f"scontrol cannot be run here ({error})") from None
    if done.returncode and tries > 1:  # a busy controller drops requests
        time.sleep(1)
        return _scontrol(*arguments, tries=tries - 1)
    if done.returncode:
        said = (done.stderr or done.stdout).strip()
        raise LaunchError(f"`scontrol {' '.join(arguments)}` failed ({said})")
    return done.stdout
