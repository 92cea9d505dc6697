"""What SLURM says of the jobs of some runs. It is asked once, however many they are."""

import re
from collections.abc import Iterable

from d2dist.cluster import scontrol
from d2dist.cluster.job import Status
from d2dist.errors import LaunchError

_ONE_JOB_S, _ALL_JOBS_S = 1, 3


class Queue:
    """`is_silent` is true if SLURM did not answer in time. A job that it does not know is empty."""

    def __init__(self, jobs: Iterable[str | None]) -> None:
        ids = {each for each in jobs if isinstance(each, str) and re.fullmatch(r"\d[\d_]*", each)}
        arrays = {each.partition("_")[0] for each in ids}
        self.is_silent = False
        try:
            if len(arrays) == 1:
                found = scontrol.show_jobs(min(arrays if len(ids) > 1 else ids), _ONE_JOB_S)
            else:  # scontrol takes one id, or else lists every job
                found = scontrol.show_jobs(None, _ALL_JOBS_S) if ids else []
        except LaunchError as error:  # which is also what a machine without SLURM gives
            found, self.is_silent = [], isinstance(error, scontrol.Silent)
        statuses = list(map(Status, found))
        self._statuses = {each.fields.get("JobId"): each for each in statuses}
        self._statuses |= {each.listed_id: each for each in statuses if each.listed_id}
        if len(ids) == len(statuses) == 1:
            self._statuses[min(ids)] = statuses[0]

    def status_of(self, job: str | None) -> Status:
        return self._statuses.get(job or "", Status({}))
