"""What happens when a config, the data or the script differs between a stop and a resume."""

import copy
import functools
import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from detectron2.config import LazyCall as L
from detectron2.config import get_cfg
from detectron2.data import samplers
from detectron2.engine import LRScheduler, SimpleTrainer, defaults
from fvcore.common.param_scheduler import LinearParamScheduler
from omegaconf import OmegaConf

import d2dist
from d2dist import config_values, d2compat
from d2dist.config.changes import differences
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.loader.sizes import survey
from d2dist.output_dir.run_folder import RunFolder
from d2dist.run import start
from d2dist.start.plan import Mode
from d2dist.start.takeover import Takeover
from d2dist.user_code import Code
from tests.support import on_ranks

RECORDS = [{"id": n, "height": 10 + n, "width": 40 - n} for n in range(12)]
OBJECTS = {"allow_objects": True}


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen, self.passes = [], 0

    def forward(self, batch):
        self.seen.append([each["id"] for each in batch])
        self.passes += 1
        return self.weight.sum()


def train(folder, steps, *, lr=0.1, kind=SimpleTrainer, schedule=None, records=RECORDS, **own):
    """A script of one's own. `own` are a `sampler`, SGD's `settings`, and the checkpointer's."""
    model, sampler, settings = Model(), own.pop("sampler", None), own.pop("settings", {})
    loader = d2dist.build_train_loader(records, mapper=None, total_batch_size=2, sampler=sampler)
    trainer = kind(model, loader, optimizer := torch.optim.SGD(model.parameters(), lr, **settings))
    checkpointer = d2dist.Checkpointer(model, str(folder), trainer=trainer)
    vars(checkpointer).update(own)
    scheduler = schedule(optimizer) if schedule else LinearParamScheduler(1, 1)
    trainer.register_hooks(
        [LRScheduler(scheduler=scheduler), d2dist.PeriodicCheckpointer(checkpointer, 99)]
    )
    checkpointer.resume_or_load("")
    trainer.train(checkpointer.start_iter, steps)
    return trainer


def lazy_config():
    mapper = L(functools.partial)(
        sizes=(24, 32), steps=[L(int)(x=1)], norm=functools.partial(max, key=min)
    )
    return OmegaConf.create(
        {
            "model": L(Model)(width=3, weights=np.arange(500), same="${.width}", later="???"),
            "dataloader": {"train": {"mapper": mapper, "scratch": "/nowhere/1"}},
            "train": {"output_dir": "", "max_iter": 9, "a": None, "b": {"c": 1}},
            "helper": 1,
        },
        flags=OBJECTS,
    )


def test_values_are_resolved_storable_and_the_same_in_another_process():
    values = config_values(lazy_config())
    assert json.loads(json.dumps(values)) == values
    assert (values["model.same"], values["dataloader.train.mapper.sizes"]) == (3, [24, 32])
    assert "helper" not in values
    assert "0x" not in str(values)
    (other := lazy_config()).model.weights = np.arange(500) % 499
    assert [each.key for each in differences(values, config_values(other))] == ["model.weights"]
    (yacs := get_cfg()).SOLVER.STEPS = (1,)
    (change,) = differences(config_values(get_cfg()), config_values(yacs))
    assert str(change) == "SOLVER.STEPS was [30000] and is now [1]"


def test_a_class_of_d2dists_that_has_moved_is_no_change():
    now = config_values(OmegaConf.create({"train": L(d2dist.UsefulShare)()}, flags=OBJECTS))
    for stored, changes in [("engine.share_meter.UsefulShare", 0), ("hooks.saving.Other", 1)]:
        assert len(differences({"train._target_": {"object": f"d2dist.{stored}"}}, now)) == changes


def test_a_requeued_script_never_trains_a_mixture(tmp_path, monkeypatch):
    def attempt(restarts, steps, **options):
        env = {"PATH": "", "SLURM_JOB_ID": "1", "SLURM_RESTART_COUNT": restarts}
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        return train(tmp_path, steps, **options)

    attempt("0", 2, config={"model.width": 3})
    with pytest.raises(d2dist.D2DistError, match=r"model\.width was 3 and is now 4"):
        attempt("1", 4, config={"model.width": 4})
    assert attempt("1", 4, lr=0.5).optimizer.param_groups[0]["lr"] == 0.1


def test_a_value_that_depends_on_the_rank_is_no_change(tmp_path, monkeypatch):
    def check(rank):
        for restart in "01":
            monkeypatch.setenv("SLURM_RESTART_COUNT", restart)
            cfg = lazy_config()
            cfg.train.output_dir, cfg.model.width, cfg.train.seed = str(tmp_path), rank, 1
            asked = start.describe_config(cfg, "config.py", [])
            start.apply_to_config(cfg, plan := start.decide(code=Code(), resume=False, **asked))
            takeover = Takeover(plan, RunFolder(tmp_path), Code(), config_values(cfg))
            on_main_rank(takeover.begin)
        return plan.mode, cfg.model.width

    monkeypatch.setenv("SLURM_JOB_ID", "1"), monkeypatch.setenv("PATH", "")
    assert on_ranks(2, check) == [(Mode.REQUEUE, 0), (Mode.REQUEUE, 1)]


def test_the_digest_of_annotations_follows_their_values_alone():
    def digest(**fields):
        objects = [{"category_id": 1, "bbox": [1.0, 2, 3, 4], "other": object(), **fields}]
        return survey([{"height": 9, "width": 9, "annotations": objects}]).annotations

    edits = [{}, {"category_id": 2}, {"bbox": [1.0, 2, 3, 5]}, {"segmentation": [[1.5]]}]
    edits += [{"bbox": torch.ones(4)}, {"bbox": np.zeros(4)}]
    assert len({digest(**each) for each in edits}) == len(edits)
    assert [digest(**each) for each in edits] == [digest(**each) for each in copy.deepcopy(edits)]


def test_new_annotations_warn_and_with_no_step_left_are_refused(tmp_path, caplog):
    def labelled(number):
        return [{**each, "annotations": [{"category_id": number}]} for each in RECORDS]

    train(tmp_path, 2, records=labelled(0))
    with pytest.raises(d2dist.D2DistError, match=r"no step to train.*annotations"):
        train(tmp_path, 2, records=labelled(1))
    caplog.clear()
    assert train(tmp_path, 3, records=labelled(1)).start_iter == 2
    assert "the annotations' digest was" in caplog.text
    with pytest.raises(d2dist.D2DistError, match=r"max_iter is 2, .* already trained for 3"):
        train(tmp_path, 2, records=labelled(1))


@pytest.mark.parametrize(
    ("schedule", "factor"),
    [
        (None, 1),
        (functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5), 1 / 16),
        (
            functools.partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda n: 1 / (n + 1)),
            0.2,
        ),
    ],
)
def test_a_new_learning_rate_applies_unless_that_is_turned_off(tmp_path, caplog, schedule, factor):
    def rate(steps, **options):
        return train(tmp_path, steps, schedule=schedule, **options).optimizer.param_groups[0]["lr"]

    rate(1)
    rate(2)
    assert "learning rate" not in caplog.text
    assert rate(3, lr=0.4, apply_new_lr=False) < 0.1 + 1e-9
    assert "ignored, since apply_new_lr is false: the learning rate was 0.1" in caplog.text
    with pytest.raises(d2dist.D2DistError, match=r"the learning rate was 0\.1 and is now 0\.4"):
        rate(3, lr=0.4)
    assert rate(4, lr=0.4) == pytest.approx(0.4 * factor)


@pytest.mark.parametrize("version", [2, 3])
def test_only_the_settings_that_the_user_changed_apply(tmp_path, version):
    def group(steps, **settings):
        config = {f"optimizer.{name}": value for name, value in settings.items()}
        schedule = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=1)
        trainer = train(tmp_path, steps, schedule=schedule, config=config, settings=settings)
        saved = torch.load(tmp_path / "model_final.pth")
        saved["trainer"]["optimizer"]["param_groups"][0]["dampening"] = 0.3  # as a hook might
        if version == 2:
            del saved["d2dist"]["optimizer_settings"]
        torch.save(saved, tmp_path / "model_final.pth")
        return trainer.optimizer.param_groups[0]

    group(1, momentum=0.5)
    assert group(2, momentum=0.5)["dampening"] == 0.3
    found = group(3, momentum=0.9, weight_decay=0.1)
    assert (found["momentum"], found["weight_decay"]) == (0.9, 0.1)
    assert found["dampening"] == (0.3 if version == 3 else 0)


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("MultiStepLR", {"milestones": [2]}, {"milestones": [6]}),
        ("CosineAnnealingLR", {"T_max": 4}, {"T_max": 9}),
    ],
)
def test_a_torch_schedulers_new_settings_give_its_own_rates(tmp_path, kind, old, new):
    def rate(folder, steps, settings):
        schedule = functools.partial(getattr(torch.optim.lr_scheduler, kind), **settings)
        return train(tmp_path / folder, steps, schedule=schedule).optimizer.param_groups[0]["lr"]

    rate("resumed", 4, old)
    assert rate("resumed", 7, new) == rate("whole", 7, new)


def test_an_optimizer_whose_state_does_not_fit_is_refused(tmp_path, monkeypatch):
    train(tmp_path, 2)
    monkeypatch.setattr(torch.optim, "SGD", torch.optim.Adam)
    with pytest.raises(d2dist.D2DistError, match="class was 'SGD' and is now 'Adam'"):
        train(tmp_path, 4)


def test_a_trainer_that_takes_two_batches_a_step_resumes_at_the_next(tmp_path):
    class Twice(SimpleTrainer):
        def run_step(self):
            super().run_step(), super().run_step()
            next(iter(self.data_loader))  # as a hook that shows a batch would

    first, second = (train(tmp_path, steps, kind=Twice) for steps in (2, 4))
    second.data_loader.load_state_dict(first.data_loader.state_dict() | {"step": 0})
    wanted = [[each["id"] for each in batch] for batch in itertools.islice(second.data_loader, 8)]
    assert first.model.seen + second.model.seen == wanted


class OwnSampler(samplers.TrainingSampler):
    pass


@pytest.mark.parametrize(
    "sampler",
    [
        lambda **seed: samplers.RepeatFactorTrainingSampler(torch.ones(12), **seed),
        lambda: samplers.RandomSubsetTrainingSampler(12, 0.5),
        lambda: OwnSampler(12),
    ],
    ids=["repeat factors", "subset", "own"],
)
def test_a_seed_that_a_sampler_drew_is_recalled(tmp_path, sampler):
    with d2compat.noting_drawn_seeds():
        train(tmp_path / "a", 2, sampler=sampler())
        shutil.copytree(tmp_path / "a", tmp_path / "b")
        at_once = train(tmp_path / "a", 8, sampler=sampler()).model.seen
        in_two = [train(tmp_path / "b", steps, sampler=sampler()).model.seen for steps in (5, 8)]
    assert in_two[0] + in_two[1] == at_once


def test_a_seed_that_the_user_changed_is_still_refused(tmp_path):
    with d2compat.noting_drawn_seeds():
        defaults.seed_all_rng(1)
        train(tmp_path, 2, sampler=samplers.TrainingSampler(12))
        defaults.seed_all_rng(2)
        with pytest.raises(d2dist.D2DistError, match="seed was"):
            train(tmp_path, 4, sampler=samplers.TrainingSampler(12))


def test_new_ranks_start_from_the_main_ranks_counters(tmp_path):
    on_ranks(1, lambda _: train(tmp_path, 3).iter)
    assert on_ranks(2, lambda _: train(tmp_path, 4).model.passes) == [4, 4]


def test_a_finished_run_under_another_config(run, uninterrupted):
    shutil.copytree(uninterrupted.folder, run.folder)
    before = run.files()
    run.start("--resume", "optimizer.lr=0.5").fails("no step to train", "optimizer.lr was 0.002")
    run.start("--resume", "train.max_iter=19").fails("already trained for 20")
    assert run.files() == before
    harmless = ("dataloader.train.num_workers=0", "train.eval_period=3", "train.seed=-1")
    assert "num_workers was 2 and is now 0" in run.start("--resume", *harmless).succeeds().output
    run.start("--resume", "optimizer.lr=0.5", "d2dist.resume.allow_changes=true").succeeds()
    assert (run.steps(), run.files()["config.yaml"]) == ([], before["config.yaml"])


@pytest.mark.long
def test_a_file_that_is_edited_while_its_job_waits(run, uninterrupted):
    assert run.start(job=9, faults={"step 4": (0, "SIGUSR1")}).wait().status == 75
    text = run.config.read_text()
    edited = text.replace("(24, 32, 40)", "(48,)").replace("max_iter=20", "max_iter=3")
    run.config.write_text(edited)
    run.start(job=9, restart=1).succeeds()
    run.assert_ends_like(uninterrupted)
