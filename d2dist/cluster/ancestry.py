"""This process's ancestors, which show which launcher set a variable last."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from d2dist.cluster.placement import Environment


class Process(NamedTuple):
    pid: int
    env: Environment


def lineage(env: Environment) -> list[Process]:
    """This process, its parent and so on, for as long as /proc lets them be read."""
    processes = [Process(os.getpid(), env)]
    pid = os.getppid()
    while pid > 0:
        try:
            entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
            parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        except (OSError, ValueError, IndexError):
            break
        processes.append(Process(pid, dict(entry.partition("=")[::2] for entry in entries)))
        pid = parent
    return processes


def age(names: Sequence[str], processes: Sequence[Process]) -> int:
    """For how many generations the variables `names` have been handed down unchanged."""
    mine = [processes[0].env.get(name) for name in names]
    differs = ([each.env.get(name) for name in names] != mine for each in processes)
    return next((number for number, other in enumerate(differs) if other), len(processes))
