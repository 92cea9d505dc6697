"""What `train` and `doctor` have in common: detectron2's flags, and a launch by a config's keys."""

import argparse
from collections.abc import Callable
from functools import partial

from detectron2.engine import default_argument_parser

from d2dist.cluster.flags import Flags
from d2dist.config.preview import Preview
from d2dist.launcher.launch import launch_with


def parser(prog: str, description: str | None) -> argparse.ArgumentParser:
    made = default_argument_parser(
        epilog=f"Examples:\n  srun {prog} --config-file their_config.py\n"
        f"  {prog} --config-file demo --num-gpus 2 train.max_iter=100"
    )
    made.prog, made.description = prog, description
    return made


def launch_by_config(main: Callable, args: argparse.Namespace, seen: Preview) -> None:
    """Call `main(args, seen)` on every rank."""
    keys = seen.settings.launch
    flags = Flags(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, keys.port)
    launch_with(partial(main, args, seen), flags, keys, seen.device)
