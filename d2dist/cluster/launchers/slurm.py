"""Placement under srun, where each task is one rank."""

import contextlib
import re
import socket
from collections.abc import Sequence
from dataclasses import replace

from d2dist.cluster import scontrol
from d2dist.cluster.ancestry import Process
from d2dist.cluster.hostlist import expand_counts, expand_hosts
from d2dist.cluster.placement import LOOPBACK, Environment, Placement, read_int, venue_from
from d2dist.errors import LaunchError

MARKERS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID")

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script, salloc's interactive shell and the like
_STEP_DAEMON = re.compile(r"slurmstepd: \[[^.]*\.(\w+)")  # its title, with the step's id or name


def is_present(env: Environment) -> bool:
    """Whether this is a task of a step. A batch script has a rank too, but no step."""
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID", "0"))
    in_step = "SLURM_PROCID" in env and "SLURM_STEP_NUM_TASKS" in env
    return in_step and step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def runs_on_every_task(env: Environment, processes: Sequence[Process]) -> bool:
    """Whether the step's other tasks run this command too. Its variables may be inherited.

    Args:
        processes: this process and its ancestors.
    """
    pids = [str(each.pid) for each in processes]
    depth = pids.index(task) if (task := env.get("SLURM_TASK_PID", "")) in pids else len(pids)
    task_and_parent = processes[depth : depth + 2]
    # A job that was submitted from a task has that task's step variables in its batch script.
    if _is_batch_script(task_and_parent):
        return False
    # Under `srun --pty bash`, only the first task has a terminal to type this command into.
    if "SLURM_PTY_PORT" not in env or not any(each.has_terminal for each in processes[: depth + 1]):
        return True
    # Unless srun was given the command itself, perhaps behind a wrapper such as `conda run`.
    arguments = list(processes[0].command[1:])
    given = list(task_and_parent[0].command) if task_and_parent else []
    return depth == 0 or (bool(arguments) and given[-len(arguments) :] == arguments)


def _is_batch_script(task_and_parent: Sequence[Process]) -> bool:
    commands = [" ".join(each.command[:3]) for each in task_and_parent]
    if title := _STEP_DAEMON.match("".join(commands[1:])):
        return title[1] in ("batch", "interactive")
    return "/slurm_script" in "".join(commands[:1])  # /proc may hide root's processes


def place(env: Environment) -> Placement:
    # Only the step's own variables will do: the job's also cover nodes that this step is not on.
    hosts = expand_hosts(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST") or LOOPBACK)
    rank, world_size = read_int(env, "SLURM_PROCID"), read_int(env, "SLURM_STEP_NUM_TASKS")
    counts = (
        expand_counts(env["SLURM_STEP_TASKS_PER_NODE"])
        if env.get("SLURM_STEP_TASKS_PER_NODE")
        else []
    )
    mates = tuple(int(each) for each in env.get("SLURM_GTIDS", "").split(",") if each.isdecimal())
    node_rank, local_rank = read_int(env, "SLURM_NODEID", 0), read_int(env, "SLURM_LOCALID", rank)
    distribution = env.get("SLURM_DISTRIBUTION", "block")
    reserved = env.get("SLURM_STEP_RESV_PORTS", "").split(",")[0].split("-")[0]
    nnodes = read_int(env, "SLURM_STEP_NUM_NODES", len(hosts))
    return Placement(
        launcher="slurm",
        run_id=f"{job_attempt(env)} step {env.get('SLURM_STEP_ID', env.get('SLURM_STEPID'))}",
        rank=rank,
        world_size=world_size,
        # Not rank 0, because under `-m arbitrary` nobody else can tell which node that is on.
        hosts_meeting=node_rank == 0 and local_rank == 0,
        rank_0_hosts=distribution != "arbitrary",
        venue=venue_from(
            env,
            hosts[0] if nnodes > 1 else LOOPBACK,
            ports=(int(reserved),) if reserved.isdecimal() else (),
        ),
        node=env.get("SLURMD_NODENAME"),
        local_rank=local_rank,
        local_size=len(mates) or (counts[node_rank] if node_rank < len(counts) else 1),
        node_rank=node_rank,
        nnodes=nnodes,
        tasks_on=tuple(zip(hosts, counts, strict=False)),
        in_order=distribution.startswith("block")
        or (world_size == nnodes and distribution != "arbitrary"),
        node_mates=mates,
    )


def with_reachable_nodes(placement: Placement, env: Environment) -> Placement:
    """Add other addresses for a node of the job whose `NodeName` does not resolve."""
    listed = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
    addresses = list(placement.venue.addresses)
    if placement.nnodes == 1 or not listed:
        return placement
    for name in set(expand_hosts(listed)).intersection(addresses):
        if _resolves(name):  # so that a thousand ranks seldom ask the controller at once
            continue
        with contextlib.suppress(LaunchError):
            node = scontrol.show("node", name)
            addresses += [node[key] for key in ("NodeAddr", "NodeHostName") if key in node]
        # For containers without scontrol. In a batch job, srun itself runs on the first node.
        addresses += filter(None, [env.get("SLURM_LAUNCH_NODE_IPADDR")])
    venue = replace(placement.venue, addresses=tuple(dict.fromkeys(addresses)))
    return replace(placement, venue=venue)


def _resolves(name: str) -> bool:
    try:
        return bool(socket.getaddrinfo(name, None))
    except (socket.gaierror, UnicodeError):
        return False


def cpus_on_node(env: Environment) -> int | None:
    count = env.get("SLURM_CPUS_ON_NODE", "")
    return int(count) if count.isdecimal() else None


def job_attempt(env: Environment) -> str:
    """Names this job and restart. A requeued job keeps its id, and its steps start at 0 again."""
    job = env.get("SLURM_HET_JOB_ID") or env.get("SLURM_JOB_ID")
    return f"{env.get('SLURM_CLUSTER_NAME')} job {job} restart {env.get('SLURM_RESTART_COUNT', 0)}"


def step_id(env: Environment) -> str | None:
    """`job.step`, as scancel takes it."""
    job, step = env.get("SLURM_JOB_ID", ""), env.get("SLURM_STEP_ID", "")
    return f"{job}.{step}" if job.isdecimal() and step.isdecimal() else None
