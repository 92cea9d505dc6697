"""Starts a training for a test, and reads what it leaves behind."""

import json
import re
import shutil
from pathlib import Path

import torch

from tests.commands import Forked
from tests.support import PROGRAMS, PYTHON, ROOT, TRAIN_NET, json_lines


class Run:
    """A user's working directory, `cwd`, with a `config` to edit and the output `folder`.

    Args:
        config: the file in tests/programs that `use` copies, or None to set `config` later.
        datasets: the folder for DETECTRON2_DATASETS.
        launch: the default for `start`.
    """

    def __init__(self, cwd, config="tiny_config.py", *, datasets=None, launch=Forked):
        self.cwd, self.folder, self.datasets, self.launch = cwd, cwd / "out", datasets, launch
        self._trace, self._events_before_latest = cwd / "trace.jsonl", 0
        cwd.mkdir(exist_ok=True)
        if config:
            self.use(config)

    def use(self, name):
        """Make a copy of tests/programs/`name` the config, beside the configs that it imports."""
        self.config = self.cwd / f"config{Path(name).suffix}"
        _copy_config(PROGRAMS / name, self.config)
        return self

    def edit(self, lines):
        """Append `lines` to the config."""
        self.config.write_text(f"{self.config.read_text()}\n{lines}\n")

    def beside(self, name):
        """Another run, in the subfolder `name`, with a copy of the config as it is now."""
        other = Run(self.cwd / name, None, datasets=self.datasets, launch=self.launch)
        other.config = other.cwd / self.config.name
        _copy_config(self.config, other.config)
        return other

    def start(self, *words, script=TRAIN_NET, **options):
        """Start `script --config-file CONFIG *words`. Returns what `launch` does, without waiting.

        Args:
            script: a Python script, or a batch script for `Cluster.batch`.
            faults: an action or `(rank, action)` by place. tests/programs/faults.py lists both.
            env: more environment variables.
            launch: `Forked`, `Command` for a real process, `cluster.srun(...)`,
                `cluster.batch(...)`, or another function of `(*words, env, cwd)`.
            job, restart: fake a SLURM job with this id and restart count. It finds no scontrol,
                unless `env` has a PATH.
        """
        program = [PYTHON, script] if Path(script).suffix == ".py" else [script]
        config = self.config.name if self.config.parent == self.cwd else self.config
        return self._launch(*program, "--config-file", config, *words, **options)

    def d2dist(self, *words, **options):
        """Start another command, such as `d2dist eval out`, with the options of `start`."""
        return self._launch(PYTHON, ROOT / "d2dist" / "__main__.py", *words, **options)

    def _launch(self, *words, faults=None, env=None, launch=None, job=None, restart=0):
        variables = {"TRACE": self._trace, "FAULTS": json.dumps(faults or {})}
        if self.datasets:
            variables["DETECTRON2_DATASETS"] = self.datasets
        if job:
            variables |= {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": restart, "PATH": ""}
        self._events_before_latest = len(json_lines(self._trace))
        return (launch or self.launch)(*words, env=variables | (env or {}), cwd=self.cwd)

    def trace(self, event="step", *, latest=False):
        """The traced events of that name, or all for None. With `latest`, the latest start's."""
        events = json_lines(self._trace)[self._events_before_latest if latest else 0 :]
        return [traced for traced in events if event in (None, traced["event"])]

    def steps(self, *, latest=False):
        """The iterations that the main rank has begun, in order."""
        return [step["iteration"] for step in self.trace(latest=latest) if step["rank"] == 0]

    def global_batches(self):
        """The samples of all ranks by iteration, from the last attempt that began it."""
        parts = {(step["iteration"], step["first_slot"]): step["samples"] for step in self.trace()}
        batches = {}
        for (iteration, _), samples in sorted(parts.items()):
            batches.setdefault(iteration, []).extend(samples)
        return {iteration: sorted(samples) for iteration, samples in batches.items()}

    def metrics(self):
        return json_lines(self.folder / "metrics.json")

    def scores(self):
        keys = ("toy/score", "bbox/AP")
        return {line["iteration"]: line[k] for line in self.metrics() for k in keys if k in line}

    def checkpoint(self, name="model_final"):
        return torch.load(self.folder / f"{name}.pth", map_location="cpu", weights_only=True)

    def checkpoints(self):
        return sorted(path.stem for path in self.folder.glob("*.pth"))

    def labels(self, path="out/model_final.pth"):
        """The values of scalar_config.py's `model.label` that have trained a checkpoint."""
        return set(torch.load(self.cwd / path)["model"]["labels"].tolist()) - {0}

    def record(self, folder="out"):
        return json.loads((self.cwd / folder / "d2dist_run.json").read_text())

    def recorded(self, key):
        """A value of the config that has trained the latest step."""
        return self.record()["commands"][-1]["config"][key]

    def files(self, pattern="**/*"):
        """The bytes of the output folder's files, by relative path."""
        paths = (path for path in self.folder.glob(pattern) if path.is_file())
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in paths}

    def assert_ends_like(self, other):
        mine, theirs = self.checkpoint(), other.checkpoint()
        for key in {"model", "ema_state"} & theirs.keys():
            torch.testing.assert_close(mine[key], theirs[key], rtol=0, atol=0)
        iterations = [line["iteration"] for line in self.metrics()]
        assert iterations == sorted(set(iterations))
        assert {line["iteration"] for line in other.metrics()} <= set(iterations)
        assert self.scores() == other.scores()


def _copy_config(source, destination):
    shutil.copyfile(source, destination)
    for module in re.findall(r"^from \.(\w+) import", source.read_text(), re.M):
        _copy_config(source.with_name(f"{module}.py"), destination.with_name(f"{module}.py"))
