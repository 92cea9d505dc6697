"""Runs scontrol, to query SLURM's controller and to send it commands."""

import os
import re
import subprocess
import time

from d2dist.errors import LaunchError

_PAUSE_S = 1


class Silent(LaunchError):
    """The controller did not answer in time."""


def show(entity: str, name: str, tries: int = 3) -> dict[str, str]:
    """The fields of a job, a step or a node. Times are in seconds since the epoch."""
    return _fields(run("--oneliner", "show", entity, name, tries=tries))


def show_jobs(job: str | None, timeout_s: float) -> list[dict[str, str]]:
    """The fields of a job, of each element of an array, or with None of every job."""
    text = run("--oneliner", "show", "job", *filter(None, [job]), timeout_s=timeout_s)
    return [_fields(each) for each in re.split(r"\n(?=JobId=)", text)]


def _fields(line: str) -> dict[str, str]:
    # Free text may look like fields. So JobName is cut out. Other free text follows the real
    # fields, so the first value of each key is kept.
    line = re.sub(r"JobName=.*? UserId=", "UserId=", line)
    return dict(reversed(re.findall(r"(?:^|\s)([\w:]+)=(\S*)", line)))


def run(*arguments: str, tries: int = 1, timeout_s: float = 20) -> str:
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
            timeout=timeout_s,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        kind = LaunchError if isinstance(error, OSError) else Silent
        raise kind(f"scontrol cannot be run here ({error})") from None
    if done.returncode and tries > 1:  # a busy controller drops requests
        time.sleep(_PAUSE_S)
        return run(*arguments, tries=tries - 1, timeout_s=timeout_s)
    if done.returncode:
        said = (done.stderr or done.stdout).strip() or f"status {done.returncode}"
        raise LaunchError(f"`scontrol {' '.join(arguments)}` failed ({said})")
    return done.stdout
