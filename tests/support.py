"""Real processes for tests: forked gloo ranks, commands, and a private SLURM cluster."""

import contextlib
import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import uuid
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests import simulated_gpu

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "tests" / "programs"
TRAIN_NET = ROOT / "tools" / "train_net.py"
TINY = PROGRAMS / "tiny_config.py"
RECORDED = json.loads((ROOT / "tests" / "cluster" / "recorded_launches.json").read_text())
PYTHON = sys.executable

# detectron2 may be found through it.
INHERITED_PATH = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(":") if p]
# With these variables, a command and all that it starts see two simulated GPUs.
SIMULATED_GPUS = {
    "PYTHONPATH": os.pathsep.join([str(simulated_gpu.SITE), str(ROOT), *INHERITED_PATH]),
    "CUDA_VISIBLE_DEVICES": "0,1",
}
_LAUNCHERS_OWN = ("SLURM", "SBATCH", "SRUN", "OMPI", "PMI", "RANK", "WORLD_SIZE", "MASTER_")
_PRELOADED = ["d2dist.compat", "detectron2.engine", "torch._dynamo", "torch.utils.tensorboard"]


def on_ranks(world_size, function, *args):
    """`function(rank, *args)` on forked gloo ranks, in a group that d2dist did not start."""

    def run(rank, folder):
        try:
            url, timeout = f"file://{folder}/store", timedelta(seconds=90)
            dist.init_process_group("gloo", url, timeout, world_size, rank)
            outcome = (True, function(rank, *args))
            dist.barrier()
        except BaseException:
            outcome = (False, traceback.format_exc())
        torch.save(outcome, f"{folder}/{rank}")

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run, args=(rank, folder)) for rank in range(world_size)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        outcomes = [
            torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(world_size)
        ]
    failures = [value for passed, value in outcomes if not passed]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]


def wait_until(condition, timeout=150, explain=lambda: ""):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out. {explain()}"
        time.sleep(0.1)
    return value


def json_lines(path):
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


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


class Script(Command):
    """`python FILE ...`, forked from a process that has torch and detectron2 imported.

    The ranks that it would spawn are forked too. That saves seconds for each process. Use
    `Command` to test an import, a spawn or Python's exit.
    """

    def _start(self, words, env, cwd):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([*_PRELOADED, __name__])
        return _Forked(context.Process(target=_run, args=(words[1:], env, cwd, self._log.name)))


class _Forked:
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


started = []  # what the current test has started


def end_what_was_started():
    while started:
        started.pop().kill()


class Cluster:
    """tests/mini-cluster: four nodes with their own names and addresses, in private namespaces."""

    def __init__(self, folder):
        self._script, self._folder = ROOT / "tests" / "mini-cluster", folder

    @contextlib.contextmanager
    def with_hosts_file(self, text):
        hosts = self._folder / "hosts"
        before = hosts.read_text()
        hosts.write_text(text)
        try:
            yield
        finally:
            hosts.write_text(before)

    def control(self, action):
        return subprocess.run([self._script, action, self._folder], capture_output=True, text=True)

    def run(self, *words, **options):
        return Command(self._script, "exec", self._folder, *words, **options)

    def ask(self, *words):
        return self.run(*words).succeeds().output.strip()

    def sbatch(self, *words, **options):
        return self.run("sbatch", "--parsable", *words, **options).succeeds().output.split()[-1]

    def field(self, job, name):
        fields = self.ask("scontrol", "-o", "show", "job", job).split()
        return next(each.partition("=")[2] for each in fields if each.startswith(f"{name}="))

    def final_state(self, job, timeout=240):
        def ended():
            time.sleep(0.4)
            return not self.ask("squeue", "-h", "-j", job)

        wait_until(ended, timeout, lambda: self.ask("scontrol", "show", "job", job))
        return self.field(job, "JobState")
