"""Compare the stock loader's batches with planned ones. It needs no GPU, cluster or weights."""

import argparse
import contextlib
import sys
import textwrap
from collections.abc import Sequence

import numpy as np
from tabulate import tabulate

from d2dist.batching.cost import useful_share
from d2dist.cli.forecast import Forecast, forecast
from d2dist.cli.picture import draw
from d2dist.training.config_file import find_config, load_config


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("d2dist plan", description=__doc__)
    parser.add_argument("--config-file", default="", metavar="FILE")
    parser.add_argument("--ranks", type=int, default=1, help="how many GPUs the run would have")
    parser.add_argument("--plot", metavar="FILE", help="draw a few steps into a .png, .svg or .pdf")
    parser.add_argument("opts", nargs="*", metavar="key=value", help="config overrides")
    args = parser.parse_intermixed_args(argv)
    with contextlib.redirect_stdout(sys.stderr):  # datasets talk while they load
        cfg = load_config(find_config(args.config_file), args.opts)
        result = forecast(cfg, args.ranks)
    print(report(result))
    if result.remark:
        print(f"\n{textwrap.fill(result.remark, 100)}")
    if args.plot:
        draw(result, args.plot)


def report(result: Forecast) -> str:
    steps, ranks, batch_size, _ = result.planned.shape
    shares, rows = {}, []
    for name, shapes in [("stock", result.stock), ("d2dist", result.planned)]:
        shares[name] = useful_share(shapes, result.padding)
        batches = shapes.reshape(-1, batch_size, 2)
        pixels = result.padding.pixels(batches)
        height, width = result.padding.pad(batches[np.argmax(pixels)].max(axis=0))
        largest = f"{batch_size} x {height} x {width} ({pixels.max() / 1e6:.2f} Mpx)"
        rows.append((name, shares[name], largest))
    saving = round(1 - shares["stock"] / shares["d2dist"], 3) or 0  # never "-0.0%"
    return (
        f"{ranks} ranks x {batch_size} images, over {steps} steps\n\n"
        f"{tabulate(rows, ['loader', 'useful share', 'largest batch'], floatfmt='.3f')}\n\n"
        f"Pixel saving: {saving:.1%} for the same images."
    )
