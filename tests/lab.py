import json

import torch

from tests.commands import Forked
from tests.support import PROGRAMS, PYTHON, TRAIN_NET, json_lines


class Lab:
    """A user's working directory, with a copy of a config in programs/ that they can edit."""

    def __init__(self, path, config="scalar_config.py"):
        self.path, self.out, self.config = path, path / "out", path / "config.py"
        self.config.write_text((PROGRAMS / config).read_text())

    def edit(self, lines):
        self.config.write_text(f"{self.config.read_text()}\n{lines}\n")

    def train(self, *words, job=None, restart=0, **env):
        """With a `job`, SLURM's variables are set, but there is no scontrol to ask."""
        if job:
            env = {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": restart, "PATH": "", **env}
        (self.path / "trace.jsonl").unlink(missing_ok=True)
        words = PYTHON, TRAIN_NET, "--config-file", "config.py", *words
        return Forked(*words, env=env, cwd=self.path).wait()

    def traced(self, key):
        """Of the latest command."""
        return [each for each in json_lines(self.path / "trace.jsonl") if key in each]

    def steps(self):
        return [each["step"] for each in self.traced("step")]

    def labels(self, name="out/model_final.pth"):
        return set(torch.load(self.path / name)["model"]["labels"].tolist()) - {0}

    def record(self, folder="out"):
        return json.loads((self.path / folder / "d2dist_run.json").read_text())

    def files(self, pattern="**/*"):
        found = (each for each in self.out.glob(pattern) if each.is_file())
        return {str(each.relative_to(self.out)): each.read_bytes() for each in found}
