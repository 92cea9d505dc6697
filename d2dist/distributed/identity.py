"""This process's place in the process group. None of these calls communicates.

With no group, as before `launch`, a process is rank 0 of 1.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from d2dist.cluster.detect import detect
from d2dist.errors import D2DistError


@dataclass(frozen=True)
class LocalPlace:
    local_rank: int = 0
    local_size: int = 1
    node_rank: int = 0
    nnodes: int = 1
    device: torch.device | None = None
    fewest_cpus: int | None = None
    node_of_each_rank: Sequence[str] = ()


launched: LocalPlace | None = None  # what the rendezvous found, inside a launch


def is_distributed() -> bool:
    """Whether there are other ranks."""
    return get_world_size() > 1


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_local_rank() -> int:
    return _place().local_rank


def get_nproc_per_node() -> int:
    """The number of ranks on this node. Other nodes may have more or fewer."""
    return _place().local_size


def get_node_rank() -> int:
    return _place().node_rank


def get_nnodes() -> int:
    return _place().nnodes


def backend() -> str | None:
    """The process group's backend, or None if there is no group."""
    if not dist.is_initialized():
        return None
    # `get_backend` says "undefined" for a group whose backends torch chose.
    by_device = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    return by_device.get("cuda") or next(iter(by_device.values()))


def device() -> torch.device:
    """The device that this rank computes on."""
    if (chosen := _place().device) is not None:
        return chosen
    if torch.cuda.is_available() and backend() != "gloo":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def fewest_cpus() -> int | None:
    """The fewest CPUs that any rank has to itself, or None outside a launch."""
    return _place().fewest_cpus


def node_of_each_rank() -> list[str]:
    """The nodes' names in rank order, or an empty list outside a launch."""
    return list(_place().node_of_each_rank)


def _place() -> LocalPlace:
    if launched is not None:
        return launched
    if not is_distributed():
        return LocalPlace()
    rank, world_size = get_rank(), get_world_size()
    return _place_by_launcher(rank, world_size) or _place_by_arithmetic(rank, world_size)


@functools.cache
def _place_by_launcher(rank: int, world_size: int) -> LocalPlace | None:
    """The place in a group that d2dist did not make, if the launcher's variables describe it."""
    with contextlib.suppress(D2DistError):
        place = detect(os.environ)
        if (place.rank, place.world_size) == (rank, world_size):
            return LocalPlace(place.local_rank, place.local_size, place.node_rank, place.nnodes)
    return None


def _place_by_arithmetic(rank: int, world_size: int) -> LocalPlace:
    """A spawned rank's place: assume equal nodes under detectron2's `launch`, or else one node."""
    size = world_size
    if (comm := sys.modules.get("detectron2.utils.comm")) is not None:
        with contextlib.suppress(AssertionError):  # it has no local group
            size = comm.get_local_size()
    return LocalPlace(rank % size, size, rank // size, -(-world_size // size))
