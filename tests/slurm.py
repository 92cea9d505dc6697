"""A private SLURM cluster."""

import contextlib
import functools
import shlex
import subprocess
import time

from tests.commands import Command
from tests.support import ROOT, wait_until


class BatchJob:
    """A submitted job's `id`, and the `output` of all its attempts so far."""

    def __init__(self, job_id, log):
        self.id, self._log = job_id, log

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""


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

    def srun(self, *options):
        """A `launch` for `Run.start`, which runs its command under `srun *options`."""
        return functools.partial(self.run, "srun", *options)

    def batch(self, *options, wrap="srun {command}"):
        """A `launch` for `Run.start`, which submits its command and returns a `BatchJob`.

        `wrap` is the job's script. With None, the command is itself a batch script.
        """

        def submit(*words, env, cwd):
            if wrap:
                words = "--wrap", wrap.format(command=shlex.join(map(str, words)))
            log = cwd / "job.log"
            flags = "-o", log, "--open-mode=append", *options
            return BatchJob(self.sbatch(*flags, *words, env=env, cwd=cwd), log)

        return submit

    def field(self, job, name):
        fields = self.ask("scontrol", "-o", "show", "job", job).split()
        return next(each.partition("=")[2] for each in fields if each.startswith(f"{name}="))

    def final_state(self, job, timeout=240):
        def ended():
            time.sleep(0.4)
            return not self.ask("squeue", "-h", "-j", job)

        wait_until(ended, timeout, lambda: self.ask("scontrol", "show", "job", job))
        return self.field(job, "JobState")
