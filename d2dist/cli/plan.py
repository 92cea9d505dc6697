"""Estimate how much padding each micro-batch size would save. It needs no GPU or cluster."""

import contextlib
import dataclasses
import sys
import textwrap
from collections.abc import Sequence

import numpy as np
from tabulate import tabulate

from d2dist.cli import arguments
from d2dist.config.loading import find_config, load_config, typed_keys
from d2dist.config.unread import require_effects
from d2dist.reports.forecast import Forecast, Schedule, forecast
from d2dist.reports.measurement import measure
from d2dist.reports.steps_plot import draw_steps
from d2dist.run.build import build_run
from d2dist.speedups.trial import Result
from d2dist.training.tuning import describe


def main(argv: Sequence[str]) -> None:
    example = "d2dist plan --config-file their_config.py --ranks 8 --plot steps.png"
    parser = arguments.parser_for("plan", __doc__, example)
    arguments.add_config(parser)
    parser.add_argument("--ranks", type=int, default=1, help="how many GPUs the run would have")
    parser.add_argument("--plot", metavar="FILE", help="draw a few steps into a .png, .svg or .pdf")
    parser.add_argument(
        "--measure", action="store_true", help="also time each size on train.device"
    )
    args = parser.parse_intermixed_args(argv)
    with contextlib.redirect_stdout(sys.stderr):  # datasets talk while they load
        cfg = load_config(find_config(args.config_file), args.opts)
        run = build_run(cfg, weightless=not args.measure)
        require_effects(cfg, typed_keys(args.opts))
        result = forecast(run, args.ranks)
        timed = measure(run, result) if args.measure else None
    if timed and result.awaits_trial:
        result = _after_trial(result, timed)
    print(report(result))
    if timed:
        print(f"\n{describe(timed, has_size=True)}", *_conditions(result, timed), sep="\n")
    if args.plot:
        draw_steps(result, args.plot)


def report(result: Forecast) -> str:
    """The table and its notes."""
    steps, ranks = result.chosen.real.shape[:2]
    rows = [_row(each, result) for each in result.schedules]
    notes = [f"* {result.reason}"]
    if result.awaits_trial:
        notes.append("A trial at start-up takes the fastest size instead. --measure runs it now.")
    if result.stock:
        saving = round(1 - result.stock.share / result.chosen.share, 3) or 0  # never "-0.0%"
        notes.append(f"Pixel saving: {saving:.1%} for the same images.")
    if any(each.can_cost_ap for each in result.schedules):
        notes.append("A window gives each step one shape, which can cost several points of AP.")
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


def _schedule_of(result: Forecast, timed: Result) -> Schedule:
    own = (each for each in result.schedules if each is not result.stock and not each.can_cost_ap)
    return next(each for each in own if each.size == timed.size)


def _after_trial(result: Forecast, timed: Result) -> Forecast:
    chosen, reason = _schedule_of(result, timed), "A run's own trial should choose this too."
    return dataclasses.replace(result, chosen=chosen, reason=reason, awaits_trial=False)


def _conditions(result: Forecast, timed: Result) -> list[str]:
    """What else the trial's size needs, and what to mind, if it splits."""
    if (fastest := _schedule_of(result, timed)).real.shape[2] == 1:
        return []
    changes = [f"d2dist.{k}={v}" for k, v in fastest.keys.items() if v != result.keys[k]]
    needs = [f"That size also needs {' '.join(changes)}"] if changes else []
    return needs + ([f"Mind that {result.obstacle}."] if result.obstacle else [])
