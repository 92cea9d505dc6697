"""What `train` and `doctor` have in common: detectron2's flags, and a launch by a config's keys."""

import argparse
from collections.abc import Callable
from datetime import timedelta

from detectron2.engine import default_argument_parser

from d2dist.config.preview import Preview
from d2dist.launcher.launch import launch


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
