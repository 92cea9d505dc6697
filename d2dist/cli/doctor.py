"""Check a launch. Run it under the training's own srun line, with or without its config."""

from collections.abc import Sequence

from d2dist.engine import checkup, config_file, program


def main(argv: Sequence[str]) -> None:
    args = program.stock_parser("d2dist doctor", __doc__).parse_args(argv)
    args.config_file = args.config_file and config_file.locate(args.config_file)
    program.launch_by_config(checkup.run, args)
