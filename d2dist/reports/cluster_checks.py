"""`doctor`'s checks of a launch: versions, devices, the network and the output folder."""

import os
import platform
import shutil
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import detectron2
import torch
import torch.distributed as dist
from detectron2.utils import comm

import d2dist
from d2dist.distributed import identity, world
from d2dist.errors import LaunchError
from d2dist.output_dir.filesystem import appears

_LARGE_BYTES = 16 * 2**20
_LEAST_SHARED_MEMORY = 2**28


class ClusterReport(NamedTuple):
    versions: dict[str, str]
    devices: list[str]
    links: list[tuple]  # for each group: its name, backend, ranks, latency in ms, and MB/s
    problems: list[str]


def check_cluster(folder: Path) -> ClusterReport:
    """Every rank must call this, and gets the same report."""
    versions, links = comm.all_gather(_versions()), list(_try_groups())
    problems = [
        *_mismatches(versions),
        *_on_any_rank(_folder_problem(folder)),
        *_on_any_rank(_shared_memory_problem()),
    ]
    device = torch.cuda.get_device_name() if identity.device().type == "cuda" else "cpu"
    return ClusterReport(versions[0], comm.all_gather(device), links, problems)


def _versions() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "detectron2": detectron2.__version__,
        "d2dist": d2dist.__version__,
    }


def _try_groups() -> Iterator[tuple]:
    if (made := world.current) is None:
        return
    groups = {"all": dist.group.WORLD, "comm.all_gather": made.cpu, "node": made.local}
    for name, group in groups.items():
        backend, size = dist.get_backend(group), dist.get_world_size(group)
        device = identity.device() if backend == "nccl" else torch.device("cpu")
        small, large = (torch.ones(n, device=device) for n in (1, _LARGE_BYTES // 4))
        latency, duration = _time_all_reduce(small, group, 20), _time_all_reduce(large, group, 3)
        timings = comm.all_gather((size, latency, duration))
        if several := [each for each in timings if each[0] > 1]:  # the slowest node counts
            size, latency, duration = map(max, zip(*several, strict=True))
            yield name, backend, size, 1000 * latency, _LARGE_BYTES / 1e6 / duration


def _time_all_reduce(ones: torch.Tensor, group: Any, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        values, start = ones.clone(), time.perf_counter()
        dist.all_reduce(values, group=group)
        total = values[-1].item()  # waits for the GPU
        times.append(time.perf_counter() - start)
        if total != dist.get_world_size(group):
            raise LaunchError(f"Ones summed to {total}. Check this node's network and GPUs.")
    return statistics.median(times)


def _mismatches(versions: list[dict[str, str]]) -> Iterator[str]:
    hosts = comm.all_gather(socket.gethostname())
    for name in versions[0]:
        found = {each[name]: host for each, host in zip(versions, hosts, strict=True)}
        if len(found) > 1:
            where = ", ".join(f"{version} on {host}" for version, host in found.items())
            yield f"{name} differs between ranks: {where}. Use one environment on all nodes."


def _folder_problem(folder: Path) -> str | None:
    """For a moment, the main rank puts a file where the folder is or would be, for all to find."""
    folder = folder.absolute()
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    marker = problem = None
    if comm.is_main_process():
        try:
            tempfile.TemporaryFile(dir=existing).close()  # it has no name
            if identity.is_distributed():
                descriptor, marker = tempfile.mkstemp(prefix=".d2dist-doctor-", dir=existing)
                os.close(descriptor)
        except OSError as error:
            problem = f"cannot write to {folder} ({error.strerror}). Set another train.output_dir."
    shown = comm.all_gather(marker)[0]
    if shown and not appears(lambda: os.path.exists(shown)):
        problem = f"cannot see {folder}. Put train.output_dir on a filesystem that all nodes share."
    comm.synchronize()
    if marker:
        os.unlink(marker)
    return problem


def _shared_memory_problem() -> str | None:
    if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").total < _LEAST_SHARED_MEMORY:
        return (
            "has under 256 MB in /dev/shm, through which loader workers pass images. Enlarge it "
            "(docker's --shm-size), or set dataloader.train.num_workers=0."
        )
    return None


def _on_any_rank(problem: str | None) -> list[str]:
    found = comm.all_gather(problem and f"{socket.gethostname()} {problem}")
    return list(dict.fromkeys(filter(None, found)))
