"""Score checkpoints with the config that each was trained with, and print one table."""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tabulate import tabulate

from d2dist import processes, signals
from d2dist.checkpoint.trained import Trained, checkpoint_at, kept_open
from d2dist.cli import arguments, exit_status_of, launching
from d2dist.errors import ConfigError, LaunchError, Stopped, first_few, printable
from d2dist.evaluation.scoring import Results
from d2dist.output_dir import journals
from d2dist.output_dir.results import why_unwritable
from d2dist.output_dir.scores import without_nan
from d2dist.reports import error_analysis, error_report
from d2dist.reports.status import headline_scores
from d2dist.run import evaluate
from d2dist.script import evaluate as script_runs

Row = dict[str, Any]

_EXAMPLES = (
    "d2dist eval output/run output/run/model_00*.pth dataloader.test.num_workers=2",
    "d2dist eval output/a output/b --data night.json night/ --report report",
)


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)
    with contextlib.ExitStack() as stack:
        paths = map(str, dict.fromkeys(map(checkpoint_at, args.words)))
        checkpoints = [Trained.read(path, stack.enter_context(kept_open(path))) for path in paths]
        # The main rank may be another process. Libraries print from C too, so the descriptor moves.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stdout = stack.enter_context(os.fdopen(os.dup(1), "w"))
        sys.stdout.flush()
        os.dup2(2, 1)
        failed = _evaluate(checkpoints, args, scratch)
        rows = [json.loads(path.read_bytes()) for path in sorted(scratch.glob("*/row.json"))]
        for row in rows:  # only now, since a stop would have all checkpoints scored again
            journals.remove(*map(Path, row.pop("journals")))
        if rows:
            print(
                json.dumps(rows, indent=1) if args.json else table(rows, checkpoints),
                file=stdout,
                flush=True,
            )
        if rows and args.report:
            names = [launching.shown(row["checkpoint"]) for row in rows]
            page = error_report.write(
                args.report,
                dict(zip(names, sorted(p.parent for p in scratch.glob("*/row.json")), strict=True)),
            )
            print(f"The report is {launching.shown(page)}.", file=sys.stderr)
    if failed:
        raise LaunchError(f"No score for {first_few(failed)}. The cause is above.")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = arguments.parser_for("eval", __doc__, *_EXAMPLES)
    arguments.add_flags_for_a_checkpoint(parser)
    add = parser.add_argument
    add("words", nargs="+", metavar="PATH", help=f"{arguments.PATH_HELP}. KEY=VALUE is an override")
    about = "score on this COCO file and its folder of images, and not on the config's test sets"
    add("--data", nargs=2, metavar=("ANNOTATIONS", "IMAGES"), help=about)
    about = "write DIR/index.html, which shows where the model fails, and compares checkpoints"
    add("--report", type=lambda text: Path(text).absolute(), metavar="DIR", help=about)
    add("--json", action="store_true", help="print all scores, and nothing else")
    add("--resume", action="store_true", help="has no effect: a stopped evaluation goes on anyway")
    args = launching.parse_with_overrides(parser, argv)
    if args.data and not (os.path.isfile(args.data[0]) and os.path.isdir(args.data[1])):
        raise ConfigError(
            f"--data takes a COCO file and a folder, and got {' and '.join(args.data)}."
        )
    args.data = args.data and list(map(os.path.abspath, args.data))
    if args.report and (why := why_unwritable(args.report)):
        raise ConfigError(f"Cannot write to --report {args.report}: {why}. Give another folder.")
    return args


def _evaluate(checkpoints: list[Trained], args: argparse.Namespace, scratch: Path) -> list[str]:
    """Leave a folder in `scratch` for each checkpoint that is scored. Returns the runs that failed.

    Each run gets processes of its own, so that its modules and datasets never reach the next.
    """
    places = {trained.path: scratch / f"{n:06d}" for n, trained in enumerate(checkpoints)}

    def launch(own: list[Trained], number: int) -> None:
        seen = evaluate.preview_for(own[0], args.config_file, args.opts)
        hand_over = partial(_hand_over, places, bool(args.report))
        by = script_runs if own[0].is_of_a_script and not args.config_file else evaluate
        run_rank = partial(by.evaluate_checkpoints, own, hand_over=hand_over)
        launching.launch_by_config(run_rank, args, seen, number)

    if len(checkpoints) == 1:
        launch(checkpoints, 0)
        return []
    runs = itertools.groupby(checkpoints, _run_of)
    groups = [list(own) for _, own in runs]
    return [
        launching.shown(_run_of(own[0])[0])
        for number, own in enumerate(groups)
        if not _succeeds_in_a_fork(partial(launch, own, number))
    ]


def _run_of(trained: Trained) -> tuple[Path, str | None]:
    """Its folder and command. Weights that lie in no run's folder stand alone."""
    path, command = Path(trained.path), trained.command
    return (path.parent, command.id) if command else (path, None)


def _succeeds_in_a_fork(work: Callable[[], None]) -> bool:
    """Raises `Stopped` if the work has stopped on a signal, which it gets from this process."""

    def run() -> None:
        processes.end_with_parent()
        signals.listen()
        sys.exit(exit_status_of(work))

    def pass_on(number: int, _: object) -> None:
        signals.note(number)  # for the next fork, should this one be ending
        if child.pid and child.exitcode is None:
            os.kill(child.pid, number)

    child = multiprocessing.get_context("fork").Process(target=run)
    with signals.handle(pass_on):
        child.start()
        child.join()
    if child.exitcode == Stopped.code:
        raise Stopped
    return child.exitcode == 0


def _hand_over(
    places: dict[str, Path], for_a_report: bool, trained: Trained, results: Results
) -> None:
    (place := places[trained.path]).mkdir()
    if for_a_report:
        error_analysis.save_matches(results, place)
    row: Row = {"checkpoint": trained.path, "iteration": trained.iteration, "tests": results.tests}
    row |= {"scores": without_nan(results.flat), "journals": list(map(str, results.journals))}
    (place / "row.json").write_text(json.dumps(row))


def table(rows: list[Row], checkpoints: list[Trained]) -> str:
    names = headline_scores(name for row in rows for name in row["scores"])
    iterations = {trained.path: trained.last_iteration for trained in checkpoints}
    cells = [
        [
            printable(launching.shown(row["checkpoint"])),
            iterations[row["checkpoint"]],
            *map(row["scores"].get, names),
        ]
        for row in rows
    ]
    text = tabulate(
        cells,
        ["checkpoint", "iteration", *map(printable, names)],
        floatfmt=".4g",
        disable_numparse=[0],
    )
    tests = {frozenset(test["id"] for test in row["tests"].values()) for row in rows}
    return text + "\n\nThese scores are of different tests. --json names each." * (len(tests) > 1)
