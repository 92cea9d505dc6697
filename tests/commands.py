"""Starts a command as a real or a forked process. A training starts through tests/runs.py."""

import contextlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import torch

from tests import simulated_gpu
from tests.support import INHERITED_PATH, PYTHON, ROOT, wait_until

_LAUNCHERS_OWN = ("SLURM", "SBATCH", "SRUN", "OMPI", "PMI", "RANK", "WORLD_SIZE", "MASTER_")

started = []  # what the current test has started


class Command:
    """A process in a session of its own, marked so that all its descendants can be found."""

    def __init__(self, *words, env=None, cwd=None):
        self._mark = uuid.uuid4().hex
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHERS_OWN)}
        inherited.pop("PYTEST_CURRENT_TEST", None)
        if "SLURM_JOB_ID" in (env or {}):
            inherited["SLURM_SUBMIT_DIR"] = os.environ["SLURM_SUBMIT_DIR"]
        env = {
            **inherited,
            "PATH": f"{Path(PYTHON).parent}:{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join([str(ROOT), *INHERITED_PATH]),
            "OMP_NUM_THREADS": "1",
            "D2DIST_TEST_MARK": self._mark,
            **{key: str(value) for key, value in (env or {}).items()},
        }
        self._log = tempfile.NamedTemporaryFile("a+b")  # noqa: SIM115
        self.process = self._start([str(word) for word in words], env, cwd)
        started.append(self)

    def _start(self, words, env, cwd):
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": subprocess.STDOUT}
        return subprocess.Popen(words, env=env, cwd=cwd, start_new_session=True, **streams)

    @property
    def output(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    def wait(self, timeout=240):
        try:
            self.status = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"It hangs:\n{self.output[-6000:]}") from None
        return self

    def succeeds(self):
        assert self.wait().status == 0, self.output[-6000:]
        return self

    def fails(self, *phrases):
        assert self.wait().status != 0, self.output[-6000:]
        for phrase in phrases:
            assert phrase in self.output, self.output[-6000:]
        return self

    def is_refused(self, *phrases):
        """Assert that it fails with one error message, which has `phrases`, and no traceback."""
        self.fails(*phrases)
        assert "Traceback" not in self.output, self.output
        assert self.output.count("d2dist: error:") == 1, self.output
        return self

    def until(self, condition):
        def met():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, self.output[-6000:]
            return value

        return wait_until(met, explain=lambda: self.output[-6000:])

    def descendants(self):
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                env = (path / "environ").read_bytes()  # as of its exec, and empty once it has ended
                in_session = os.getsid(int(path.name)) == self.process.pid
                if self._mark.encode() in env or (env and in_session):
                    found.append(int(path.name))
        return found

    def leaves_nothing(self):
        wait_until(lambda: not self.descendants(), 10, lambda: f"Left: {self.descendants()}")

    def kill(self, number=signal.SIGKILL, known=None):
        for pid in known or self.descendants():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


class Forked(Command):
    """`python FILE ...`, forked from a process that has torch and detectron2 imported.

    The ranks that it would spawn are forked too. That saves seconds for each process. Use
    `Command` to test an import, a spawn or Python's exit.
    """

    def _start(self, words, env, cwd):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.preloaded"])
        return _ForkedProcess(
            context.Process(target=_run, args=(words[1:], env, cwd, self._log.name))
        )


class _ForkedProcess:
    """What `Command` uses of a `Popen`."""

    def __init__(self, process):
        process.start()
        self._process, self.pid = process, process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("", timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


def _run(argv, env, cwd, log):
    os.setsid()
    os.chdir(cwd or ".")
    os.environ.clear()
    os.environ.update(env)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda _=None: fork
    if str(simulated_gpu.SITE) in env["PYTHONPATH"]:  # this process has imported torch already
        simulated_gpu.install()
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


def end_what_was_started():
    while started:
        started.pop().kill()
