"""srun, under which each task is one rank."""

import contextlib
import re
from collections.abc import Sequence

from d2dist.cluster import scontrol
from d2dist.cluster.ancestry import Process
from d2dist.cluster.hostlist import expand_counts, expand_hosts
from d2dist.cluster.launchers import Launcher
from d2dist.cluster.placement import LOOPBACK, Endpoint, Environment, Placement, read_int
from d2dist.errors import LaunchError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script, salloc's interactive shell and the like
_STEP_DAEMON = re.compile(r"slurmstepd: \[([^.]*)\.(\w+)")  # its title names the job and the step
_STEP_CGROUP = re.compile(r"/job_(\d+)/step_(\w+)")


class Slurm(Launcher):
    name, command = "slurm", "srun"
    variables = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID")
    priority, is_scheduler = 2, True

    def is_present(self, env: Environment) -> bool:
        """Whether this is a task of a step. A batch script has a rank too, but no step."""
        in_step = "SLURM_PROCID" in env and "SLURM_STEP_NUM_TASKS" in env
        return in_step and _step(env).isdecimal() and int(_step(env)) < _FIRST_SPECIAL_STEP

    def is_ancestor(self, env: Environment, processes: Sequence[Process]) -> bool:
        return _depth_of_task(env, processes) < len(processes)

    def runs_on_every_rank(self, env: Environment, processes: Sequence[Process]) -> bool:
        depth = _depth_of_task(env, processes)
        task_and_parent = processes[depth : depth + 2]
        # A job that was submitted from a task has that task's step variables in its batch script.
        if _is_batch_script(task_and_parent):
            return False
        # Under `srun --pty bash`, only the first task has a terminal to type this command into.
        if "SLURM_PTY_PORT" not in env or not any(p.has_terminal for p in processes[: depth + 1]):
            return True
        # But all tasks run a command given to srun itself, even behind a wrapper like `conda run`.
        arguments = list(processes[0].command[1:])
        given = list(task_and_parent[0].command) if task_and_parent else []
        return depth == 0 or (bool(arguments) and given[-len(arguments) :] == arguments)

    def place(self, env: Environment) -> Placement:
        # Only the step's own variables will do: the job's also cover nodes that it is not on.
        listed = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST") or LOOPBACK
        hosts, per_node = expand_hosts(listed), env.get("SLURM_STEP_TASKS_PER_NODE")
        counts = expand_counts(per_node) if per_node else []
        nnodes = read_int(env, "SLURM_STEP_NUM_NODES", len(hosts))
        rank, size = read_int(env, "SLURM_PROCID"), read_int(env, "SLURM_STEP_NUM_TASKS")
        node, local_rank = read_int(env, "SLURM_NODEID", 0), read_int(env, "SLURM_LOCALID", rank)
        local_ranks = tuple(int(n) for n in env.get("SLURM_GTIDS", "").split(",") if n.isdecimal())
        layout = env.get("SLURM_DISTRIBUTION", "block")
        reserved = env.get("SLURM_STEP_RESV_PORTS", "").split(",")[0].split("-")[0]
        ports = (int(reserved),) if reserved.isdecimal() else ()
        # A requeued job keeps its id, and its steps start at 0 again.
        job = env.get("SLURM_HET_JOB_ID") or env.get("SLURM_JOB_ID")
        restart = env.get("SLURM_RESTART_COUNT", 0)
        return Placement(
            launcher=self.name,
            run_id=f"{env.get('SLURM_CLUSTER_NAME')} job {job} restart {restart} step {_step(env)}",
            rank=rank,
            world_size=size,
            # Not rank 0, because under `-m arbitrary` nobody else can tell which node that is on.
            is_coordinator=node == 0 and local_rank == 0,
            rank_0_coordinates=layout != "arbitrary",
            endpoint=Endpoint.from_env(env, hosts[0] if nnodes > 1 else LOOPBACK, ports=ports),
            node=env.get("SLURMD_NODENAME"),
            local_rank=local_rank,
            local_size=len(local_ranks) or (counts[node] if node < len(counts) else 1),
            node_rank=node,
            nnodes=nnodes,
            tasks_on=tuple(zip(hosts, counts, strict=False)),
            in_order=layout.startswith("block") or (size == nnodes and layout != "arbitrary"),
            local_ranks=local_ranks,
        )


def require_no_lost_variables(processes: Sequence[Process]) -> None:
    """Refuse to train alone in what may be one of srun's tasks, with its environment cleared."""
    steps = [_STEP_DAEMON.match(" ".join(each.command)) for each in processes]
    found = next(filter(None, steps), None) or _STEP_CGROUP.search(processes[0].cgroups)
    # At a terminal, the command was typed into one task alone.
    if not found or not found[2].isdecimal() or processes[0].has_terminal:
        return
    step = f"{found[1]}.{found[2]}"
    tasks = next(filter(None, (each.env.get("SLURM_STEP_NUM_TASKS") for each in processes)), None)
    with contextlib.suppress(LaunchError):
        tasks = tasks or scontrol.show("step", step).get("Tasks")
    if tasks != "1":
        raise LaunchError(
            f"srun started this process, in step {step}, but SLURM's variables do not reach it. If "
            f"the step has other tasks, each would train alone. Keep the SLURM_* variables: start "
            f"a container without --cleanenv or --containall. To train alone, set "
            f"d2dist.launch.launcher=local, or give a script's launch launcher='local'."
        )


def _step(env: Environment) -> str:
    return env.get("SLURM_STEP_ID", env.get("SLURM_STEPID", "0"))


def _depth_of_task(env: Environment, processes: Sequence[Process]) -> int:
    """The index in `processes` of the task that SLURM started, or `len(processes)` if absent."""
    pids, task = [str(each.pid) for each in processes], env.get("SLURM_TASK_PID", "")
    return pids.index(task) if task in pids else len(pids)


def _is_batch_script(task_and_parent: Sequence[Process]) -> bool:
    commands = [" ".join(each.command[:3]) for each in task_and_parent]
    if title := _STEP_DAEMON.match("".join(commands[1:])):
        return title[2] in ("batch", "interactive")
    return "/slurm_script" in "".join(commands[:1])  # /proc may hide root's processes


LAUNCHER = Slurm()
