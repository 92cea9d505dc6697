"""Placement under srun, where each task is one rank."""

from d2dist.cluster.hostlist import expand_counts, expand_hosts
from d2dist.cluster.placement import LOOPBACK, Environment, Placement, read_int, venue_from

MARKERS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID")

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script, salloc's interactive shell and the like


def is_present(env: Environment) -> bool:
    """Whether this is a task of a step. A batch script has a rank too, but no step."""
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID", "0"))
    in_step = "SLURM_PROCID" in env and "SLURM_STEP_NUM_TASKS" in env
    return in_step and step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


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


def job_attempt(env: Environment) -> str:
    """Names this job and restart. A requeued job keeps its id, and its steps start at 0 again."""
    job = env.get("SLURM_HET_JOB_ID") or env.get("SLURM_JOB_ID")
    return f"{env.get('SLURM_CLUSTER_NAME')} job {job} restart {env.get('SLURM_RESTART_COUNT', 0)}"


def step_id(env: Environment) -> str | None:
    """`job.step`, as scancel takes it."""
    job, step = env.get("SLURM_JOB_ID", ""), env.get("SLURM_STEP_ID", "")
    return f"{job}.{step}" if job.isdecimal() and step.isdecimal() else None
