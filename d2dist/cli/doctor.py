"""Check a launch. Run it under the training's own srun line, with or without its config."""

from collections.abc import Sequence

from d2dist.cli import arguments, checkup
from d2dist.training import config_file


def main(argv: Sequence[str]) -> None:
    args = arguments.stock_parser("d2dist doctor", __doc__).parse_args(argv)
    args.config_file = args.config_file and config_file.locate(args.config_file)
    arguments.launch_by_config(checkup.run, args)
