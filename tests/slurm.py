"""A private SLURM cluster."""

import contextlib
import subprocess
import time

from tests.commands import Command
from tests.support import ROOT, wait_until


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
