"""The SLURM job around this process: when it ends, and why it is stopping."""

import contextlib
import functools
import signal
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime

from d2dist.cluster import scontrol
from d2dist.cluster.placement import Environment, optional_int
from d2dist.errors import LaunchError

# SIGNALING shows for a moment after the CONT that SLURM sends before each warning.
_LIVE = ("RUNNING", "SIGNALING", "CONFIGURING", "RESIZING", "STOPPED", "SUSPENDED")
_DIED_OF_A_STOP_SIGNAL = [f"0:{n:d}" for n in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)]


@dataclass(frozen=True)
class JobAttempt:
    """What tells an attempt of a job from one of another job that has, or had, the same id.

    A requeue keeps the id and the submitter, raises the restart count, and resets both times.
    What is not known is None.
    """

    name: str  # CLUSTER/JOB_ID
    restart: int
    submitter: str | None = None  # the user, and the node and the session that ran sbatch
    submitted: float | None = None
    started: float | None = None

    def is_among(self, now: "JobAttempt", others: Iterable["JobAttempt"] = ()) -> bool:
        """Whether this can be an attempt of the job that has come to `now`, through `others`."""
        return self.restart <= now.restart and all(map(self._agrees_with, [now, *others]))

    def _agrees_with(self, other: "JobAttempt") -> bool:
        if len({self.submitter, other.submitter} - {None}) > 1:
            return False
        times = (self.submitted, other.submitted), (self.started, other.started)
        gaps, restarts = [a - b for a, b in times if a and b], self.restart - other.restart
        return all(gap * restarts >= 0 if restarts else gap == 0 for gap in gaps)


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

    @property
    def restarts(self) -> int | None:
        return optional_int(self.fields, "Restarts")

    def as_attempt(self, name: str) -> JobAttempt:
        who = [self.fields.get(field) for field in ("UserId", "AllocNode:Sid")]
        submitter = " ".join(map(str, who)) if all(who) else None
        return JobAttempt(name, self.restarts or 0, submitter, self.time("SubmitTime"))

    @property
    def listed_id(self) -> str | None:
        """The id that `squeue` shows, if the job is an element of an array."""
        array, task = self.fields.get("ArrayJobId"), self.fields.get("ArrayTaskId", "")
        return f"{array}_{task}" if array and task.isdecimal() else None

    @property
    def is_live(self) -> bool:
        """Whether SLURM has not begun to end this attempt."""
        return self.fields.get("JobState", "RUNNING") in _LIVE

    @property
    def is_held(self) -> bool:
        return self.fields.get("Priority") == "0"

    @property
    def is_in_grace_time(self) -> bool:
        return self.is_live and self.time("PreemptTime") is not None

    @property
    def can_be_requeued(self) -> bool:
        return "0" not in (self.fields.get("BatchFlag"), self.fields.get("Requeue"))

    @property
    def ended_by(self) -> str | None:
        """What has ended this attempt: "slurm", "scancel" or "script". All three send SIGTERM.

        While its tasks live, an ended job's state is COMPLETING whatever the cause.
        """
        state, reason = self.fields.get("JobState"), self.fields.get("Reason", "")
        if self.is_live:
            return None
        if state in ("PREEMPTED", "TIMEOUT") or reason == "TimeLimit":
            return "slurm"
        if reason.startswith(("RaisedSignal", "JobLaunchFailure")):  # the latter before 23.02
            # `--signal=B:...` warns the batch shell alone, which dies of it unless it has a trap.
            return "slurm" if self.fields.get("ExitCode") in _DIED_OF_A_STOP_SIGNAL else "script"
        # A preemption that ends a job sets both times. After scancel in the grace time they differ.
        preempted, end = self.time("PreemptTime"), self.time("EndTime")
        if state == "COMPLETING" and preempted and end and end - preempted <= 1:
            return "slurm"
        return "script" if reason == "NonZeroExitCode" else "scancel"


@dataclass(frozen=True)
class Job:
    """The job as its environment describes it.

    sbatch copies the submitting shell's variables into a new job, and overwrites only those that
    apply to it. So the array and the restart count there may be those of the job that submitted it.
    """

    # What scontrol calls the job. The array element that has the array's own id is named
    # `ARRAY_TASK`, since the bare id would mean the whole array.
    id: str
    name: str  # CLUSTER/JOB_ID, which a rebuilt or a second cluster may give to another job
    former_name: str  # the name that release 0.1.0 stored for an array's element
    restarts_in_env: int
    # start_time and end_time: None before SLURM 23.02, which added them to the environment.
    start_time: float | None = None
    end_time: float | None = None

    @classmethod
    def from_env(cls, env: Environment) -> "Job | None":
        job = optional_int(env, "SLURM_JOB_ID")
        if job is None:
            return None
        array, task = (optional_int(env, f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
        element = str(job) if array is None or task is None else f"{array}_{task}"
        cluster = env.get("SLURM_CLUSTER_NAME", "")
        return cls(
            id=element if array == job else str(job),
            name=f"{cluster}/{job}",
            former_name=f"{cluster}/{element}",
            restarts_in_env=optional_int(env, "SLURM_RESTART_COUNT") or 0,
            start_time=optional_int(env, "SLURM_JOB_START_TIME"),
            end_time=optional_int(env, "SLURM_JOB_END_TIME"),
        )

    @property
    def restarts(self) -> int:
        """How often the job was requeued before this attempt. The first call may ask SLURM.

        Until a job's first restart, SLURM_RESTART_COUNT may be inherited.
        """
        known = _first_status(self).restarts if self.restarts_in_env else None
        return 0 if known is not None and known < self.restarts_in_env else self.restarts_in_env

    @property
    def attempt(self) -> JobAttempt:
        if (status := _first_status(self)).restarts != self.restarts:  # silent, or requeued since
            return JobAttempt(self.name, self.restarts, started=self.start_time)
        return replace(status.as_attempt(self.name), started=self.start_time)

    def is_named(self, name: str | None) -> bool:
        return name in (self.name, self.former_name)

    def listed_id(self) -> str:
        """The id that `squeue` shows. SLURM is asked, since an array's variables are inherited."""
        if self.former_name == self.name:
            return self.id
        status = _first_status(self)
        return (status.listed_id or self.id) if status.fields else self.former_name.split("/")[-1]

    def status(self, tries: int = 3) -> Status:
        return Status(scontrol.show("job", self.id, tries))

    def is_requeued(self, status: Status) -> bool:
        """Whether SLURM, or someone with scontrol, has put the job back in the queue."""
        if status.is_live or status.fields.get("JobState") == "CANCELLED":
            return False
        return (status.restarts or 0) > self.restarts


@functools.cache
def _first_status(job: Job) -> Status:
    """Empty if SLURM cannot be asked."""
    with contextlib.suppress(LaunchError):
        return job.status()
    return Status({})
