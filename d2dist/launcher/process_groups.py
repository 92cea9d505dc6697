"""Makes a launch's process groups and destroys them, each within a deadline."""

import contextlib
import logging
import re
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from d2dist import compat, processes
from d2dist.cluster.topology import Topology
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
_NCCL_FAILED = "The ranks found each other, but NCCL could not connect them."
_NETWORK_CURE = (
    "Set NCCL_SOCKET_IFNAME to a network interface that reaches the other nodes. NCCL_DEBUG=INFO "
    "shows which it tried."
)
_HIDDEN_GPUS_CURE = (
    "The tasks on {} cannot see each other's GPUs, and NCCL may need to. Ask for the GPUs with "
    "--gpus-per-node, and not with --gpus-per-task or --gpu-bind."
)
_GPU_NOT_FOUND = re.compile(r"nvmlDeviceGetHandleBy|invalid device ordinal")
_CUDA_FAILED = re.compile(r"Cuda failure|[Uu]nhandled ?[Cc]uda ?[Ee]rror")
_INIT_FAILED = "Failed to initialize NCCL communicator"  # from torch 2.15 on, whatever the cause


def create(
    open_store: Callable[[], Any],
    rank: int,
    topology: Topology,
    backend: str,
    settings: LaunchSettings,
    give_up: Callable[[str], None],
) -> World:
    """Make the default group and the others, and connect them.

    Args:
        give_up: called from a thread, with advice, if connecting outlasts the start-up timeout.
    """
    timeout = timedelta(seconds=settings.timeout_s)
    eval_timeout = timedelta(seconds=settings.eval_timeout_s)
    deadline = partial(_deadline, settings.startup_timeout_s, give_up)
    connecting_gloo = connecting = partial(_connecting_gloo, deadline)
    options: Any = {"rank": rank, "world_size": len(topology.nodes), "timeout": timeout}
    if backend == "nccl":
        connecting = partial(_connecting_nccl, deadline, topology.node_with_hidden_gpus)
        options |= compat.nccl_options(topology.gpu_indices[rank])

    with connecting_gloo():
        store = open_store()
    with connecting():  # from torch 2.15 on, NCCL connects as soon as its group is made
        dist.init_process_group(backend, store=store, **options)
    with connecting_gloo():
        cpu, own, evaluation = (
            dist.new_group(backend="gloo", timeout=each)
            for each in (timeout, timeout, eval_timeout)
        )
        dist.barrier(own)
    with connecting():
        nodes = list(topology.ranks_by_node().values())
        local, _ = dist.new_subgroups_by_enumeration(nodes, timeout=timeout)
        if backend == "nccl":
            _connect_nccl()
    return World(local, cpu, own, evaluation, store, timeout, eval_timeout)


def _connect_nccl() -> None:
    """Run a first collective, in which NCCL connects. Left to DDP, that would have no deadline."""
    ones = torch.ones(1, device="cuda")
    dist.all_reduce(ones)
    ones.item()


@contextlib.contextmanager
def _deadline(limit_s: float, give_up: Callable[[str], None], advice: str) -> Iterator[None]:
    """Towards an address that drops packets, a backend waits for its whole timeout, or for ever."""
    overdue = threading.Timer(limit_s, give_up, [advice])
    overdue.daemon = True
    overdue.start()
    try:
        yield
    finally:
        overdue.cancel()


@contextlib.contextmanager
def _connecting_gloo(deadline: Callable) -> Iterator[None]:
    try:
        with deadline(_GLOO_ADVICE):
            yield
    except RuntimeError as error:
        if describes_network(error):
            raise GroupError(f"{_GLOO_ADVICE} The error was: {error}") from error
        raise


@contextlib.contextmanager
def _connecting_nccl(deadline: Callable, node_with_hidden_gpus: str | None) -> Iterator[None]:
    """Give the cure that NCCL's error points to, or else each that the topology leaves open."""
    gpu_cure = node_with_hidden_gpus and _HIDDEN_GPUS_CURE.format(node_with_hidden_gpus)
    cures = f"{gpu_cure} Or else: {_NETWORK_CURE}" if gpu_cure else _NETWORK_CURE
    try:
        with deadline(f"{_NCCL_FAILED} {cures}"):
            yield
    except RuntimeError as error:
        text = str(error)
        if "Duplicate GPU detected" in text:
            raise LaunchError(
                "NCCL found two ranks on one GPU. It counts MIG slices of one card as one GPU too. "
                "Give each rank a card of its own, or set d2dist.launch.backend=gloo."
            ) from error
        if gpu_cure and _GPU_NOT_FOUND.search(text):
            raise LaunchError(f"{_NCCL_FAILED} {gpu_cure} The error was: {text}") from error
        is_about_a_gpu = _GPU_NOT_FOUND.search(text) or _CUDA_FAILED.search(text)
        if is_about_a_gpu or not (describes_network(error) or _INIT_FAILED in text):
            raise
        cures = _NETWORK_CURE if "no socket interface" in text else cures
        raise GroupError(f"{_NCCL_FAILED} {cures} The error was: {text}") from error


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
