"""What `train` and `doctor` have in common: detectron2's flags, and a launch by a config's keys."""

from collections.abc import Callable, Sequence
from datetime import timedelta

from detectron2.engine import default_argument_parser

from d2dist.launcher.launch import launch
from d2dist.training.config_file import find_config, peek


def launch_by_config(
    main: Callable, prog: str, description: str | None, argv: Sequence[str], *, needs_config: bool
) -> None:
    """Call `main(args, the config's preview)` on every rank."""
    parser = default_argument_parser(
        epilog=f"Examples:\n  srun {prog} --config-file their_config.py\n"
        f"  {prog} --config-file demo --num-gpus 2 train.max_iter=100"
    )
    parser.prog, parser.description = prog, description
    args = parser.parse_args(argv)
    if needs_config or args.config_file:
        args.config_file = find_config(args.config_file)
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
