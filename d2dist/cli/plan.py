"""Compare stock's steps with each micro-batch size and the window. It needs no GPU or cluster."""

import argparse
import contextlib
import math
import sys
import textwrap
from collections.abc import Sequence

import numpy as np
from tabulate import tabulate

from d2dist.config.loading import find_config, load_config
from d2dist.reports.forecast import Forecast, Schedule, forecast
from d2dist.reports.plots import draw_steps
from d2dist.reports.trial_passes import time_steps
from d2dist.run.build import build_run

_NOISE = 1.03


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("d2dist plan", description=__doc__)
    parser.add_argument("--config-file", default="", metavar="FILE")
    parser.add_argument("--ranks", type=int, default=1, help="how many GPUs the run would have")
    parser.add_argument("--plot", metavar="FILE", help="draw a few steps into a .png, .svg or .pdf")
    parser.add_argument("--measure", action="store_true", help="time each choice on train.device")
    parser.add_argument("opts", nargs="*", metavar="key=value", help="config overrides")
    args = parser.parse_intermixed_args(argv)
    with contextlib.redirect_stdout(sys.stderr):  # datasets talk while they load
        cfg = load_config(find_config(args.config_file), args.opts)
        run = build_run(cfg, weightless=not args.measure)
        result = forecast(run, args.ranks)
        seconds = time_steps(run, result) if args.measure else None
    print(report(result, seconds))
    if args.plot:
        draw_steps(result, args.plot)


def report(result: Forecast, seconds: list[float] | None = None) -> str:
    """The table and its notes. `seconds` holds each schedule's step time, if that was measured."""
    steps, ranks = result.chosen.real.shape[:2]
    rows = [_row(each, result) for each in result.schedules]
    notes = [f"* {result.reason}"]
    if result.stock:
        saving = round(1 - result.stock.share / result.chosen.share, 3) or 0  # never "-0.0%"
        notes.append(f"Pixel saving: {saving:.1%} for the same images.")
    if any(each.can_cost_ap for each in result.schedules):
        notes.append("A window gives each step one shape, which can cost several points of AP.")
    if seconds:
        for row, each in zip(rows, seconds, strict=True):
            row["step time"] = f"{1000 * each:.0f} ms" if each < math.inf else "out of memory"
        notes.append(_advice(result, seconds))
    table = tabulate(rows, "keys", floatfmt=".3f")
    wrapped = "\n".join(textwrap.fill(note, 100, break_on_hyphens=False) for note in notes)
    return f"{ranks} rank{'s' * (ranks > 1)}, over {steps} steps\n\n{table}\n\n{wrapped}"


def _row(schedule: Schedule, result: Forecast) -> dict[str, object]:
    largest = np.unravel_index(np.argmax(schedule.padded), schedule.padded.shape)
    shapes = schedule.draws.sort_keys[largest]
    height, width = result.padding.pad(shapes.max(axis=0))
    megapixels = schedule.padded[largest] / 1e6
    return {
        "steps": schedule.name + " *" * (schedule is result.chosen),
        "useful share": schedule.share,
        "passes a step": schedule.real.shape[2],
        "largest pass": f"{len(shapes)} x {height} x {width} ({megapixels:.2f} Mpx)",
    }


def _advice(result: Forecast, seconds: list[float]) -> str:
    pairs = list(zip(seconds, result.schedules, strict=True))
    own = next(time for time, each in pairs if each is result.chosen)
    safe = [(time, each) for time, each in pairs if each is result.chosen or not each.can_cost_ap]
    time, fastest = min(safe, key=lambda pair: pair[0])
    if time == math.inf:
        return "No choice fits in this device's memory."
    if time * _NOISE >= own:
        return "No other choice is clearly faster here, except perhaps a window. Change nothing."
    changes = [f"d2dist.{k}={v}" for k, v in fastest.keys.items() if v != result.keys[k]]
    advice = f"The fastest here, windows apart, is {fastest.name}. Use {' '.join(changes)}"
    if result.obstacle and fastest.real.shape[2] > 1:
        return f"{advice}, but mind that {result.obstacle}."
    return advice
