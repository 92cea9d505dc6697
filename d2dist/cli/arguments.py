"""The arguments that several commands have. No torch."""

import argparse

from d2dist.cluster.flags import stock_default_url

PATH_HELP = "a checkpoint. A run's folder means its best one, or failing that its final or newest"


def parser_for(command: str, description: str | None, *examples: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        f"d2dist {command}",
        description=description,
        epilog="\n  ".join([f"example{'s' * (len(examples) > 1)}:", *examples]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_config(parser: argparse.ArgumentParser) -> None:
    """A config and its overrides, which arrive in `config_file` and `opts`."""
    about = "a LazyConfig, or the name of one that d2dist ships, such as demo"
    parser.add_argument("--config-file", default="", metavar="FILE", help=about)
    about = "overrides of the config, such as optimizer.lr=0.01"
    parser.add_argument("opts", nargs="*", metavar="KEY=VALUE", help=about)


def add_launch_flags(parser: argparse.ArgumentParser) -> None:
    """detectron2's flags for a launch."""
    add = parser.add_argument_group("without srun, or with one task a node").add_argument
    add("--num-gpus", type=int, default=1, metavar="N", help="how many ranks a node starts")
    add("--num-machines", type=int, default=1, metavar="N", help="how many nodes, without srun")
    add("--machine-rank", type=int, default=0, metavar="N", help="this node's number, from 0")
    about = "the first node's address, as tcp://HOST:PORT"
    add("--dist-url", default=stock_default_url(), metavar="URL", help=about)


def add_flags_for_a_checkpoint(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config-file", metavar="FILE", help="use this config, and not the checkpoint's own")
    add("--num-gpus", type=int, default=1, metavar="N", help="how many ranks, without srun")
    parser.set_defaults(num_machines=1, machine_rank=0, dist_url=None)
