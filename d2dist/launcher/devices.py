"""The devices that this process can see, and taking the one that it was given."""

import os
import socket

import torch

from d2dist import compat
from d2dist.errors import ConfigError


def survey(device: str, backend: str) -> tuple[str, list[str]]:
    """The backend for a `train.device` or "auto", and an id for each GPU to choose from."""
    kind = device.partition(":")[0]
    on_gpu = kind == "cuda" or (kind == "auto" and torch.cuda.is_available())
    if on_gpu:
        require_gpu(device)
    if backend == "nccl" and not on_gpu:
        raise ConfigError("d2dist.launch.backend=nccl needs train.device=cuda. Or use gloo.")
    if backend == "auto":
        backend = "nccl" if on_gpu else "gloo"
    return backend, [_gpu_id(index) for index in range(torch.cuda.device_count() if on_gpu else 0)]


def require_gpu(device: str) -> None:
    if not torch.cuda.is_available():
        why = "sees no GPU" if torch.backends.cuda.is_built() else "has a torch built without CUDA"
        raise ConfigError(
            f"train.device={device}, but this process on {socket.gethostname()} {why}. Set "
            f"train.device=cpu, or use a CUDA build and ask for GPUs (srun --gpus-per-node=N)."
        )


def take(gpu_index: int | None, ranks_on_node: int) -> torch.device:
    if gpu_index is not None:
        torch.cuda.set_device(gpu_index)
        return torch.device("cuda", gpu_index)
    if ranks_on_node > 1 and "OMP_NUM_THREADS" not in os.environ:
        # Otherwise each rank starts a thread for every core, and they spin against each other.
        cores = max(1, (os.cpu_count() or 1) // ranks_on_node)
        torch.set_num_threads(min(torch.get_num_threads(), cores))
    return torch.device("cpu")


def _gpu_id(index: int) -> str:
    # MIG slices of one card may share its UUID, so their ids come from CUDA_VISIBLE_DEVICES.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if index < len(visible) and visible[index].startswith("MIG-"):
        return visible[index]
    if uuid := compat.gpu_uuid(index):
        return f"{socket.gethostname()} {uuid}"
    # Under --gpus-per-task=1 each task sees a GPU 0 of its own. If it is shared, NCCL will say so.
    task = os.environ.get("SLURM_PROCID") if torch.cuda.device_count() == 1 else None
    return f"{socket.gethostname()} {visible} {index} {task}"
