"""Score checkpoints with the config that each was trained with, and print one table."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tabulate import tabulate

from d2dist.checkpoint.trained import Trained, checkpoint_at
from d2dist.cli import arguments, launching
from d2dist.config.preview import Preview
from d2dist.distributed.identity import get_rank
from d2dist.reports.status import headline_scores
from d2dist.run.evaluate import evaluate_checkpoints, preview_for


def main(argv: Sequence[str]) -> None:
    example = "d2dist eval output/run output/run/model_00*.pth dataloader.test.num_workers=2"
    parser = arguments.parser_for("eval", __doc__, example)
    arguments.add_flags_for_a_checkpoint(parser)
    parser.add_argument(
        "words", nargs="+", metavar="PATH", help=f"{arguments.PATH_HELP}. KEY=VALUE is an override"
    )
    parser.add_argument("--json", action="store_true", help="print all scores, and nothing else")
    parser.add_argument(
        "--resume", action="store_true", help="has no effect: a stopped evaluation goes on anyway"
    )
    args = launching.parse_with_overrides(parser, argv)
    checkpoints = [
        Trained.read(str(path)) for path in dict.fromkeys(map(checkpoint_at, args.words))
    ]
    seen = preview_for(checkpoints[0], args.config_file, args.opts)
    # The main rank may be another process. Libraries print from C too, so the descriptor moves.
    with tempfile.NamedTemporaryFile("r") as rows, os.fdopen(os.dup(1), "w") as stdout:
        sys.stdout.flush()
        os.dup2(2, 1)
        launching.launch_by_config(partial(_run_rank, checkpoints, rows.name), args, seen)
        if text := rows.read():
            print(text if args.json else table(json.loads(text), checkpoints), file=stdout)


def _run_rank(
    checkpoints: list[Trained], file: str, args: argparse.Namespace, seen: Preview
) -> None:
    rows = evaluate_checkpoints(checkpoints, args.config_file, args.opts, seen)
    if get_rank() == 0:
        Path(file).write_text(json.dumps(rows, indent=1))


def table(rows: list[dict[str, Any]], checkpoints: list[Trained]) -> str:
    names = headline_scores(name for each in rows for name in each["scores"])
    cells = [
        [launching.shown(row["checkpoint"]), trained.last_iteration, *map(row["scores"].get, names)]
        for row, trained in zip(rows, checkpoints, strict=True)
    ]
    return tabulate(
        cells, ["checkpoint", "iteration", *names], floatfmt=".4g", disable_numparse=[0]
    )
