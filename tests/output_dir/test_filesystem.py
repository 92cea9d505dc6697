"""A filesystem that fails for a moment, or is full."""

import errno
import functools
import io
import os
import pathlib
import shutil
import subprocess

import pytest
import torch

from d2dist import D2DistError
from tests.checkpoint.small_trainer import build, save
from tests.commands import Command
from tests.conftest import missing


def fail_to_open(monkeypatch, name, number, times):
    real, left = pathlib.Path.open, [times]

    def flaky(path, *args, **kwargs):
        if name in path.name and left[0] > 0:
            left[0] -= 1
            raise OSError(number, os.strerror(number))
        return real(path, *args, **kwargs)

    monkeypatch.setattr(pathlib.Path, "open", flaky)
    return left


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize(
    "name", ["model_0000009", "last_checkpoint", "d2dist_run", "model_0000012"]
)
def test_a_passing_error_changes_nothing(tmp_path, monkeypatch, caplog, name, number):
    save(tmp_path, 4), save(tmp_path, 9)
    left = fail_to_open(monkeypatch, name, number, times=1)
    trainer = save(tmp_path, 12)
    assert left == [0]
    assert trainer.optimizer.state[trainer.model.bias]["momentum_buffer"] == pytest.approx(2.71)
    assert [each.levelname for each in caplog.records].count("WARNING") == 1
    assert len(build(tmp_path)[0].folder.record().checkpoints) == 3


def test_an_error_in_the_middle_of_a_read_is_no_corruption(tmp_path, monkeypatch):
    """zipfile calls such a file "not a zip file"."""
    save(tmp_path, 4), save(tmp_path, 9)
    real, failures = pathlib.Path.open, [OSError(errno.EIO, "")]

    class Flaky(io.FileIO):
        def read(self, *size):
            if self.tell() > 0 and failures:
                raise failures.pop()
            return super().read(*size)

    monkeypatch.setattr(
        pathlib.Path,
        "open",
        lambda f, *a, **k: Flaky(f) if f.suffix == ".pth" else real(f, *a, **k),
    )
    checkpointer, *_ = build(tmp_path)
    checkpointer.resume_or_load("")
    assert (checkpointer.start_iter, failures) == (10, [])


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EACCES])
def test_a_lasting_error_does_not_roll_the_run_back(tmp_path, monkeypatch, number):
    save(tmp_path, 4), save(tmp_path, 9)
    monkeypatch.setattr("d2dist.output_dir.filesystem._RETRY_FOR_S", 0.1)
    fail_to_open(monkeypatch, "model_0000009", number, times=999)
    with pytest.raises(D2DistError, match=f"model_0000009.*{os.strerror(number)}"):
        save(tmp_path, 12)


def test_files_that_are_not_on_record_are_never_removed_or_overwritten(tmp_path):
    save(tmp_path, 4)
    for name in ("model_0000002.pth", "model_0000009.pth"):
        shutil.copy(tmp_path / "model_0000004.pth", tmp_path / name)
    (tmp_path / "d2dist_run.json").write_text("")
    save(tmp_path, 9)
    build(tmp_path)[0].folder.prune("model", 1)
    left = {
        str(f.relative_to(tmp_path)): torch.load(f)["iteration"] for f in tmp_path.rglob("*.pth")
    }
    assert left == {
        "model_0000002.pth": 4,
        "model_0000004.pth": 4,
        "model_0000009.pth": 9,
        "previous-1/model_0000009.pth": 4,
    }


@pytest.mark.long
def test_a_full_disk_ends_in_one_message(run):
    run.folder.mkdir()
    unshare = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=14m none "$0" && exec "$@"')
    if subprocess.run([*unshare, run.folder, "true"]).returncode:
        missing("Needs user namespaces")
    steps = ("model.step_s=0.03", "train.max_iter=900", "train.checkpointer.period=800")
    words = *steps, "train.log_period=1", "train.eval_period=0"
    command = run.start(*words, launch=functools.partial(Command, *unshare, run.folder))
    command.until(lambda: len(run.steps()) > 5)
    with (
        pytest.raises(OSError, match="No space"),
        open(f"/proc/{command.process.pid}/root{run.folder}/filler", "wb", 0) as file,
    ):
        for _ in range(10_000):
            file.write(bytes(4096))
    assert command.fails().status == 1
    assert "Traceback" not in command.output
    assert command.output.count("d2dist: error") == 1
    assert "free some space" in command.output.splitlines()[-1]
