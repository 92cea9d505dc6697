"""A training run of programs/tiny_config.py, and what it leaves behind."""

import json

import torch

from tests.commands import Forked
from tests.support import PYTHON, TINY, TRAIN_NET, json_lines


class Run:
    def __init__(self, folder, datasets, command=Forked):
        self.folder, self.datasets, self._command = folder, datasets, command

    def beside(self, name):
        return Run(self.folder.with_name(name), self.datasets, self._command)

    def words(self, *words, config=TINY, script=TRAIN_NET):
        flags = [word for word in words if word.startswith("--")]
        overrides = [word for word in words if not word.startswith("--")]
        output = f'train.output_dir="{self.folder}"'
        return [PYTHON, script, "--config-file", config, *flags, output, *overrides]

    def env(self, **script):
        """`script` is what tiny_config.py's `act` does, and where."""
        trace = self.folder.with_suffix(".trace")
        return {"DETECTRON2_DATASETS": self.datasets, "TRACE": trace, "SCRIPT": json.dumps(script)}

    def start(self, *words, config=TINY, script=TRAIN_NET, env=None, **acts):
        words = self.words(*words, config=config, script=script)
        return self._command(*words, env=self.env(**acts) | (env or {}))

    def trace(self, event="step"):
        return [e for e in json_lines(self.folder.with_suffix(".trace")) if e["event"] == event]

    def steps(self):
        return [each["iteration"] for each in self.trace() if each["rank"] == 0]

    def global_batches(self):
        """By iteration, with the last attempt's word for each."""
        parts = {(each["iteration"], each["first_slot"]): each["samples"] for each in self.trace()}
        batches = {}
        for (iteration, _), samples in sorted(parts.items()):
            batches.setdefault(iteration, []).extend(samples)
        return {iteration: sorted(samples) for iteration, samples in batches.items()}

    def metrics(self):
        return json_lines(self.folder / "metrics.json")

    def checkpoint(self, name="model_final"):
        return torch.load(self.folder / f"{name}.pth", map_location="cpu", weights_only=True)

    def checkpoints(self):
        return sorted(each.stem for each in self.folder.glob("*.pth"))

    def assert_ends_like(self, other):
        mine, theirs = self.checkpoint(), other.checkpoint()
        for key in {"model", "ema_state"} & theirs.keys():
            torch.testing.assert_close(mine[key], theirs[key], rtol=0, atol=0)
        iterations = [line["iteration"] for line in self.metrics()]
        assert iterations == sorted(set(iterations))
        assert {line["iteration"] for line in other.metrics()} <= set(iterations)
        assert self.scores() == other.scores()

    def scores(self):
        keys = ("toy/score", "bbox/AP")
        return {line["iteration"]: line[k] for line in self.metrics() for k in keys if k in line}
