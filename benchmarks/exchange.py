"""A step on 8 real ranks, beside stock's, where all that differs is what the ranks exchange.

The model sleeps for 60 ms and has five losses. The loaders have no workers.
"""

import argparse
import logging

import numpy as np
from overhead import Sleeping, step_ms
from workloads import SIZES_HELP, as_dicts, read_sizes

import d2dist

RANKS, ROUNDS = 8, 5


def main(args: argparse.Namespace) -> None:
    logging.disable(logging.WARNING)
    dicts = as_dicts(read_sizes(args.sizes))
    rounds = [
        [step_ms(Sleeping(0.06, losses=5), dicts, ranks, workers=0)[0] for ranks in (None, RANKS)]
        for _ in range(ROUNDS)
    ]
    stock, ours = np.median(rounds, axis=0)
    print(f"stock: {stock:.1f} ms a step, d2dist: {ours:.1f} ms ({ours / stock:.3f}x)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", help=SIZES_HELP)
    d2dist.launch(main, RANKS, args=(parser.parse_args(),), device="cpu", quiet_ranks=True)
