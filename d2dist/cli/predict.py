"""Detect objects in image files and folders, and write them to predictions.json."""

import argparse
import os
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from d2dist.checkpoint.trained import Trained, checkpoint_at, kept_open
from d2dist.cli import arguments, launching
from d2dist.config.preview import Preview
from d2dist.distributed.identity import get_rank
from d2dist.errors import ConfigError, DataError
from d2dist.evaluation.image_files import Pictures, find_images
from d2dist.evaluation.prediction import DETECTIONS, DRAWN, SUBFOLDERS
from d2dist.output_dir.results import why_unwritable
from d2dist.run import evaluate
from d2dist.script import evaluate as script_runs


def main(argv: Sequence[str]) -> None:
    example = "d2dist predict output/run photos/ --output predictions --draw"
    parser = arguments.parser_for("predict", __doc__, example)
    arguments.add_flags_for_a_checkpoint(parser)
    parser.add_argument("path", metavar="PATH", help=arguments.PATH_HELP)
    parser.add_argument(
        "words", nargs="+", metavar="IMAGES", help="files and folders. KEY=VALUE is an override"
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="the folder for the results")
    parser.add_argument(
        "--draw", action="store_true", help=f"also draw each image into DIR/{DRAWN}"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="T",
        help="drop detections below this score. Default: list all, and draw those from 0.5",
    )
    args = launching.parse_with_overrides(parser, argv)
    if not 0 <= (args.threshold or 0) <= 1:
        raise ConfigError(f"--threshold is a score from 0 to 1, but it is {args.threshold:g}.")
    if args.draw and not find_spec("cv2"):
        raise ConfigError("--draw needs OpenCV. Run `pip install opencv-python-headless`.")
    args.output = Path(os.path.abspath(args.output))
    path = str(checkpoint_at(args.path))
    subfolders = [args.output / name for name in SUBFOLDERS]
    pictures = find_images(args.words, subfolders)
    for folder in (args.output, *filter(Path.exists, subfolders)):
        if why := why_unwritable(folder):
            raise ConfigError(f"Cannot write to --output {folder}: {why}. Give another folder.")
    with kept_open(path) as source:
        trained = Trained.read(path, source)
        seen = evaluate.preview_for(trained, args.config_file, args.opts)
        launching.launch_by_config(partial(_run_rank, trained, pictures), args, seen)


def _run_rank(
    trained: Trained, pictures: Pictures, args: argparse.Namespace, seen: Preview
) -> None:
    by = script_runs if trained.is_of_a_script and not args.config_file else evaluate
    counts, problems = by.predict(trained, args, pictures, seen)
    if get_rank() == 0:
        for each in problems:
            print(f"Cannot read {each}.")
        if not (read := len(pictures) - len(problems)):
            raise DataError("None of the images can be read.")
        images = f"{read} of {len(pictures)} images"
        detections = counts.pop(DETECTIONS)
        if detections or not counts:
            file = launching.shown(args.output / f"{DETECTIONS}.json")
            print(f"{detections} detections in {images} are in {file}.")
        for kind in counts:
            folder = launching.shown(args.output / kind)
            print(f"The maps of {images} are in {folder}/, and {folder}.json lists their segments.")
