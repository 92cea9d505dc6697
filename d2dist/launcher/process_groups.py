"""Makes a launch's process groups and destroys them, each within a deadline."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from d2dist import compat, processes
from d2dist.distributed.world import World
from d2dist.errors import LaunchError
from d2dist.launcher.diagnosis import GroupError, describes_network
from d2dist.settings import LaunchSettings

logger = logging.getLogger(__name__)

_DESTROY_S = 10
_GLOO_ADVICE = (
    "The ranks found each other, but could not form their process groups. If a node has several "
    "network interfaces, set GLOO_SOCKET_IFNAME (and NCCL_SOCKET_IFNAME) to one that reaches the "
    "other nodes."
)
_NCCL_ADVICE = (
    "The ranks are connected through gloo, but NCCL could not connect them. Set NCCL_SOCKET_IFNAME "
    "to a network interface that reaches the other nodes. NCCL_DEBUG=INFO shows which it tried."
)


def create(
    open_store: Callable[[], Any],
    rank: int,
    nodes: Sequence[Sequence[int]],
    backend: str,
    settings: LaunchSettings,
    give_up: Callable[[str], None],
) -> World:
    """Make the default group and the others, and connect them.

    Args:
        nodes: each node's ranks.
        give_up: called from a thread, with advice, if connecting outlasts the start-up timeout.
    """
    size, timeout = sum(map(len, nodes)), timedelta(seconds=settings.timeout_s)
    eval_timeout = timedelta(seconds=settings.eval_timeout_s)
    with _connecting(_GLOO_ADVICE, settings.startup_timeout_s, give_up):
        store = open_store()
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        cpu, own, evaluation = (
            dist.new_group(backend="gloo", timeout=each)
            for each in (timeout, timeout, eval_timeout)
        )
        local, _ = dist.new_subgroups_by_enumeration(list(map(list, nodes)), timeout=timeout)
        dist.barrier(own)
    if backend == "nccl":
        with _connecting(_NCCL_ADVICE, settings.startup_timeout_s, give_up):
            _connect_nccl()
    return World(local, cpu, own, evaluation, store, timeout, eval_timeout)


def _connect_nccl() -> None:
    """Run a first collective, in which NCCL connects. Left to DDP, that would have no deadline."""
    ones = torch.ones(1, device="cuda")
    dist.all_reduce(ones)
    ones.item()


@contextlib.contextmanager
def _connecting(advice: str, limit_s: float, give_up: Callable[[str], None]) -> Iterator[None]:
    # Towards an address that drops packets, a backend waits for its whole timeout, or for ever.
    overdue = threading.Timer(limit_s, give_up, [advice])
    overdue.daemon = True
    overdue.start()
    try:
        yield
    except RuntimeError as error:
        if "Duplicate GPU detected" in str(error):
            raise LaunchError(
                "NCCL found two ranks on one GPU. It counts MIG slices of one card as one GPU too. "
                "Give each rank a card of its own, or set d2dist.launch.backend=gloo."
            ) from error
        if describes_network(error):
            raise GroupError(f"{advice} The error was: {error}") from error
        raise
    finally:
        overdue.cancel()


def destroy(gpu_index: int | None) -> None:
    """Destroy all groups. NCCL waits there for the node's other ranks, which may never come."""
    if not dist.is_initialized():
        return
    if dist.get_backend() != "nccl":
        compat.destroy_process_groups()
        return

    def destroy_on_device() -> None:
        torch.cuda.set_device(gpu_index)  # each thread has its own current device
        compat.destroy_process_groups()

    processes.bound_shutdown()  # a model may still hold a group, whose destructor can wait too
    thread = processes.in_background(destroy_on_device)
    thread.join(_DESTROY_S)
    if thread.is_alive():
        logger.warning(f"NCCL has not shut down within {_DESTROY_S} s. Going on without it.")
