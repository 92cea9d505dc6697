import fractions
import json
import random
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import AMPTrainer

from d2dist import Checkpointer, D2DistError
from d2dist.batching.order import EpochOrder
from d2dist.batching.planner import Planner
from d2dist.checkpoint import resume_point
from d2dist.checkpoint.format import RunState
from d2dist.compat import TORCH
from d2dist.output_dir.run_folder import RunFolder
from d2dist.training.micro_batch_size import choose_for
from tests.checkpoint.small_trainer import build, save
from tests.support import on_ranks
from tests.training import micro_models

VERSION_1 = Path(__file__).with_name("checkpoint_v1")


@pytest.mark.smoke
def test_a_version_1_checkpoint_opens_with_all_its_state(tmp_path):
    checkpointer, trainer, hook = build(shutil.copytree(VERSION_1, tmp_path / "run"))
    checkpointer.resume_or_load("")
    assert (checkpointer.start_iter, hook.count) == (5, 4)
    assert trainer.optimizer.state[trainer.model.bias]["momentum_buffer"] == 1
    assert trainer.model.bias.item() == 0.04829300194978714
    assert [each["height"] for each in next(iter(trainer.data_loader))] == [21, 19]
    assert (torch.randint(1000, ()).item(), np.random.randint(1000)) == (834, 880)


def test_the_stored_keys_are_those_of_version_1_and_those_added_since(tmp_path):
    save(tmp_path)
    new, old = (torch.load(each / "model_0000004.pth") for each in (tmp_path, VERSION_1))
    assert new.keys() == old.keys()
    added = {
        "progress",
        "command",
        "config",
        "annotations",
        "optimizer_settings",
        "classes",
        "trained_layers",
        "types",
    }
    assert new["d2dist"].keys() == old["d2dist"].keys() - {"evaluated_at"} | added
    added = {"split", "oriented", "step", "drawn_seeds", "bad_samples"}
    assert new["d2dist"]["loader"].keys() == old["d2dist"]["loader"].keys() | added
    assert new["d2dist"]["ranks"][0].keys() >= old["d2dist"]["ranks"][0].keys()


def test_stock_and_d2dist_open_each_others_files(tmp_path):
    ours = save(tmp_path)
    stock, trainer, hook = build(tmp_path, DetectionCheckpointer)
    stock.resume_or_load("")
    assert (trainer.iter, hook.count) == (4, 4)
    assert torch.equal(trainer.model.weight, ours.model.weight)
    trainer.iter = 9
    stock.save("model_0000009", iteration=9)
    checkpointer, trainer, _ = build(tmp_path)
    checkpointer.resume_or_load("")
    assert checkpointer.start_iter == trainer.data_loader.start_step == 10


@pytest.mark.skipif(TORCH < (2, 3), reason="Its GradScaler needs CUDA")
def test_the_amp_scaler_is_restored(tmp_path):
    def with_scale(scale):
        model = torch.nn.Linear(1, 1)
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        trainer = AMPTrainer(model, [], torch.optim.SGD(model.parameters()), grad_scaler=scaler)
        checkpointer = Checkpointer(model, str(tmp_path), trainer=trainer)
        checkpointer.resume_or_load("")
        checkpointer.save("model_0000000")
        return scaler.get_scale()

    assert (with_scale(8.0), with_scale(1024.0)) == (8.0, 8.0)


def test_a_change_can_be_allowed(tmp_path, caplog):
    save(tmp_path)
    with pytest.raises(D2DistError, match="total_batch_size was 2 and is now 4"):
        build(tmp_path, total_batch_size=4)[0].resume_or_load("")
    save(tmp_path, 5, total_batch_size=4, allow_changes=True)
    assert "new data order" in caplog.text


def test_a_resume_keeps_its_window_when_the_default_has_changed(tmp_path):
    checkpointer, trainer, _ = build(shutil.copytree(VERSION_1, tmp_path / "run"))
    assert trainer.data_loader.planner.window_steps == 1
    checkpointer.resume_or_load("")
    assert trainer.data_loader.planner.window_steps == 2000
    assert [each["height"] for each in next(iter(trainer.data_loader))] == [21, 19]
    with pytest.raises(D2DistError, match="window_steps was 2000 and is now 2"):
        save(tmp_path / "run", window_steps=2)
    with pytest.raises(D2DistError, match=r"batches: total_batch_size was 2 and is now 4\. Undo"):
        save(tmp_path / "run", total_batch_size=4)
    other_data = save(tmp_path / "run", count=10, allow_changes=True).data_loader
    assert other_data.planner.window_steps == 1


def test_a_version_1_run_without_a_window_stays_unsplit_on_any_ranks(tmp_path):
    contents = torch.load(VERSION_1 / "model_0000004.pth", weights_only=True)
    contents["d2dist"]["loader"] |= {"window_steps": 1, "total_batch_size": 12}
    saved = RunState.take_from(contents, tmp_path).loader
    for ranks in (1, 2, 3):
        loader = micro_models.loader(seed=saved["seed"], rank=ranks - 1, world_size=ranks)
        own = {key: loader.description[key] for key in ("dataset", "sampler")}
        loader.load_state_dict(saved | own | {"step": 5})
        assert choose_for(None, micro_models.Model(), loader, on_gpu=False).size is None
        order = EpochOrder(len(micro_models.RECORDS), 12, saved["seed"])
        step = next(Planner(order, loader.grouping, 1, saved["seed"]).batches(5))
        assert [each["id"] for each in next(iter(loader))] == step.indices[-12 // ranks :].tolist()


def test_a_newer_version_is_refused(tmp_path, monkeypatch):
    save(tmp_path)
    monkeypatch.setattr("d2dist.checkpoint.format.VERSION", 0)
    with pytest.raises(D2DistError, match=r"format version 4, .* Upgrade d2dist"):
        save(tmp_path)


@pytest.mark.parametrize("lost", ["last_checkpoint", "d2dist_run.json"])
def test_a_corrupt_pointer_or_manifest_loses_nothing(tmp_path, lost):
    save(tmp_path, 4), save(tmp_path, 9)
    (tmp_path / lost).write_text("")
    checkpointer, *_ = build(tmp_path)
    checkpointer.resume_or_load("")
    assert checkpointer.start_iter == 10


def test_no_complete_file_is_an_error_on_every_rank(tmp_path):
    on_ranks(1, lambda _: save(tmp_path).iter)
    (tmp_path / "model_0000004.pth").write_bytes(b"PK\3\4")

    def check(_):
        with pytest.raises(D2DistError, match=r"No checkpoint in .* is complete"):
            save(tmp_path)

    on_ranks(2, check)


@pytest.mark.smoke
def test_any_damage_falls_back(tmp_path):
    save(tmp_path, 4), save(tmp_path, 9)
    path, rng = tmp_path / "model_0000009.pth", random.Random(0)
    contents = torch.load(path, weights_only=True)
    intact = path.read_bytes()
    assert resume_point.newest_complete(RunFolder(tmp_path)).path == path
    for _ in range(100):
        place = rng.choice([rng.randrange(len(intact)), len(intact) - 1 - rng.randrange(700)])
        flipped = bytearray(intact)
        flipped[place] ^= 1 << rng.randrange(8)
        path.write_bytes(intact[:place] if rng.random() < 0.2 else flipped)
        if resume_point.newest_complete(RunFolder(tmp_path)).path == path:  # an unused byte
            torch.testing.assert_close(torch.load(path)["model"], contents["model"])


def test_a_legacy_file_is_corrupt_only_if_it_is(tmp_path):
    save(tmp_path, 4), save(tmp_path, 9)
    path = tmp_path / "model_0000009.pth"
    torch.save(torch.load(path, weights_only=True), path, _use_new_zipfile_serialization=False)
    if TORCH >= (2, 16):
        with pytest.raises(D2DistError, match=r"a format, that torch\.load refuses"):
            resume_point.newest_complete(RunFolder(tmp_path))
        return
    assert resume_point.newest_complete(RunFolder(tmp_path)).path == path
    for length in (path.stat().st_size - 9, 16):
        path.write_bytes(path.read_bytes()[:length])
        assert resume_point.newest_complete(RunFolder(tmp_path)).path.stem == "model_0000004"


@pytest.mark.parametrize("call", ["load", "save"])
@pytest.mark.parametrize("kind", [TypeError, ValueError, RuntimeError])
def test_a_wrong_call_into_torch_is_no_corrupt_file_or_full_disk(tmp_path, monkeypatch, call, kind):
    def refuse(*_, **__):
        raise kind("f must be a string")

    save(tmp_path)
    monkeypatch.setattr(torch, call, refuse)
    with pytest.raises(kind, match=r"^f must be a string$"):
        save(tmp_path, 9)


def test_an_array_element_that_0_1_0_stopped_still_resumes(tmp_path, monkeypatch):
    folder = shutil.copytree(VERSION_1, tmp_path / "run")
    manifest = json.loads((folder / "d2dist_run.json").read_text())
    (folder / "d2dist_run.json").write_text(json.dumps(manifest | {"jobs": ["main/7_0"]}))
    names = ("CLUSTER_NAME", "JOB_ID", "ARRAY_JOB_ID", "ARRAY_TASK_ID", "RESTART_COUNT")
    for name, value in zip(names, ("main", "8", "7", "0", "1"), strict=True):
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("PATH", "")
    checkpointer, *_ = build(folder)
    checkpointer.resume_or_load("", resume=False)
    assert checkpointer.start_iter == 5


def test_a_node_that_cannot_see_the_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("d2dist.output_dir.filesystem._APPEARS_WITHIN_S", 0)

    def check(rank):
        (tmp_path / str(rank)).mkdir()
        monkeypatch.chdir(tmp_path / str(rank))
        save("output")
        with pytest.raises(D2DistError, match=r"Rank 1 on .* cannot see output/model_0000004"):
            save("output")

    on_ranks(2, check)


def test_a_full_disk_spares_the_earlier_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr("d2dist.user_code._imported", dict)  # for a short record

    def check(_):
        save(tmp_path, 4)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, hard))
        with pytest.raises(
            D2DistError, match=r"Cannot write .*model_0000009.pth.* free some space"
        ):
            save(tmp_path, 9)
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))

    on_ranks(2, check)
    assert [each.name for each in tmp_path.glob("*model*")] == ["model_0000004.pth"]
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000004.pth"
    assert torch.load(tmp_path / "model_0000004.pth", weights_only=True)["iteration"] == 4


def test_a_queued_job_survives_a_resume_by_another_but_not_a_new_experiment(tmp_path, monkeypatch):
    def start(job, restarts, resume):
        monkeypatch.setenv("PATH", "")  # no real SLURM is to be asked about these jobs
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        checkpointer, *_ = build(tmp_path)
        checkpointer.resume_or_load("", resume=resume)
        return checkpointer

    start("1", "0", False).save_together("model_0000000")
    start("2", "0", True).save("model_best")
    assert start("1", "1", False).start_iter == 1
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000000.pth"
    third = start("3", "0", False)
    assert third.start_iter == 0
    third.save("model_0000000")
    with pytest.raises(D2DistError, match="Another experiment has started"):
        start("1", "2", False)


@pytest.mark.skipif(TORCH < (2, 6), reason="It loads anything")
def test_a_file_that_torch_refuses_is_not_called_corrupt(tmp_path):
    checkpointer, _, hook = build(tmp_path)
    hook.count = fractions.Fraction()
    checkpointer.save("model_0000000")
    with pytest.raises(D2DistError, match="TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"):
        save(tmp_path)


def test_arrays_in_a_hooks_state_come_back_as_arrays_and_stock_gets_plain_values(tmp_path):
    checkpointer, _, hook = build(tmp_path)
    hook.count = [np.arange(2), np.array(["a"])]
    checkpointer.save("model_0000000")
    checkpointer, _, hook = build(tmp_path)
    checkpointer.resume_or_load("")
    assert repr(hook.count) == repr([np.arange(2), np.array(["a"])])
    stock, _, hook = build(tmp_path, DetectionCheckpointer)
    stock.resume_or_load("")
    assert repr(hook.count) == repr([torch.arange(2), ["a"]])


def test_each_rank_gets_back_its_own_array(tmp_path):
    def check(rank):
        checkpointer, _, hook = build(tmp_path)
        hook.count = np.full(2, rank, np.int16)
        checkpointer.save_together("model_0000000")
        checkpointer, _, hook = build(tmp_path)
        checkpointer.resume_or_load("")
        return repr(hook.count)

    assert on_ranks(2, check) == [repr(np.full(2, rank, np.int16)) for rank in (0, 1)]


def test_state_that_would_not_load_is_reported_when_it_is_saved(tmp_path, caplog):
    checkpointer, _, hook = build(tmp_path)
    hook.count = fractions.Fraction()
    checkpointer.save("model_best")
    assert ("holds a fractions.Fraction" in caplog.text) == (TORCH >= (2, 6))
    if TORCH < (2, 6):  # which loads anything
        torch.load(tmp_path / "model_best.pth")
