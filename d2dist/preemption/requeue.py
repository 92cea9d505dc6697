"""What becomes of the job once its run has stopped and saved, and what the user is told of it."""

import contextlib
import logging
import time

from d2dist.cluster import scontrol
from d2dist.cluster.job import Job, Status
from d2dist.errors import LaunchError
from d2dist.output_dir import job_notes, journals
from d2dist.settings import PreemptionSettings

logger = logging.getLogger(__name__)

_RESUME = "run the same command with --resume"
_REQUEUED = "The run has stopped, and its job is requeued. It will resume"
_NEAR_THE_END_S = 600


def settle(job: Job | None, settings: PreemptionSettings, *, may_have_failed: bool = False) -> None:
    """Requeue the job, or say how to continue. SLURM may requeue it too, so it is asked first.

    With `may_have_failed`, the TERM may be another launcher's answer to the failure of a rank.
    """
    if job is None:
        _not_requeued("it is not a SLURM job")
        return
    stalled = 0 if journals.has_grown else job_notes.count_stalled_attempts(job)
    try:
        status = job.status()
        if job.is_requeued(status):
            when = "after `scontrol release`, since it is held" if status.is_held else "by itself"
            logger.info(f"{_REQUEUED} {when}.")
        elif may_have_failed and not _explains_term(status):
            _not_requeued("its launcher may have sent the TERM because another rank failed")
        elif objection := _objection(status, stalled, settings):
            # Newer releases of SLURM requeue a job that exits in its grace time, and older do not.
            undecided = status.is_in_grace_time and status.can_be_requeued
            (_left_to_slurm if undecided else _not_requeued)(objection)
        else:
            # Also in a grace time: SLURM holds a job that it has had to requeue too often itself.
            _requeue(job)
            logger.info(f"{_REQUEUED} by itself.")
    except LaunchError as error:
        _left_to_slurm(str(error))


def _explains_term(status: Status) -> bool:
    near_the_end = status.end_time is not None and status.end_time - time.time() < _NEAR_THE_END_S
    return not status.is_live or status.is_in_grace_time or near_the_end


def _objection(status: Status, stalled: int, settings: PreemptionSettings) -> str | None:
    if status.ended_by == "scancel":
        return "it was cancelled"
    if status.ended_by == "script":
        return "its batch script has failed"
    if not settings.requeue:
        return "d2dist.preemption.requeue is false"
    if not status.can_be_requeued:
        return "SLURM requeues only jobs from sbatch, with --requeue"
    if stalled >= settings.max_stalled_attempts:
        return (
            f"{stalled} attempts in a row made no progress. Give the job more time, or raise "
            f"d2dist.preemption.max_stalled_attempts"
        )
    return None


def _requeue(job: Job) -> None:
    try:
        scontrol.run("requeue", job.id)
    except LaunchError:
        # The TERM that a requeue causes can kill scontrol itself, or SLURM may have been first.
        with contextlib.suppress(LaunchError):
            if job.is_requeued(job.status()):
                return
        raise


def _not_requeued(why: str) -> None:
    logger.warning(f"The run has stopped, and is not requeued: {why}. To continue, {_RESUME}.")


def _left_to_slurm(why: str) -> None:
    logger.warning(
        f"The run has stopped, and d2dist has left its job to SLURM: {why}. If squeue no longer "
        f"shows the job, {_RESUME}."
    )
