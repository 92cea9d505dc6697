"""gloo under NCCL's name. Like NCCL, it takes only tensors that are on its own card."""

import os

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.simulated_gpu.card import HOST, UNKNOWN, card, thread, wrap

_groups = set()  # by name
_bound = {}  # the default group's `index`, which the other groups inherit


def index_on_torch_2_15(device_id, env, rank, devices):
    """The card that NCCL takes from torch 2.15 on, whichever card is the current one."""
    return device_id.index if device_id else int(env.get("LOCAL_RANK", rank)) % devices


def check_collective(name, args, places):
    group = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
    if name == "barrier" or dist.ProcessGroup.unbox(group).group_name not in _groups:
        return
    if HOST in places:
        raise RuntimeError("No backend type associated with device type cpu")
    if others := set(places) - {UNKNOWN, _bound["index"]}:
        raise RuntimeError(f"The group is on cuda:{_bound['index']}, and a tensor on {others}.")


def install():
    wrap(dist, "init_process_group", _init_process_group)
    wrap(c10d, "_new_process_group_helper", _new_group)
    wrap(c10d, "_get_object_coll_device", _device_for_objects)


def _init_process_group(initialize, *args, device_id=None, **kwargs):
    initialize(*args, **kwargs)
    _bound["index"] = thread.device
    if torch.__version__ >= "2.15":
        rank, devices = dist.get_rank(), len(card.names)
        _bound["index"] = index_on_torch_2_15(device_id, os.environ, rank, devices)


def _new_group(make, size, rank, ranks, backend, *args, **kwargs):
    if backend != "nccl":
        return make(size, rank, ranks, backend, *args, **kwargs)
    group, store = make(size, rank, ranks, "gloo", *args, **kwargs)
    if isinstance(group, dist.ProcessGroup):
        _groups.add(group.group_name)
        c10d._world.pg_map[group] = "nccl", store
        c10d._world.pg_backend_config[group] = "cuda:nccl"
    return group, store


def _device_for_objects(usual, group=None):
    return "cuda" if dist.get_backend(group) == "nccl" else usual(group)
