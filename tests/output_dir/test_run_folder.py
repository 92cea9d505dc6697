import json
import shutil
import types

import pytest
from detectron2.utils.events import EventStorage

from d2dist import D2DistError
from d2dist.hooks.metrics_file import MetricsFile
from d2dist.output_dir import lock
from d2dist.output_dir.run_folder import RunFolder
from tests.released.record import HERE
from tests.support import on_ranks


def test_what_is_no_writable_folder_is_refused(tmp_path):
    with pytest.raises(D2DistError, match="is not a folder on a filesystem"):
        RunFolder("s3://bucket/run")
    (tmp_path / "file").touch()
    with pytest.raises(D2DistError, match=r"Cannot write to train\.output_dir"):
        RunFolder(tmp_path / "file" / "run").claim()


def test_only_d2dists_own_drafts_go(tmp_path):
    for name in (".d2dist.model_0000004.pth.partial", ".download.partial"):
        (tmp_path / name).touch()
    RunFolder(tmp_path).claim()
    assert [each.name for each in tmp_path.glob("*.partial")] == [".download.partial"]


def test_a_newer_record_is_refused(tmp_path):
    (tmp_path / "d2dist_run.json").write_text('{"version": 4}')
    with pytest.raises(D2DistError, match=r"format version 4, .* Upgrade d2dist"):
        RunFolder(tmp_path).candidates()


def test_version_1s_side_files_join_the_record(tmp_path):
    shutil.copytree(HERE / "format_2/train", tmp_path, dirs_exist_ok=True)
    (tmp_path / "d2dist_wandb.json").write_text('{"version": 1, "id": "abc", "sent": 7}')
    (tmp_path / "d2dist_config.json").write_text('{"version": 1, "values": {"token": "s3cr3t"}}')
    RunFolder(tmp_path).begin(tmp_path / "model_0000009.pth", is_fresh=False, inputs=())
    record = json.loads((tmp_path / "d2dist_run.json").read_text())
    assert (record["version"], record["wandb"]) == (3, {"id": "abc", "sent": 7})
    assert record["checkpoints"][-1] == "model_0000009.pth"
    assert [each.name for each in tmp_path.glob("d2dist_*.json")] == ["d2dist_run.json"]


def test_a_line_of_metrics_that_a_kill_cut_short_is_dropped(tmp_path):
    (path := tmp_path / "metrics.json").write_text('{"iteration": 1, "total_loss": 2}\n{"iterat')
    checkpointer = types.SimpleNamespace(folder=RunFolder(tmp_path), start_iter=2)
    checkpointer.folder.begin(None, is_fresh=False, inputs=())
    with EventStorage(2) as storage:
        storage.put_scalar("total_loss", 1)
        MetricsFile(checkpointer).write()
    assert [json.loads(line)["total_loss"] for line in path.read_text().splitlines()] == [2, 1]


def test_a_run_that_has_lost_its_folder_writes_there_no_more(tmp_path, monkeypatch):
    (folder := RunFolder(tmp_path)).begin(None, is_fresh=True, inputs=())
    folder.release()  # as when another run has taken the lock, and has ended since
    on_ranks(1, lambda _: RunFolder(tmp_path).begin(None, is_fresh=True, inputs=()))
    before = sorted(tmp_path.iterdir())
    monkeypatch.setattr(lock, "is_stale", lambda _: True)
    assert not folder.is_owned
    with pytest.raises(D2DistError, match="Another run took"):
        folder.add_checkpoint("model_final.pth", b"", is_provisional=False)
    with pytest.raises(D2DistError, match="Another run took"):
        folder.write("model_best.pth", b"")
    assert sorted(tmp_path.iterdir()) == before
