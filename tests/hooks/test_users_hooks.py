"""Users' hooks, in a script of their own and under DefaultTrainer."""

import copy
import itertools
import os
import pickle
import signal
import types

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data import build_detection_train_loader, samplers
from detectron2.engine import CallbackHook, HookBase, hooks
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng

import d2dist
from d2dist.evaluation.val_loss import mean_losses
from tests.support import on_ranks

RECORDS = [{"height": 10 + n, "width": 30 - n} for n in range(20)]
SCORES = {2: 1.0, 5: 9.0, 8: 3.0}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(1, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout(0.2)
        )
        self.calls = 0

    def forward(self, batch):
        self.calls += 1
        return {"loss": self.net(torch.tensor([[d["value"]] for d in batch])).square().mean()}


def mapper(record):
    return {**record, "value": record["height"] + torch.rand(1).item()}


def stop_at(iteration):
    def before_step(trainer):
        if trainer.iter == iteration:
            os.kill(os.getpid(), signal.SIGUSR1)

    return CallbackHook(before_step=before_step)


class Drawing(HookBase):
    def after_step(self):
        torch.rand(1)


class Seen(HookBase):
    def __init__(self):
        self.scores = []

    def after_step(self):
        self.scores.append(self.trainer.storage.latest().get("score", [0])[0])

    def state_dict(self):
        return {"scores": self.scores}

    def load_state_dict(self, state):
        self.scores = state["scores"]


def own_script(folder, stop, order):
    model, seen = Model(), Seen()
    options = {"mapper": mapper, "total_batch_size": 4}
    loader = d2dist.build_train_loader(RECORDS, seed=0, **options)
    trainer = d2dist.Trainer(model, loader, torch.optim.SGD(model.parameters(), 0.01))
    checkpointer = d2dist.Checkpointer(model, folder, trainer=trainer)
    sampler = samplers.TrainingSampler(len(RECORDS), seed=1)
    stock = build_detection_train_loader(RECORDS, sampler=sampler, num_workers=2, **options)

    def evaluate():
        return {"score": SCORES.get(trainer.iter, 2.0)}

    usual = {"max_iter": 12, "eval_period": 3, "period": 4, "writers": []}
    groups = [
        d2dist.training_hooks(checkpointer, evaluate, **usual),
        [hooks.BestCheckpointer(3, checkpointer, "score"), seen],
        [hooks.PreciseBN(3, model, stock, 2), Drawing()],
    ]
    trainer.register_hooks([*itertools.chain(*(groups[n] for n in order)), stop_at(stop)])
    checkpointer.resume_or_load("")
    trainer.train(checkpointer.start_iter, 12)
    assert seen.scores == [0, 0, 1, 1, 1, 9, 9, 9, 3, 3, 3, 3]


class Trainer(d2dist.DefaultTrainer):
    @classmethod
    def build_model(cls, cfg):
        return Model()

    @classmethod
    def build_train_loader(cls, cfg):
        return super().build_train_loader(cfg, dataset=RECORDS, mapper=mapper)

    def build_writers(self):
        return []

    def test(self, cfg, model):
        return {"score": SCORES.get(self.iter, 2.0)}


def default_trainer(folder, stop, _):
    cfg = get_cfg()
    cfg.merge_from_list(["OUTPUT_DIR", folder, "DATALOADER.NUM_WORKERS", 2, "SEED", 0])
    cfg.SOLVER.update(MAX_ITER=12, STEPS=(), WARMUP_ITERS=0, IMS_PER_BATCH=4)
    cfg.TEST.EVAL_PERIOD, cfg.TEST.PRECISE_BN.ENABLED, cfg.TEST.PRECISE_BN.NUM_ITER = 3, True, 2
    trainer = Trainer(cfg)
    best = hooks.BestCheckpointer(3, trainer.checkpointer, "score")
    trainer.register_hooks([best, Drawing(), stop_at(stop)])
    trainer.resume_or_load()
    trainer.train()


@pytest.mark.parametrize(
    ("script", "order"),
    [
        (default_trainer, None),
        (own_script, (1, 0, 2)),
        *(pytest.param(own_script, o, marks=pytest.mark.long) for o in [(0, 1, 2), (2, 1, 0)]),
    ],
)
def test_any_order_and_any_stops_give_the_same_final_and_best_weights(tmp_path, script, order):
    def attempt(_, name, stop):
        seed_all_rng(0)
        try:
            script(str(tmp_path / name), stop, order)
        except SystemExit as stopped:
            return stopped.code

    stops = [("calm", None), ("stopped", 3), ("stopped", 5), ("stopped", 7), ("stopped", None)]
    assert [on_ranks(1, attempt, *each) for each in stops] == [[None], [75], [75], [75], [None]]
    for name in ("model_final.pth", "model_best.pth"):
        calm, stopped = (torch.load(tmp_path / each / name) for each in ("calm", "stopped"))
        torch.testing.assert_close(stopped["model"], calm["model"], rtol=0, atol=0)
    at_best = torch.load(tmp_path / "stopped" / "model_0000005.pth")
    torch.testing.assert_close(stopped["model"], at_best["model"], rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_model_can_be_copied_and_pickled_while_it_trains(tmp_path, ranks):
    def copies(trainer):
        for twin in (copy.deepcopy(trainer.model), pickle.loads(pickle.dumps(trainer.model))):
            with torch.no_grad():
                assert twin([{"value": 1.0}, {"value": 2.0}])["loss"].isfinite()
        assert b"d2dist" not in pickle.dumps(trainer.model)

    def check(_):
        model = d2dist.create_ddp_model(Model(), broadcast_buffers=False)
        data = itertools.repeat([{"value": 1.0}, {"value": 3.0}])
        trainer = d2dist.Trainer(model, data, torch.optim.SGD(model.parameters(), 0.1))
        checkpointer = d2dist.Checkpointer(model, str(tmp_path), trainer=trainer)
        own = d2dist.training_hooks(
            checkpointer, dict, max_iter=2, eval_period=0, period=9, writers=[]
        )
        trainer.register_hooks([*own, CallbackHook(after_step=copies)])
        trainer.train(0, 2)

    on_ranks(ranks, check)


def test_a_validation_loss_is_a_mean_over_images_and_leaves_no_trace():
    class Counting(Model):
        def forward(self, batch):
            super().forward(batch)
            comm.all_gather(None)  # as DETR's loss does
            self.net[1].running_mean += 1
            self.cached = batch
            self.tally["calls"] += 1
            self.helper.seen.append(1)
            self.centre += 1
            return {"a": torch.tensor([d["value"] for d in batch]).mean(), "b": torch.ones(())}

    def check(rank):
        model = Counting()
        model.tally, model.helper = {"calls": 0}, types.SimpleNamespace(seen=[])
        model.centre = torch.nn.Parameter(torch.zeros(()), requires_grad=False)
        before = (
            pickle.dumps(model.state_dict()["net.1.running_mean"].tolist()),
            torch.get_rng_state(),
        )
        values = [[[1.0, 2.0], [3.0]], [[10.0]], []][rank]
        losses = mean_losses(model, [[{"value": v} for v in each] for each in values], 0)
        assert (model.calls, hasattr(model, "cached"), model.net[1].training) == (0, False, True)
        assert pickle.dumps(model.net[1].running_mean.tolist()) == before[0]
        assert (model.tally, model.helper.seen, model.centre) == ({"calls": 0}, [], 0)
        assert torch.equal(torch.get_rng_state(), before[1])
        return losses

    assert on_ranks(3, check) == [{"val_loss": 5, "val_loss/a": 4, "val_loss/b": 1}] * 3
