"""What `train` and `doctor` have in common: detectron2's flags, and a launch by a config's keys."""

import argparse
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from detectron2.engine import default_argument_parser

from d2dist.launcher.launch import launch
from d2dist.training.config_file import Preview, peek


def stock_parser(prog: str, description: str | None) -> argparse.ArgumentParser:
    """detectron2's own parser, so that every stock flag works."""
    parser = default_argument_parser(
        epilog=f"Examples:\n  srun {prog} --config-file their_config.py\n"
        f"  {prog} --config-file demo --num-gpus 2 train.max_iter=100"
    )
    parser.prog, parser.description = prog, description
    return parser


def launch_by_config(
    main: Callable[[argparse.Namespace, Preview], Any], args: argparse.Namespace
) -> None:
    seen = peek(args.config_file, args.opts)
    keys = seen.settings.launch
    launch(
        main,
        args.num_gpus,
        args.num_machines,
        args.machine_rank,
        args.dist_url,
        args=(args, seen),
        timeout=timedelta(seconds=keys.timeout_s),
        startup_timeout=timedelta(seconds=keys.startup_timeout_s),
        eval_timeout=timedelta(seconds=keys.eval_timeout_s),
        device=seen.device,
        backend=keys.backend,
        launcher=keys.launcher,
        port=keys.port,
        quiet_ranks=keys.quiet_ranks,
    )
