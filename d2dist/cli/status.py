"""Show how a run is doing, from its output folder. It changes nothing there."""

import argparse
import contextlib
import json
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from tabulate import tabulate

from d2dist.errors import first_few
from d2dist.output_dir.metrics import read_curves
from d2dist.reports.plots import draw_progress
from d2dist.reports.status import headline_scores, summarise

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
        draw_progress(run, curves, args.plot)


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
    if names := headline_scores(run):
        rows = [[name, *run["scores"][name].values()] for name in names]
        columns = ["score", "latest", "at iteration", "best", "at iteration"]
        parts.append(tabulate(rows, columns, floatfmt=".4g"))
    code = [f"code: commit {run['commit'][:12]}"] if run["commit"] else []
    for each in run["code_changes"]:
        code.append(f"code changed after {each['step']} steps: {first_few(each['files'], 8)}")
    return "\n\n".join(filter(None, [*parts, "\n".join(code)]))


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
