"""What the commands that start ranks have in common: their paths, and a launch by a config."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from d2dist.cluster.flags import Flags
from d2dist.config.loading import find_config
from d2dist.config.preview import Preview
from d2dist.launcher.launch import launch_with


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


def launch_by_config(
    main: Callable, args: argparse.Namespace, seen: Preview, number: int = 0
) -> None:
    """Call `main(args, seen)` on every rank. Each further launch of a command needs a `number`."""
    keys = seen.settings.launch
    flags = Flags(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, keys.port)
    launch_with(partial(main, args, seen), flags, keys, seen.device, number)
