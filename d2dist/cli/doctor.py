"""Check a config before it is queued. Under the training's srun line, check the network too."""

import argparse
import os
import platform
import shutil
import socket
import statistics
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import detectron2
import torch
import torch.distributed as dist
from detectron2.utils import comm
from tabulate import tabulate

import d2dist
from d2dist.cli import launching
from d2dist.cluster.topology import spans
from d2dist.config.loading import Preview, find_config, load_config, peek
from d2dist.distributed import identity, world
from d2dist.errors import ConfigError, LaunchError
from d2dist.output_dir.filesystem import appears
from d2dist.reports.config_checks import Rehearsal
from d2dist.settings import read_settings

_LARGE_BYTES = 16 * 2**20
_LEAST_SHARED_MEMORY = 2**28
_COLUMNS = ["group", "backend", "ranks", "latency, ms", "MB/s"]


def main(argv: Sequence[str]) -> None:
    parser = launching.parser("d2dist doctor", __doc__)
    parser.add_argument("--network-only", action="store_true", help="do not try the config")
    args = parser.parse_args(argv)
    if args.config_file:
        args.config_file = find_config(args.config_file)
    try:
        seen = peek(args.config_file, args.opts)
    except ConfigError:
        if args.network_only or not args.config_file:
            raise
        seen = peek(None, [])  # the rehearsal reports it, with all else
    # A login node has no GPU, and needs none for this. A job step does.
    if not (torch.cuda.is_available() or "SLURM_STEP_ID" in os.environ or args.network_only):
        launch = replace(seen.settings.launch, backend="auto", launcher="auto")
        seen = replace(seen, device="cpu", settings=replace(seen.settings, launch=launch))
    launching.launch_by_config(_run_rank, args, seen)


def _run_rank(args: argparse.Namespace, seen: Preview) -> None:
    versions = comm.all_gather(_versions())
    links = list(_try_groups())
    problems = [
        *_mismatches(versions),
        *_on_any_rank(_folder_problem(Path(seen.output_dir or "output"))),
        *_on_any_rank(_shared_memory_problem()),
    ]
    findings: list[str] = []
    if args.config_file and not args.network_only:
        findings, of_config = _rehearse(args)
        problems += of_config
    on_gpu = identity.device().type == "cuda"
    devices = comm.all_gather(torch.cuda.get_device_name() if on_gpu else "cpu")
    if comm.is_main_process():
        print("versions:", ", ".join(f"{name} {value}" for name, value in versions[0].items()))
        on = {name: spans(n for n, its in enumerate(devices) if its == name) for name in devices}
        print("devices:", "; ".join(f"{name} on ranks {ranks}" for name, ranks in on.items()))
        if links:
            print(tabulate(links, _COLUMNS, floatfmt=".2f"))
        for line in findings:
            print(line)
        if "SLURM_JOB_ID" in os.environ and not shutil.which("scontrol"):
            print("note: there is no scontrol here, so a stopped run saves but is not requeued.")
        print(f"{len(problems) or 'No'} problem{'s' * (len(problems) != 1)} found.", flush=True)
    if problems:
        raise LaunchError("\n".join(problems))


def _rehearse(args: argparse.Namespace) -> tuple[list[str], list[str]]:
    try:
        cfg = load_config(args.config_file, args.opts)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if each.filename == args.config_file]
        place = f", line {own[-1].lineno}" if own else ""
        return [], [f"{args.config_file}{place}: {type(error).__name__}: {error}"]
    if not {"model", "dataloader", "train"} <= cfg.keys():
        read_settings(cfg)
        return ["note: this config lacks model, dataloader or train, so it is not tried."], []
    rehearsal = Rehearsal(cfg, args.config_file)
    rehearsal.run()
    return rehearsal.findings, rehearsal.problems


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
