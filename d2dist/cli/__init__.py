"""The `d2dist` command. Nothing heavy is imported until a subcommand runs."""

import argparse
import gc
import importlib
import signal
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from d2dist import __version__, signals
from d2dist.errors import D2DistError, explain_missing_detectron2, show_error, was_announced

_SUMMARY = "SLURM launch, planned batches and exact resume for detectron2."
_MORE = "`d2dist COMMAND --help` shows a command's arguments, and an example."
COMMANDS = {
    "train": "train or evaluate a LazyConfig, under srun or on this machine",
    "run": "run a detectron2 script of your own, unchanged, under srun or on this machine",
    "eval": "score checkpoints, from a run's folder alone",
    "predict": "detect objects in image files, and draw them",
    "export": "write only a run's weights, for stock detectron2",
    "plan": "estimate how much padding micro-batches would save",
    "doctor": "check a config before the queue, or the nodes and network of a launch",
    "status": "show how a run is doing, or compare the runs of a sweep",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("d2dist", description=_SUMMARY, epilog=_MORE)
    parser.add_argument("--version", action="version", version=f"d2dist {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    if command == "train":
        signals.listen()  # before the imports, which take seconds
    elif command == "run":
        signals.listen_until_a_launch()

    def run() -> None:
        if command != "status":
            import_quickly("d2dist.compat")  # refuses a torch that is too old
        import_quickly(f"d2dist.cli.{command}").main(argv[1:])

    try:
        return exit_status_of(run)
    finally:
        if command in ("train", "run"):
            signals.handle(signal.SIG_IGN)  # Python's exit would put the default handlers back


def import_quickly(name: str) -> ModuleType:
    """The garbage collector would walk torch's objects again and again, now and at the exit."""
    gc.disable()
    try:
        with explain_missing_detectron2():
            return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def exit_status_of(work: Callable[[], None]) -> int:
    """Call `work`, and show an error of d2dist's own with no traceback."""
    try:
        work()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if not was_announced(error):
            if not isinstance(error, D2DistError):
                raise
            show_error(str(error))
        return 1
    return 0
