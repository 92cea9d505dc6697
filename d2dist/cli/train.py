"""Train or evaluate a LazyConfig. It takes every flag of detectron2's lazyconfig_train_net.py."""

import argparse
from collections.abc import Sequence
from functools import partial

from d2dist.cli import launching
from d2dist.config.loading import find_config
from d2dist.config.preview import Preview, peek
from d2dist.distributed.identity import get_rank
from d2dist.run.evaluate import evaluate_only
from d2dist.run.requeued_command import identify
from d2dist.run.train import train


def main(argv: Sequence[str]) -> None:
    args = launching.parser("d2dist train", __doc__).parse_args(argv)
    if args.eval_only:
        args.config_file = find_config(args.config_file)
        launching.launch_by_config(_print_scores, args, peek(args.config_file, args.opts))
    else:
        command, seen = identify(args)
        launching.launch_by_config(partial(train, command=command), args, seen)


def _print_scores(args: argparse.Namespace, launched_with: Preview) -> None:
    results = evaluate_only(args, launched_with)
    if get_rank() == 0:
        print(results)
