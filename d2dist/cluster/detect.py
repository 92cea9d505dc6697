"""Decides which launcher started this process."""

from collections.abc import Sequence
from dataclasses import replace

from d2dist.cluster import launchers
from d2dist.cluster.ancestry import Process, age, lineage
from d2dist.cluster.flags import Flags
from d2dist.cluster.launchers import Launcher
from d2dist.cluster.launchers.slurm import LAUNCHER as SLURM
from d2dist.cluster.launchers.slurm import require_no_lost_variables
from d2dist.cluster.placement import Environment, Placement
from d2dist.errors import LaunchError, require_choice

_NO_SRUN = (
    "This is inside a SLURM job, but srun did not start it as a task, so it runs on this node "
    "alone, as it would outside SLURM. To use the job's tasks, put srun before the command."
)


def detect(
    env: Environment,
    launcher: str = "auto",
    flags: Flags | None = None,
    processes: Sequence[Process] | None = None,
) -> Placement:
    """This process's placement. `processes` is its `lineage`, which by default comes from /proc."""
    require_choice("d2dist.launch.launcher", launcher, launchers.choices())
    found, flags = launchers.registry().get(launcher), flags or Flags()
    if launcher == "auto":
        found = _innermost(env, processes := processes or lineage(env))
        if found is None and flags.num_machines == 1 and not SLURM.is_present(env):
            require_no_lost_variables(processes)
    elif found and not found.is_present(env):
        raise LaunchError(
            f"d2dist.launch.launcher={launcher}, but that launcher's variables are not set. Start "
            f"the command with {found.command}, or remove the key."
        )
    placement = flags.place(found, env)
    if found is None and launcher == "auto" and "SLURM_JOB_ID" in env:
        return replace(placement, warnings=(_NO_SRUN,))
    return placement


def _innermost(env: Environment, processes: Sequence[Process]) -> Launcher | None:
    """The launcher that set its variables last. Launchers nest, and the outer's are inherited."""
    present = [
        each
        for each in launchers.registry().values()
        if each.is_present(env) and each.runs_on_every_rank(env, processes)
    ]
    if len(present) < 2:
        return next(iter(present), None)
    ages = {each: age(each.variables, processes) for each in present}
    latest = [each for each in present if ages[each] == min(ages.values())]
    # A launcher that started an ancestor, as srun does, only passed on the equally old variables.
    if ancestor := next((each for each in latest if each.is_ancestor(env, processes)), None):
        return ancestor
    if latest[0].may_be_imitated(env):
        for other in present:
            if other is not latest[0] and _rank(other, env) == _rank(latest[0], env):
                return other
        latest = latest[1:] or latest
    first, *others = latest
    for other in others:
        if not other.is_scheduler and _rank(other, env) != _rank(first, env):
            raise LaunchError(
                f"{first.command}'s variables make this {_rank(first, env)}, and {other.command}'s "
                f"make it {_rank(other, env)}. Set d2dist.launch.launcher to the inner one."
            )
    return first


def _rank(launcher: Launcher, env: Environment) -> str:
    placement = launcher.place(env)
    return f"rank {placement.rank} of {placement.world_size}"
