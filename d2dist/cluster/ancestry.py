"""This process's ancestors, which show which launcher set a variable last."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from d2dist.cluster.placement import Environment


class Process(NamedTuple):
    pid: int
    env: Environment
    command: Sequence[str] = ()
    has_terminal: bool = True  # unless /proc shows otherwise
    cgroups: str = ""  # which a container shows even where it hides the ancestors


def lineage(env: Environment) -> list[Process]:
    """This process, its parent and so on, for as long as /proc shows them."""
    processes, pid = [], os.getpid()
    with contextlib.suppress(OSError):
        while pid > 0:
            stat = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            its_env = dict(entry.partition("=")[::2] for entry in _strings(pid, "environ"))
            command, cgroups = _strings(pid, "cmdline"), "".join(_strings(pid, "cgroup"))
            processes.append(Process(pid, its_env, command, int(stat[4]) != 0, cgroups))
            pid = int(stat[1])
    own, *ancestors = processes or [Process(os.getpid(), env)]
    return [own._replace(env=env), *ancestors]


def _strings(pid: int, name: str) -> list[str]:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).rstrip("\0").split("\0")
    except OSError:  # another user's process, such as slurmstepd
        return []


def age(names: Sequence[str], processes: Sequence[Process]) -> int:
    """For how many generations the variables `names` have been handed down unchanged."""
    mine = [processes[0].env.get(name) for name in names]
    differs = ([each.env.get(name) for name in names] != mine for each in processes)
    return next((number for number, other in enumerate(differs) if other), len(processes))
