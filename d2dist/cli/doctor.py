"""Check a config before it is queued. Under the training's srun line, check the network too."""

import argparse
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from tabulate import tabulate

from d2dist.cli import arguments, launching
from d2dist.cluster.topology import spans
from d2dist.config.loading import find_config
from d2dist.config.preview import Preview, peek
from d2dist.distributed.identity import get_rank
from d2dist.errors import ConfigError, LaunchError
from d2dist.reports.cluster_checks import check_cluster
from d2dist.reports.doctor import check_config

_EXAMPLES = (
    "d2dist doctor --config-file their_config.py",
    "srun --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 d2dist doctor --network-only",
)
_COLUMNS = ["group", "backend", "ranks", "latency, ms", "MB/s"]


def main(argv: Sequence[str]) -> None:
    parser = arguments.parser_for("doctor", __doc__, *_EXAMPLES)
    arguments.add_config(parser)
    parser.add_argument("--network-only", action="store_true", help="do not try the config")
    parser.add_argument("--resume", action="store_true", help="check that the run can go on")
    # So that any command line of `train` can be pasted.
    parser.add_argument("--eval-only", action="store_true", help=argparse.SUPPRESS)
    arguments.add_launch_flags(parser)
    args = parser.parse_intermixed_args(argv)
    if args.config_file:
        args.config_file = find_config(args.config_file)
    try:
        seen = peek(args.config_file, args.opts)
    except ConfigError:
        if args.network_only or not args.config_file:
            raise
        seen = peek(None, [])  # the config's checks report it, with all else
    # A login node has no GPU, and needs none for this. A job step does.
    if not (torch.cuda.is_available() or "SLURM_STEP_ID" in os.environ or args.network_only):
        launch = replace(seen.settings.launch, backend="auto", launcher="auto")
        seen = replace(seen, device="cpu", settings=replace(seen.settings, launch=launch))
    launching.launch_by_config(_run_rank, args, seen)


def _run_rank(args: argparse.Namespace, seen: Preview) -> None:
    cluster = check_cluster(Path(seen.output_dir or "output"))
    findings: list[str] = []
    problems: list[str] = []
    if args.config_file and not args.network_only:
        findings, problems = check_config(args.config_file, args.opts, args.resume)
    problems, devices = cluster.problems + problems, cluster.devices
    if get_rank() == 0:
        print("versions:", ", ".join(f"{name} {value}" for name, value in cluster.versions.items()))
        on = {name: spans(n for n, its in enumerate(devices) if its == name) for name in devices}
        print(
            "devices:",
            "; ".join(
                f"{name} on rank{'s' * (not ranks.isdecimal())} {ranks}"
                for name, ranks in on.items()
            ),
        )
        if cluster.links:
            print(tabulate(cluster.links, _COLUMNS, floatfmt=".2f"))
        for line in findings:
            print(line)
        if "SLURM_JOB_ID" in os.environ and not shutil.which("scontrol"):
            print("note: there is no scontrol here, so a stopped run saves but is not requeued.")
        print(f"{len(problems) or 'No'} problem{'s' * (len(problems) != 1)} found.", flush=True)
    if problems:
        raise LaunchError("\n".join(problems))
