"""Show how a run is doing, from its output folder. It changes nothing there."""

import argparse
import contextlib
import json
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from tabulate import tabulate

from d2dist.errors import ConfigError
from d2dist.reports.status import Curves, read_curves, summarise

_MOST_SCORES = 6
_ACTIVITIES = {"data": "waiting for data"}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("d2dist status", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="the run's train.output_dir")
    parser.add_argument("--json", action="store_true", help="print all of it, for scripts")
    parser.add_argument("--plot", metavar="FILE", help="draw the loss and the scores")
    args = parser.parse_args(argv)
    curves = read_curves(args.folder)
    run = summarise(args.folder, curves)
    with contextlib.suppress(BrokenPipeError):  # as under `| head`
        print(json.dumps(run, indent=1) if args.json else report(run), flush=True)
    if args.plot:
        draw(run, curves, args.plot)


def report(run: dict[str, Any]) -> str:
    progress = f"{run['steps']} of {run['max_iter']}" if run["max_iter"] else str(run["steps"])
    facts = [f"{progress} steps"]
    if run["epoch"] is not None:
        facts.append(f"epoch {run['epoch']:.1f}")
    if run["seconds_left"] is not None:
        facts.append(f"{_duration(run['seconds_left'])} of training left")
    job = f" (job {run['job']})" if run["job"] else ""
    parts = [f"{run['state']}{job}: {', '.join(facts)}, {run['steps_lost']} steps lost"]
    if run["attempts"]:
        parts.append(tabulate([_row(*each) for each in enumerate(run["attempts"], 1)], "keys"))
    if total := sum(run["seconds"].values()):
        spent = (f"{_ACTIVITIES.get(k, k)} {v / total:.0%}" for k, v in run["seconds"].items())
        parts.append(f"time: {_duration(total)}, of which {', '.join(spent)}")
    if names := _headline(run):
        rows = [[name, *run["scores"][name].values()] for name in names]
        columns = ["score", "latest", "at iteration", "best", "at iteration"]
        parts.append(tabulate(rows, columns, floatfmt=".4g"))
    return "\n\n".join(parts)


def _row(number: int, attempt: dict[str, Any]) -> dict[str, Any]:
    started, reason = attempt["started"], attempt["reason"]
    return {
        "attempt": number,
        "started": started and f"{datetime.fromtimestamp(started):%m/%d %H:%M:%S}",
        "nodes": ",".join(attempt["nodes"]),
        "steps": f"{attempt['start_step']}-{attempt['end_step']}",
        "lost": attempt["steps_lost"],
        "end": attempt["state"] + (f": {reason[:100]}" if reason else ""),
    }


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _headline(run: dict[str, Any]) -> list[str]:
    """The first score and the usual summaries, or the first few if there are none of those."""
    names = list(run["scores"])
    usual = [n for n in names if n.rpartition("/")[2] in ("AP", "AP50", "PQ", "mIoU", "val_loss")]
    return list(dict.fromkeys([*names[:1], *usual] if usual else names))[:_MOST_SCORES]


def draw(run: dict[str, Any], curves: Curves, path: str) -> None:
    from matplotlib.figure import Figure  # slow to import, and seldom needed

    figure = Figure(figsize=(11, 3.8), dpi=110, layout="constrained")
    losses, scores = figure.subplots(1, 2, sharex=True)
    for name in dict.fromkeys(["total_loss", *_headline(run)]):
        if name in curves:
            panel, marker = losses if "loss" in name else scores, "o" * (name in run["scores"])
            panel.plot(*zip(*curves[name], strict=True), marker=marker, markersize=3, label=name)
    if first := next(iter(run["scores"]), None):
        best, panel = run["scores"][first], losses if "loss" in first else scores
        panel.plot(best["best_at"], best["best"], "k*", markersize=11, label=f"best {first}")
    for panel, title in [(losses, "loss"), (scores, "scores")]:
        for number, attempt in enumerate(run["attempts"], 1):
            start, end = attempt["start_step"], attempt["end_step"]
            panel.axvspan(start, end, color="0.5", alpha=0.07 + 0.1 * (number % 2), linewidth=0)
            if len(run["attempts"]) <= 8:
                where = {"transform": panel.get_xaxis_transform(), "ha": "center", "size": 8}
                panel.text((start + end) / 2, 1.01, f"attempt {number}", **where)
        panel.set(xlabel="iteration", ylabel=title, xlim=(0, 1.02 * max(1, run["steps"])))
        panel.spines[["top", "right"]].set_visible(False)
        if panel.lines:
            panel.legend(frameon=False, ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.16))
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write --plot {path}: {error}") from None
