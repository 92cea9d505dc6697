"""Write a run's weights without its optimizer and config, for detectron2's own checkpointer."""

import os
from collections.abc import Sequence
from pathlib import Path

from d2dist.checkpoint.trained import checkpoint_at, export
from d2dist.cli.arguments import PATH_HELP, parser_for
from d2dist.cli.launching import shown


def main(argv: Sequence[str]) -> None:
    parser = parser_for("export", __doc__, "d2dist export output/run --output detector.pth")
    parser.add_argument("path", metavar="PATH", help=PATH_HELP)
    parser.add_argument("--output", required=True, type=Path, metavar="FILE", help="a .pth file")
    args = parser.parse_args(argv)
    source = checkpoint_at(args.path)
    if int(os.environ.get("SLURM_PROCID", 0)) == 0:  # under srun, one task is enough
        what = "moving average" if export(source, args.output) else "weights"
        print(f"{args.output} holds the {what} of {shown(source)}.")
