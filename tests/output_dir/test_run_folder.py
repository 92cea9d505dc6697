import errno
import json
import types

import pytest
from detectron2.utils.events import EventStorage

from d2dist import D2DistError
from d2dist.hooks.metrics_file import MetricsFile
from d2dist.output_dir.run_folder import RunFolder


def test_what_is_no_writable_folder_is_refused(tmp_path):
    with pytest.raises(D2DistError, match="is not a folder on a filesystem"):
        RunFolder("s3://bucket/run")
    (tmp_path / "file").touch()
    with pytest.raises(D2DistError, match=r"Cannot write to train\.output_dir"):
        RunFolder(tmp_path / "file" / "run").claim()


def test_a_filesystem_without_locks_gets_a_warning_and_drafts_go(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.lockf", refuse)
    (draft := tmp_path / ".model_0000004.pth.partial").touch()
    RunFolder(tmp_path).claim()
    assert "cannot be locked" in caplog.text
    assert not draft.exists()


def test_a_newer_manifest_is_refused(tmp_path):
    (tmp_path / "d2dist_run.json").write_text('{"version": 2}')
    with pytest.raises(D2DistError, match=r"format version 2, .* Upgrade d2dist"):
        RunFolder(tmp_path).candidates(resume=True)


def test_a_line_of_metrics_that_a_kill_cut_short_is_dropped(tmp_path):
    (path := tmp_path / "metrics.json").write_text('{"iteration": 1, "total_loss": 2}\n{"iterat')
    checkpointer = types.SimpleNamespace(folder=RunFolder(tmp_path), has_begun=True, start_iter=2)
    with EventStorage(2) as storage:
        storage.put_scalar("total_loss", 1)
        MetricsFile(checkpointer).write()
    assert [json.loads(line)["total_loss"] for line in path.read_text().splitlines()] == [2, 1]
