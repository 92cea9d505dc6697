"""What the commands have in common: their flags, and a launch by a config's keys."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from detectron2.engine import default_argument_parser

from d2dist.cluster.flags import Flags
from d2dist.config.loading import find_config
from d2dist.config.preview import Preview
from d2dist.launcher.launch import launch_with

PATH_HELP = "a checkpoint, or a run's folder for its best, else final, else newest one"


def parser(prog: str, description: str | None) -> argparse.ArgumentParser:
    made = default_argument_parser(
        epilog=f"Examples:\n  srun {prog} --config-file their_config.py\n"
        f"  {prog} --config-file demo --num-gpus 2 train.max_iter=100"
    )
    made.prog, made.description = prog, description
    return made


def parser_for_a_checkpoint(
    prog: str, description: str | None, example: str
) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(prog, description=description, epilog=f"Example: {example}")
    made.add_argument("--config-file", metavar="FILE", help="for a checkpoint that holds no config")
    made.add_argument("--num-gpus", type=int, default=1, metavar="N", help="ranks, outside srun")
    made.set_defaults(num_machines=1, machine_rank=0, dist_url=None)
    return made


def parse_with_overrides(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> argparse.Namespace:
    """Split `words` into paths, and the overrides in `opts`. A sweep's folder may hold a `=`."""
    args = parser.parse_intermixed_args(argv)
    args.opts = [w for w in args.words if re.match(r"[\w.]+=", w) and not Path(w).exists()]
    args.words = [each for each in args.words if each not in args.opts]
    if not args.words:
        parser.error(f"it needs a path. {args.opts[0]} is none, so it counts as an override")
    args.config_file = args.config_file and find_config(args.config_file)
    return args


def shown(path: str | Path) -> str:
    return min(str(path), os.path.relpath(path), key=len)


def launch_by_config(main: Callable, args: argparse.Namespace, seen: Preview) -> None:
    """Call `main(args, seen)` on every rank."""
    keys = seen.settings.launch
    flags = Flags(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, keys.port)
    launch_with(partial(main, args, seen), flags, keys, seen.device)
