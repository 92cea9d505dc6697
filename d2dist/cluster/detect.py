"""Decides which launcher started this process, and applies the stock launch arguments."""

import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from urllib.parse import urlsplit

from d2dist.cluster.ancestry import Process, age, lineage
from d2dist.cluster.launchers import mpi, slurm, torchrun
from d2dist.cluster.placement import Environment, Placement, Venue, venue_from
from d2dist.errors import ConfigError, LaunchError, require_choice, require_int

_READERS: dict[str, ModuleType] = {"torchrun": torchrun, "mpi": mpi, "slurm": slurm}
_COMMANDS = {"torchrun": "torchrun", "mpi": "mpirun", "slurm": "srun"}
LAUNCHERS = ("auto", "slurm", "torchrun", "mpi", "local")


def detect(
    env: Environment,
    *,
    launcher: str = "auto",
    num_gpus: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str | None = None,
    port: int | None = None,
    processes: Sequence[Process] | None = None,
) -> Placement:
    """This process's placement.

    Args:
        num_gpus, num_machines, machine_rank, dist_url: as detectron2's `launch` takes them.
        processes: this process and its ancestors. By default they are read from /proc.
    """
    require_choice("d2dist.launch.launcher", launcher, LAUNCHERS)
    num_gpus = max(1, require_int("--num-gpus", num_gpus, 0))  # stock takes 0 for "on the CPU"
    require_int("--num-machines", num_machines, 1)
    require_int("--machine-rank", machine_rank, 0, num_machines - 1 if num_machines > 1 else None)
    venue = _venue_of_url(dist_url, env)
    if launcher == "auto":
        found = _starter(env, processes or lineage(env))
    elif launcher == "local":
        found = None
    elif _READERS[launcher].is_present(env):
        found = _READERS[launcher].place(env)
    else:
        raise LaunchError(
            f"d2dist.launch.launcher={launcher}, but that launcher's variables are not set. Start "
            f"the command with {_COMMANDS[launcher]}, or "
            f"remove the key."
        )

    if found is None or _flags_decide(found, num_gpus, num_machines, venue):
        placement = _by_flags(num_gpus, num_machines, machine_rank, dist_url, venue)
        if found is None and launcher == "auto" and "SLURM_JOB_ID" in env:
            placement = replace(placement, warnings=(_NO_SRUN,))
    else:
        placement = _with_flags(found, num_gpus, num_machines, machine_rank)
        if venue is not None:  # by torch's convention, an explicit address is rank 0's
            placement = replace(placement, venue=venue, hosts_meeting=placement.rank == 0)
    if port is not None:
        fixed = (require_int("d2dist.launch.port", port, 1, 65535),)
        if venue is not None and venue.fixed and venue.first_ports != fixed:
            raise ConfigError(f"d2dist.launch.port={port}, but --dist-url is {dist_url}. Give one.")
        placement = replace(
            placement, venue=replace(placement.venue, first_ports=fixed, fixed=True)
        )
    return placement


_NO_SRUN = (
    "This is inside a SLURM job, but srun did not start it as a task, so it runs on this node "
    "alone, as it would outside SLURM. To use the job's tasks, put srun before the command."
)


def _starter(env: Environment, processes: Sequence[Process]) -> Placement | None:
    """The placement from the launcher that started this process, not from one further out."""
    present = [name for name, reader in _READERS.items() if reader.is_present(env)]
    task_pid = env.get("SLURM_TASK_PID")
    if "slurm" in present and not slurm.runs_on_every_task(env, processes):
        present.remove("slurm")
    if not present:
        return None

    ages = {name: age(_READERS[name].MARKERS, processes) for name in present}
    youngest = [name for name in present if ages[name] == min(ages.values())]
    # srun hands the whole environment to its task, so what is as old as its own was inherited.
    if "slurm" in youngest and any(str(each.pid) == task_pid for each in processes):
        return slurm.place(env)
    claims = {name: _READERS[name].place(env) for name in present}
    if "torchrun" in youngest and not torchrun.is_torchrun_itself(env) and len(present) > 1:
        # RANK and WORLD_SIZE alone are often a script's copy of another launcher's, or stale.
        others = [claim for name, claim in claims.items() if name != "torchrun"]
        if copied := [each for each in others if _seat(each) == _seat(claims["torchrun"])]:
            return copied[0]
        if len(youngest) > 1:
            youngest.remove("torchrun")
    if youngest[:2] == ["torchrun", "mpi"] and _seat(claims["torchrun"]) != _seat(claims["mpi"]):
        raise LaunchError(
            f"torchrun's variables make this {_seat(claims['torchrun'])}, and MPI's make it "
            f"{_seat(claims['mpi'])}. Set d2dist.launch.launcher to the one that started it."
        )
    return claims[youngest[0]]  # torchrun and mpirun usually run inside SLURM, not around it


def _seat(placement: Placement) -> str:
    return f"rank {placement.rank} of {placement.world_size}"


def _flags_decide(found: Placement, gpus: int, machines: int, venue: Venue | None) -> bool:
    """Whether the launcher only started one copy of the stock command on each machine."""
    one_each = found.launcher != "slurm" and found.world_size == machines and venue is not None
    return machines > 1 and (found.world_size == 1 or (one_each and gpus > 1))


def _with_flags(found: Placement, num_gpus: int, num_machines: int, machine_rank: int) -> Placement:
    if found.launcher == "slurm" and (
        num_machines not in (1, found.nnodes) or machine_rank not in (0, found.node_rank)
    ):
        raise LaunchError(
            f"--num-machines {num_machines} --machine-rank {machine_rank} contradict srun, which "
            f"made this node {found.node_rank} of {found.nnodes}. Drop both flags."
        )
    if num_gpus == 1:
        return found
    if found.world_size > 1 and (found.launcher != "slurm" or found.world_size != found.nnodes):
        note = f"--num-gpus {num_gpus} is ignored: {found.launcher} started one process per rank."
        return replace(found, warnings=(note,))
    first = found.rank * num_gpus
    return replace(
        found,
        # A lone task, such as a notebook, may start several runs at once.
        run_id=found.run_id if found.world_size > 1 else secrets.token_hex(16),
        rank=first,
        world_size=found.world_size * num_gpus,
        spawn=num_gpus,
        local_size=num_gpus,
        tasks_on=tuple((name, num_gpus) for name, _ in found.tasks_on),
        node_mates=tuple(range(first, first + num_gpus)),
    )


def _by_flags(
    num_gpus: int,
    num_machines: int,
    machine_rank: int,
    dist_url: str | None,
    venue: Venue | None,
) -> Placement:
    alone = num_machines == 1
    if alone and machine_rank:
        raise ConfigError(f"--machine-rank {machine_rank} needs a --num-machines above it.")
    if not alone and venue is None:
        if dist_url != _stock_default_url():  # that one serves "machines" that share a host
            raise ConfigError(
                f"--num-machines {num_machines} needs --dist-url tcp://HOST:PORT, with machine 0's "
                f"address. Under srun, neither flag is needed."
            )
        venue = Venue()
    return Placement(
        launcher="local",
        run_id=secrets.token_hex(16) if alone else f"machines {(venue or Venue()).first_ports}",
        rank=machine_rank * num_gpus,
        world_size=num_machines * num_gpus,
        hosts_meeting=machine_rank == 0,
        venue=venue or Venue(),
        node=None if alone else f"machine {machine_rank}",
        local_size=num_gpus,
        node_rank=machine_rank,
        nnodes=num_machines,
        spawn=num_gpus,
        tasks_on=() if alone else tuple((f"machine {n}", num_gpus) for n in range(num_machines)),
    )


def _stock_default_url() -> str:
    return f"tcp://127.0.0.1:{2**15 + 2**14 + hash(os.getuid()) % 2**14}"


def _venue_of_url(url: str | None, env: Environment) -> Venue | None:
    # Stock scripts always pass their default URL on, so it cannot mean that the user chose it.
    if url is None or url in ("", "auto", _stock_default_url()):
        return None
    try:
        parts = urlsplit(url)
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            return Venue((parts.hostname,), (parts.port,), fixed=True)
        if parts.scheme == "file" and parts.path:
            return Venue((), file=parts.path)
        if parts.scheme == "env" and env.get("MASTER_ADDR"):
            return venue_from(env)
    except ValueError:
        pass
    raise ConfigError(
        f"--dist-url {url!r} cannot be used. Give tcp://HOST:PORT, file:///SHARED/PATH, auto, or "
        f"env:// with MASTER_ADDR set."
    )
