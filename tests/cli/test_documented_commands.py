"""The commands in the README, the tutorial and the sweep's page, as they are typed there.

A shell runs those lines unchanged, in a clone with its own installation, so no `Run` starts them.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.commands import Command
from tests.support import INHERITED_PATH, PROGRAMS, PYTHON, ROOT, json_lines, wait_until

pytestmark = pytest.mark.long

SHORTER = "\ntrain.update(max_epochs=1.5, eval_period=15, log_period=5)\n"
NOT_IN_A_CLONE = ".*", "output", "datasets", "build", "*.egg-info", "data", "sweep", "predictions"


def commands_on(page):
    return re.findall(r"```bash\n(?!#!)(.*?)\n```", (ROOT / page).read_text(), re.S)


INSTALL, COMMANDS, WITHOUT_DETECTRON2 = commands_on("README.md")
SRUN, SRUN_A_SCRIPT = COMMANDS.splitlines()
(README_STATUS,) = re.findall(r"^\$ (.*)", (ROOT / "README.md").read_text(), re.M)
BEGIN, DRAW, CHOOSE, DOCTOR, SUBMIT, TRAIN, STATUS, PREDICT, EVAL, EXPORT, REPORT = commands_on(
    "docs/tutorial.md"
)
SWEEP, COMPARE = commands_on("docs/sweep.md")


class User:
    """Has a clone, and a shell whose pip installs into a folder of its own, with no network."""

    def __init__(self, home):
        self.clone, self.site = home / "clone", home / "site"
        shutil.copytree(ROOT, self.clone, ignore=shutil.ignore_patterns(*NOT_IN_A_CLONE))
        with (self.clone / "examples" / "fine_tune_cpu.py").open("a") as config:
            config.write(SHORTER)
        self.cwd, self.state = self.clone, home / "state"
        self.output = self.clone / "examples" / "output" / "fine_tune"
        self.env = {
            "PATH": f"{self.site}/bin:{Path(PYTHON).parent}:{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join([str(self.site), *INHERITED_PATH]),
            # pip reads the last of these as "build_isolation=false".
            **{"PIP_TARGET": self.site, "PIP_NO_DEPS": 1, "PIP_NO_BUILD_ISOLATION": 0},
        }

    def types(self, lines, start=Command):
        """The working directory and $CONFIG carry over to the next call."""
        script = f'{lines}\nprintf "%s\\n" "$PWD" "$CONFIG" >{self.state}'
        shell = start("bash", "-ec", script, cwd=self.cwd, env=self.env)
        output = shell.wait(800).succeeds().output  # the demo takes minutes on a busy machine
        self.cwd, self.env["CONFIG"] = self.state.read_text().splitlines()
        return output

    def prepares(self):
        for lines in (BEGIN, DRAW, CHOOSE):
            self.types(lines)
        return self

    def status(self, cluster, folders="output/fine_tune"):
        return json.loads(self.types(f"d2dist status {folders} --json", cluster.run))

    def results(self):
        files = [torch.load(self.output / f"model_{n}.pth")["model"] for n in ("final", "best")]
        scored = [e for e in json_lines(self.output / "metrics.json") if e.get("bbox/AP", 0) > 0]
        return files, [[each["bbox/AP"], each["val_loss"]] for each in scored]

    def uses_the_result(self):
        assert "60 of 60 steps, epoch 1.5" in self.types(STATUS)
        assert Path(self.cwd, "progress.png").read_bytes().startswith(b"\x89PNG")
        assert "in 200 of 200 images" in self.types(PREDICT)
        assert len(list(Path(self.cwd, "predictions", "drawn").iterdir())) == 200
        best = max(score for score, _ in self.results()[1])
        assert f"{best:.4g}" in self.types(EVAL)
        assert json_lines(self.output / "scores.jsonl")[-1]["scores"]["bbox/AP"] == best
        self.types(EXPORT)
        assert list(torch.load(Path(self.cwd, "detector.pth"))) == ["model"]


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


def test_the_readme(user, cluster):
    user.types(INSTALL)
    user.types(f"cd examples\n{DRAW}\ncp fine_tune_cpu.py their_config.py")
    assert f"{user.site}/d2dist" in user.types("python -c 'import d2dist; print(d2dist)'")
    script = Path(user.cwd, "job.sbatch")
    script.write_text(f"#!/bin/bash\n#SBATCH --nodes=2 --ntasks-per-node=1 --requeue\n{SRUN}\n")
    job = user.types("sbatch job.sbatch", cluster.run).split()[-1]
    assert cluster.final_state(job) == "COMPLETED", Path(user.cwd, f"slurm-{job}.out").read_text()
    assert user.types(README_STATUS).startswith(f"finished (job {job}): 60 of 60 steps")


def test_the_tutorial(user, cluster):
    assert "No problems found" in user.prepares().types(DOCTOR)
    assert not user.output.exists()
    job = user.types(SUBMIT, cluster.run).split()[-1]
    assert cluster.final_state(job) == "COMPLETED", Path(user.cwd, f"slurm-{job}.out").read_text()
    user.uses_the_result()
    user.types(REPORT)
    assert "95% interval" in Path(user.cwd, "report", "index.html").read_text()


@pytest.mark.parametrize(
    "install",
    [
        "pip wheel . -w ../wheels\npip install ../wheels/*.whl",
        pytest.param(
            "git init -q\ngit add -A\ngit -c user.name=a -c user.email=a@example.org commit -qm a\n"
            'pip install "git+file://$PWD"',
            marks=pytest.mark.slow,
        ),
    ],
    ids=["wheel", "git"],
)
def test_all_commands_run_without_the_clone_and_without_slurm(user, tmp_path, install):
    user.types(f"{install}\nmv examples ../mine\ncd ../mine\n{CHOOSE}")
    shutil.rmtree(user.clone)
    assert (user.site / "d2dist" / "py.typed").exists()
    metadata = next(user.site.glob("d2dist-*/METADATA")).read_text()
    assert not re.search(r"Requires-Dist: (torch|detectron2)\b", metadata)
    user.types(f"{DRAW}\n{TRAIN}")
    user.output = tmp_path / "mine" / "output" / "fine_tune"
    user.uses_the_result()
    shipped = user.types("d2dist train --config-file length_grouped train.max_iter=2")
    assert f"{user.site}/d2dist/configs/length_grouped.py" in shipped
    assert "dataloader.train is left untouched" in shipped
    shutil.copy(PROGRAMS / "lazy_train_net.py", Path(user.cwd, "train_net.py"))
    line = SRUN_A_SCRIPT.removeprefix("srun ").replace("their_config.yaml", "$CONFIG")
    assert "an exact resume" in user.types(f"{line} train.max_iter=2 train.output_dir=own")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_sweep(user, cluster):
    job = user.prepares().types(SWEEP, cluster.run).split()[-1]
    assert cluster.final_state(job, 800) == "COMPLETED"
    assert user.types(COMPARE).count("finished") == 6
    assert Path(user.cwd, "sweep.png").read_bytes().startswith(b"\x89PNG")
    groups = user.status(cluster, "sweep/*")["groups"]
    assert [(each["config"], each["scores"]["bbox/AP"]["n"]) for each in groups] == [
        ({"optimizer.lr": 0.0005}, 3),
        ({"optimizer.lr": 0.002}, 3),
    ]


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_readmes_demo(user):
    demo, tests = WITHOUT_DETECTRON2.splitlines()
    assert f"\n{tests}\n" in (ROOT / ".ci" / "run").read_text()
    user.env |= {"MAKEFLAGS": f"PYTHON={PYTHON}"}
    assert float(re.search(r"AP50: +([\d.]+)\n", user.types(demo))[1]) > 50


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_job_that_is_preempted_twice_ends_as_one_that_is_not(cluster, tmp_path):
    calm, troubled = (User(tmp_path / name).prepares() for name in ("calm", "troubled"))
    assert cluster.final_state(calm.types(SUBMIT, cluster.run).split()[-1]) == "COMPLETED"
    job, record = troubled.types(SUBMIT, cluster.run).split()[-1], "d2dist_attempts.jsonl"
    for attempt in (1, 2):
        wait_until(lambda n=attempt: len(json_lines(troubled.output / record)) == n)
        cluster.sbatch("-p", "high", "-N4", "--exclusive", "-o", "/dev/null", "--wrap", "true")
        wait_until(lambda: troubled.status(cluster)["state"] == "queued")
    assert cluster.final_state(job, 400) == "COMPLETED"
    attempts = troubled.status(cluster)["attempts"]
    assert [each["state"] for each in attempts[:3]] == ["stopped", "stopped", "finished"]
    torch.testing.assert_close(troubled.results(), calm.results(), rtol=0, atol=0)
