"""Train or evaluate a LazyConfig. It takes every flag of detectron2's lazyconfig_train_net.py."""

from collections.abc import Sequence

from d2dist.cli import arguments, training
from d2dist.training import config_file


def main(argv: Sequence[str]) -> None:
    args = arguments.stock_parser("d2dist train", __doc__).parse_args(argv)
    args.config_file = config_file.locate(args.config_file)
    arguments.launch_by_config(training.run, args)
