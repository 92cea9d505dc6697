"""Train or evaluate a LazyConfig. It takes every flag of detectron2's lazyconfig_train_net.py."""

import argparse
from collections.abc import Sequence
from functools import partial

from d2dist.cli import arguments, launching
from d2dist.config.loading import find_config
from d2dist.config.preview import Preview, peek
from d2dist.distributed.identity import get_rank
from d2dist.run.evaluate import evaluate_only
from d2dist.run.requeued_code import code_to_run
from d2dist.run.train import train

_EXAMPLES = (
    "srun d2dist train --config-file their_config.py",
    "d2dist train --config-file demo --num-gpus 2 train.max_iter=100",
)


def main(argv: Sequence[str]) -> None:
    parser = arguments.parser_for("train", __doc__, *_EXAMPLES)
    arguments.add_config(parser)
    about = "go on from the output folder's newest checkpoint. A requeued job needs no flag"
    parser.add_argument("--resume", action="store_true", help=about)
    about = "only score train.init_checkpoint, or with --resume the newest checkpoint"
    parser.add_argument("--eval-only", action="store_true", help=about)
    arguments.add_launch_flags(parser)
    args = parser.parse_intermixed_args(argv)
    if args.eval_only:
        args.config_file = find_config(args.config_file)
        launching.launch_by_config(_print_scores, args, peek(args.config_file, args.opts))
    else:
        code, seen = code_to_run(args)
        launching.launch_by_config(partial(train, code=code), args, seen)


def _print_scores(args: argparse.Namespace, launched_with: Preview) -> None:
    results = evaluate_only(args, launched_with)
    if get_rank() == 0:
        print(results)
