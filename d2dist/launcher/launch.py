"""`launch`: from whatever started this process to `main_func`, on every rank."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from d2dist import d2compat
from d2dist.cluster.allocation import with_reachable_nodes
from d2dist.cluster.detect import detect
from d2dist.cluster.flags import Flags
from d2dist.cluster.placement import Placement
from d2dist.distributed import world
from d2dist.errors import ConfigError, LaunchError, require_choice, show_error
from d2dist.launcher import lifecycle, log_lines
from d2dist.launcher.spawn import spawn
from d2dist.settings import BACKENDS, LaunchSettings

_DEFAULTS = LaunchSettings()


def launch(
    main_func: Callable[..., Any],
    num_gpus_per_machine: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str | None = None,
    args: tuple = (),
    timeout: timedelta = timedelta(seconds=_DEFAULTS.timeout_s),
    *,
    startup_timeout: timedelta = timedelta(seconds=_DEFAULTS.startup_timeout_s),
    eval_timeout: timedelta = timedelta(seconds=_DEFAULTS.eval_timeout_s),
    device: str = "auto",
    backend: str = "auto",
    launcher: str = "auto",
    port: int | None = None,
    quiet_ranks: bool = False,
) -> Any:
    """Call `main_func(*args)` on every rank. A drop-in for `detectron2.engine.launch`.

    Under srun, torchrun or mpirun this process is one rank, and needs no address or machine rank.
    Otherwise, and with one SLURM task on each node, it spawns `num_gpus_per_machine` ranks.
    When any rank fails, all end, and say which it was.

    Args:
        timeout: for a collective, on every group.
        startup_timeout: for all ranks to connect.
        eval_timeout: how long ranks wait in `d2dist.EvalHook` while the main rank evaluates.
        device: "cuda", "cpu", or "auto" for CUDA if there is a GPU.
        backend, launcher, port, quiet_ranks: as the `d2dist.launch` keys in docs/config.md.

    Returns:
        What `main_func` returned, or None if the ranks were spawned.
    """
    limits = {"timeout": timeout, "startup_timeout": startup_timeout, "eval_timeout": eval_timeout}
    for name, value in limits.items():
        if not isinstance(value, timedelta) or value <= timedelta(0):
            raise ConfigError(f"{name} must be a timedelta above 0, but it is {value!r}.")
    seconds: Any = {f"{name}_s": value.total_seconds() for name, value in limits.items()}
    backend = require_choice("backend", backend, BACKENDS)
    settings = LaunchSettings(launcher, backend, port=port, quiet_ranks=quiet_ranks, **seconds)
    flags = Flags(num_gpus_per_machine, num_machines, machine_rank, dist_url, port)
    return launch_with(partial(main_func, *args), flags, settings, str(device))


def launch_with(
    main: Callable, flags: Flags, settings: LaunchSettings, device: str, number: int = 0
) -> Any:
    if dist.is_initialized():
        raise LaunchError(
            "launch makes the process group, but there already is one. Remove the call of "
            "init_process_group, or call the main function directly."
        )
    placement = with_reachable_nodes(detect(os.environ, settings.launcher, flags), os.environ)
    if number:  # or a rank that is ahead could join the launch before
        placement = replace(placement, run_id=f"{placement.run_id} {number}")
    run_rank = partial(_run_rank, main, settings, device)
    return spawn(placement, run_rank) if placement.spawn > 1 else run_rank(placement, show_error)


def _run_rank(
    main: Callable, settings: LaunchSettings, device: str, placement: Placement, show: Callable
) -> Any:
    with contextlib.ExitStack() as stack:
        stack.enter_context(log_lines.logging_like_detectron2(placement.rank == 0))
        stack.enter_context(log_lines.only_tracebacks_that_help())
        stack.enter_context(log_lines.quiet_about_a_full_disk())
        stack.enter_context(d2compat.noting_drawn_seeds())
        stack.enter_context(lifecycle.joined(placement, settings, device, show))
        if groups := world.current:
            stack.enter_context(d2compat.groups_in_comm(groups.local, groups.cpu_group))
        if settings.quiet_ranks:
            stack.enter_context(log_lines.printing_on_main_rank(placement.rank == 0))
        return main()
