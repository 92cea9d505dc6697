"""Run a detectron2 script of your own, unchanged, with d2dist's parts behind detectron2's names."""

import builtins
import os
import sys
from collections.abc import Sequence
from typing import Any

from d2dist.cli import arguments, import_quickly
from d2dist.errors import ConfigError
from d2dist.script.program import Script, is_d2dists

_EXAMPLES = (
    "srun d2dist run train_net.py --config-file their.yaml SOLVER.BASE_LR 0.001",
    "d2dist run train_net.py --config-file their.py --num-gpus 2 d2dist.step.micro_batch_size=2",
)


def main(argv: Sequence[str]) -> None:
    parser = arguments.parser_for("run", __doc__, *_EXAMPLES)
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    about = "the script's arguments. Those of the form d2dist.KEY=VALUE are d2dist's"
    parser.add_argument("words", nargs="*", default=[], metavar="ARGS", help=about)
    words = sorted(argv, key=is_d2dists)
    parser.parse_args(words[:1])
    script = Script(words).as_its_job_began_it()
    if not (script.code.modules or os.path.isfile(script.path)):
        raise ConfigError(f"{words[0]} is no file. Give the script's path, with no `python`.")
    script.keys()
    _move_d2dists_folder_back()
    _install_with_the_first_import(script)
    script.execute()


def _move_d2dists_folder_back() -> None:
    """Python has put it first on the path, where the script would not have it."""
    if sys.path[0] in ("", os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0]))):
        sys.path.append(sys.path.pop(0))


def _install_with_the_first_import(script: Script) -> None:
    """Before that, the script may set DETECTRON2_DATASETS, or put another detectron2 first."""
    usual = builtins.__import__

    def import_(name: str, *args: Any, **kwargs: Any) -> Any:
        if name.partition(".")[0] in ("detectron2", "d2dist") and builtins.__import__ is import_:
            builtins.__import__ = usual
            import_quickly("d2dist.script.replacements").install_for_good(script)
        return usual(name, *args, **kwargs)

    builtins.__import__ = import_
