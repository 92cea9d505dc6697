"""Train or evaluate a LazyConfig. It takes every flag of detectron2's lazyconfig_train_net.py."""

import argparse
from collections.abc import Sequence

from d2dist.cli import launching
from d2dist.config.loading import find_config
from d2dist.config.preview import Preview, peek
from d2dist.distributed.identity import get_rank
from d2dist.run.train import evaluate_only, train


def main(argv: Sequence[str]) -> None:
    args = launching.parser("d2dist train", __doc__).parse_args(argv)
    args.config_file = find_config(args.config_file)
    work = _print_scores if args.eval_only else train
    launching.launch_by_config(work, args, peek(args.config_file, args.opts))


def _print_scores(args: argparse.Namespace, launched_with: Preview) -> None:
    results = evaluate_only(args, launched_with)
    if get_rank() == 0:
        print(results)
