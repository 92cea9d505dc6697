"""The losses travel in the step's message, and are logged as stock logs them."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from detectron2.engine import CallbackHook, SimpleTrainer
from detectron2.utils import comm

import d2dist
from d2dist.hooks.stalls import StallWatch
from tests import simulated_gpu
from tests.support import on_ranks

STEPS = 5


class Model(torch.nn.Linear):
    """`names(step)` gives the names of its losses."""

    def __init__(self, names):
        torch.manual_seed(0)
        super().__init__(1, 1)
        self.names = names

    def forward(self, step):
        output = super().forward(self.bias.new_tensor([math.sin(step + comm.get_rank())])).sum()
        return {name: (output - n).square() / 3 for n, name in enumerate(self.names(step))}


def train(kind, folder, names=lambda _: ["loss_b", "loss_a"], hooks=(), prepare=id, device="cpu"):
    """Returns what was logged. Only d2dist's trainers get its hooks."""
    model = Model(names).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = kind(d2dist.create_ddp_model(model, fixed_buckets=False), range(99), optimizer)
    if isinstance(trainer, d2dist.Trainer):
        checkpointer = d2dist.Checkpointer(model, str(folder), trainer=trainer)
        periods = {"max_iter": STEPS, "eval_period": 0, "period": 99}
        trainer.register_hooks(d2dist.training_hooks(checkpointer, dict, writers=[], **periods))
    trainer.register_hooks(hooks)
    prepare(trainer)
    trainer.train(0, STEPS)
    histories = trainer.storage.histories().items()
    return {name: len(h.values()) if "time" in name else h.values() for name, h in histories}


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        (1, lambda _: ["loss_b", "loss_a"]),
        (2, lambda _: ["only"]),
        (2, lambda step: ["loss_b", "data", f"loss_{step % 3}"][: 3 - (step == 3)]),
        (2, lambda _: ["loss_b", "loss_a", "extra"][: 2 + comm.get_rank()]),
        pytest.param(9, lambda _: ["loss_b", "loss_a"], marks=pytest.mark.long),
    ],
    ids=["one rank", "one loss", "names that change", "a loss of one rank", "many ranks"],
)
def test_the_values_are_stocks(tmp_path, ranks, names):
    def both(_):
        return [train(kind, tmp_path, names) for kind in (SimpleTrainer, d2dist.Trainer)]

    found = on_ranks(ranks, both)
    assert len(found[0][0]["total_loss"]) == STEPS
    for stock, ours in found:
        assert ours == stock


@pytest.mark.skipif(bool(simulated_gpu.WHY_UNAVAILABLE), reason=str(simulated_gpu.WHY_UNAVAILABLE))
def test_so_they_are_on_the_simulated_gpu(tmp_path):
    def both(_):
        simulated_gpu.install()
        return [train(kind, tmp_path, device="cuda") for kind in (SimpleTrainer, d2dist.Trainer)]

    stock, ours = on_ranks(2, both)[0]
    assert ours == stock and len(ours["loss_a"]) == STEPS


def test_data_time_is_the_longest_wait(tmp_path, monkeypatch):
    def check(rank):
        def note(trainer):
            seen.append(trainer.storage.latest().get("data_time", [None])[0])

        seen = []
        monkeypatch.setattr(StallWatch, "_whole_wait", lambda *_: [2.0, 7.0, 3.0][rank])
        train(d2dist.Trainer, tmp_path, hooks=[CallbackHook(after_step=note)])
        return seen

    assert on_ranks(3, check)[0] == [7.0] * STEPS


def test_a_hook_can_log_losses_of_its_own_through_the_trainer(tmp_path):
    def log(trainer):
        losses = {"val_a": torch.tensor(1.0), "val_b": torch.tensor(float(comm.get_rank()))}
        trainer._write_metrics(losses, 0.0, prefix="val_")

    def both(_):
        kinds = SimpleTrainer, d2dist.Trainer
        return [train(kind, tmp_path, hooks=[CallbackHook(after_step=log)]) for kind in kinds]

    stock, ours = on_ranks(2, both)[0]
    assert ours == stock and ours["val_total_loss"] == [(1.5, n) for n in range(STEPS)]


def test_the_ranks_meet_once_in_a_step(tmp_path, monkeypatch):
    def count(_):
        def noting(real):
            return lambda *args, **options: (
                calls[-1].append(real.__name__) or real(*args, **options)
            )

        calls = [[]]
        for name in (
            "all_gather",
            "all_gather_object",
            "gather",
            "gather_object",
            "isend",
            "all_reduce",
            "broadcast",
            "barrier",
        ):
            monkeypatch.setattr(dist, name, noting(getattr(dist, name)))
        train(d2dist.Trainer, tmp_path, hooks=[CallbackHook(after_step=lambda _: calls.append([]))])
        return calls[2:STEPS]  # the first step also checks the hooks' state

    assert on_ranks(2, count) == [[["isend"]] * (STEPS - 2)] * 2


def logged_at(trainer):
    return trainer.storage.latest().get("total_loss", [None, None])[1]


@pytest.mark.parametrize("before_evaluation", [False, True])
def test_a_hook_sees_the_losses_of_its_step(tmp_path, before_evaluation):
    def check(_):
        seen = []
        hook = CallbackHook(after_step=lambda trainer: seen.append(logged_at(trainer)))
        hook.before_evaluation = before_evaluation
        train(d2dist.Trainer, tmp_path, hooks=[hook])
        return seen

    assert on_ranks(2, check)[0] == list(range(STEPS))


@pytest.mark.parametrize(
    ("method", "where"),
    [*itertools.product(["_write_metrics", "update", "run_step"], ["class", "rank 0"])],
)
def test_a_trainers_own_code_finds_the_losses_logged(tmp_path, method, where):
    def check(rank):
        def own(trainer, *args, **options):
            getattr(d2dist.Trainer, method)(trainer, *args, **options)
            seen.append(logged_at(trainer))

        def on_rank_0(trainer):
            if where == "rank 0" and rank == 0:
                setattr(trainer, method, own.__get__(trainer))

        seen, kind = [], type("Own", (d2dist.Trainer,), {method: own} if where == "class" else {})
        return seen, train(kind, tmp_path, prepare=on_rank_0), train(SimpleTrainer, tmp_path)

    seen, ours, stock = on_ranks(2, check)[0]
    assert seen == list(range(STEPS)) and ours == stock
