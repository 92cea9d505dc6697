import gc
import importlib.util
import os
import shutil
import signal

import pytest
import torch

import d2dist.compat  # noqa: F401  # before detectron2, which cannot import alone on torch 2.16
from d2dist.cluster import job
from d2dist.synthetic import draw_dataset

# Here and not in __init__.py, since tests/gpu runs without pytest.
pytest.register_assert_rewrite("tests.commands", "tests.runs", "tests.slurm", "tests.support")

from tests import commands, support  # noqa: E402
from tests.runs import Run  # noqa: E402
from tests.slurm import Cluster  # noqa: E402

# Importing albumentations and starting wandb would each call a server.
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
# oneDNN compiles kernels for each shape, and the 1,024 that it keeps are too few for a detector.
os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = "8192"
torch.set_num_threads(1)  # a process that has used OpenMP's threads cannot fork safely
# A forked child crashes if it collects a process group that an earlier test left as garbage.
os.register_at_fork(before=gc.freeze, after_in_parent=gc.unfreeze)
# A shell's background job ignores Ctrl-C, and the processes that it starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def missing(what):
    """Skip a test for lack of something that .ci/run installs. In CI that is a failure."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(what)


def needs_module(name):
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:  # the demo's datasets/ folder is no library
        missing(f"Needs {name}: make interop")
    return importlib.import_module(name)


@pytest.fixture(autouse=True)
def _end_what_was_started():
    yield
    commands.end_what_was_started()


@pytest.fixture(autouse=True)
def _keep_jobs_notes_apart(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SLURM_SUBMIT_DIR", str(tmp_path_factory.mktemp("submitted")))


@pytest.fixture(scope="session")
def _cluster(tmp_path_factory):
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    if not all(shutil.which(name, path=path) for name in ("slurmctld", "slurmd", "srun", "ip")):
        missing("Needs SLURM: apt-get install slurmctld slurmd slurm-client iproute2")
    cluster = Cluster(tmp_path_factory.mktemp("slurm"))
    if (started := cluster.control("up")).returncode:
        missing(f"SLURM did not start. It needs root or user namespaces.\n{started.stderr}")
    yield cluster
    cluster.control("down")


@pytest.fixture
def cluster(_cluster):
    yield _cluster
    _cluster.ask("scancel", "--me")
    support.wait_until(lambda: not _cluster.ask("squeue", "-h"))


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """Make a shell script the only scontrol, for answers that a real SLURM gives too seldom."""

    def install(script):
        (program := tmp_path / "scontrol").write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr("d2dist.cluster.scontrol._PAUSE_S", 0)
        job._first_status.cache_clear()

    return install


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    """A folder for DETECTRON2_DATASETS, with 40 generated images in tiny/."""
    root = tmp_path_factory.mktemp("datasets")
    draw_dataset(root / "tiny", 40, edge=64)
    return root


@pytest.fixture
def scalar(tmp_path):
    """A `Run` of scalar_config.py, which needs no images."""
    return Run(tmp_path, "scalar_config.py")


@pytest.fixture
def run(tmp_path, datasets):
    """A `Run` of tiny_config.py."""
    return Run(tmp_path, datasets=datasets)


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory, datasets):
    run = Run(tmp_path_factory.mktemp("uninterrupted"), datasets=datasets)
    run.start().succeeds()
    return run
