"""What the tests need to start programs/probe.py as the tasks of a SLURM step."""

from tests.support import PROGRAMS

PROBE = PROGRAMS / "probe.py"


def step_of(rank, world_size, job, **more):
    """The variables of a one-node step."""
    names = ("JOB_ID", "STEP_ID", "PROCID", "LOCALID", "STEP_NUM_TASKS", "STEP_NODELIST")
    values = (job, 0, rank, rank, world_size, "localhost")
    return {f"SLURM_{name}": str(value) for name, value in zip(names, values, strict=True)} | more
