"""The CPU time of the checks, as a share of a start of `d2dist train` on start.py's COCO file.

One start is measured from within, since two starts differ by more than the checks take.
"""

import argparse
import contextlib
import functools
import os
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from start import write_workload

from d2dist import cli
from d2dist.forking import in_a_fork
from d2dist.loader.census import Census
from d2dist.run import labelled_sets
from d2dist.run.checks import checker
from d2dist.settings import CHECKS


def cpu_seconds() -> float:
    """Of this process, and of the forks that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed(work: Callable, name_of: Callable, seconds: Counter, clock: Callable) -> Callable:
    @functools.wraps(work)
    def call(*arguments: Any) -> Any:
        start = clock()
        try:
            return work(*arguments)
        finally:
            seconds[name_of(*arguments)] += clock() - start

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    images, seconds = parser.parse_args().images, Counter[str]()
    parts: list[tuple[Any, str, Callable, Callable]] = [
        (checker, "_run_check", lambda check, _: check.name, cpu_seconds),
        (Census, "add", lambda *_: "the census", time.thread_time),
        (labelled_sets, "sample_of", lambda _: "the census", time.thread_time),
    ]
    for owner, name, name_of, clock in parts:
        setattr(owner, name, timed(getattr(owner, name), name_of, seconds, clock))
    imports = cpu_seconds()
    with tempfile.TemporaryDirectory() as folder:
        in_a_fork(lambda: write_workload(Path(folder), images))
        os.chdir(folder)
        before = cpu_seconds()
        with contextlib.suppress(SystemExit):  # the config exits after its first step
            cli.main(["train", "--config-file", "config.py"])
        whole = imports + cpu_seconds() - before
        if not Path("stepped_at").exists():
            raise SystemExit("The run made no step.")
    checks = {name: seconds[name] for name in ("the census", *CHECKS) if name in seconds}
    print(f"{images} images: the start takes {whole:.1f} s of CPU time")
    for name, spent in [*checks.items(), ("all checks", sum(checks.values()))]:
        print(f"{name}: {spent:.2f} s, {spent / whole:.1%}")


if __name__ == "__main__":
    main()
