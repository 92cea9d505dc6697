"""Show how a run is doing, or compare several. It changes nothing in their folders."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from d2dist.cli import run_report, sweep_report
from d2dist.cli.arguments import parser_for
from d2dist.reports.comparison import compare
from d2dist.reports.curve_plots import draw_groups, draw_progress
from d2dist.reports.queue import Queue
from d2dist.reports.status import RunFiles, summarise


def main(argv: Sequence[str]) -> None:
    examples = "d2dist status output/run", "d2dist status sweep/* --plot sweep.png"
    parser = parser_for("status", __doc__, *examples)
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="FOLDER", help="a run's train.output_dir"
    )
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print all of it, for scripts")
    forms.add_argument("--csv", action="store_true", help="print a row for each run and test set")
    parser.add_argument("--plot", metavar="FILE", help="draw the curves into a .png, .svg or .pdf")
    args = parser.parse_intermixed_args(argv)
    if args.folders[1:] or args.csv:
        sweep = compare(args.folders)
        as_text = sweep_report.as_csv if args.csv else sweep_report.report
        _print(json.dumps(sweep, indent=1) if args.json else as_text(sweep))
        if args.plot:
            metric = sweep_report.main_metric(sweep["runs"])
            draw_groups(sweep_report.named_groups(sweep), metric, args.plot)
    else:
        files = RunFiles.read(args.folders[0])
        run = summarise(files, Queue([files.unfinished_job]))
        _print(json.dumps(run, indent=1) if args.json else run_report.report(run))
        if args.plot:
            draw_progress(run, files.folder, args.plot)


def _print(text: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # as under `| head`
        print(text, flush=True)
