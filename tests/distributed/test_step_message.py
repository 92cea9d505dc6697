"""What d2dist's hooks and loaders send in a step."""

import itertools
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from detectron2.engine import HookBase, SimpleTrainer
from detectron2.utils import comm
from torch.utils.data import IterableDataset, get_worker_info

import d2dist
from d2dist.distributed import world
from d2dist.distributed.step_message import exchange
from tests.support import on_ranks

STEPS = 6


class Model(torch.nn.Linear):
    size_divisibility = 1

    def forward(self, batch):
        return {"loss": self.bias.sum()}


def sample(edge):
    return {"image": torch.zeros(3, edge, edge), "height": edge, "width": edge}


class Stream(IterableDataset):
    def __iter__(self):
        worker, rank = get_worker_info().id, comm.get_rank()
        return ({**sample(1 + rank), "id": (rank, worker, n)} for n in itertools.count())


@pytest.mark.parametrize("stream", [False, True])
def test_a_step_is_one_message_on_a_group_of_its_own(tmp_path, monkeypatch, stream):
    def check(rank):
        sent, per_step = [], []

        def noting(real):
            return lambda *args, **options: (
                sent.append(options.get("group", args[-1])) or real(*args, **options)
            )

        class Count(HookBase):
            def after_step(self):
                per_step.append(sent.count(world.own_group()))
                assert set(sent) == {world.own_group()}
                sent.clear()

        data = itertools.repeat([sample(1 + rank)])
        if stream:
            data = d2dist.build_train_loader(
                Stream(), mapper=None, total_batch_size=2, num_workers=2
            )
        model = Model(1, 1)
        trainer = SimpleTrainer(model, data, torch.optim.SGD(model.parameters(), 0.1))
        monkeypatch.setattr(trainer, "_write_metrics", lambda *_: None)  # stock's own gather
        checkpointer = d2dist.Checkpointer(model, str(tmp_path), trainer=trainer)
        options = {
            "max_iter": STEPS,
            "eval_period": 0,
            "log_period": 2,
            "period": 99,
            "writers": [],
        }
        trainer.register_hooks([*d2dist.training_hooks(checkpointer, dict, **options), Count()])
        checkpointer.resume_or_load("")
        for name in (
            "all_reduce",
            "all_gather",
            "gather",
            "broadcast",
            "all_to_all_single",
            "isend",
        ):
            monkeypatch.setattr(dist, name, noting(getattr(dist, name)))
        trainer.train(0, STEPS)
        assert world.own_group() not in (dist.group.WORLD, comm._get_global_gloo_group())
        return per_step[1:-1], trainer.storage.latest().get("useful_share", [None])[0]

    # A stream sends one of its own. Rank 0 has 1 pixel a step, and waits for the 4 of rank 1.
    assert on_ranks(2, check) == [([1 + stream] * (STEPS - 2), share) for share in (5 / 8, None)]


@pytest.mark.smoke
@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 10])
def test_every_rank_gets_every_message(ranks, monkeypatch):
    monkeypatch.setattr("d2dist.distributed.step_message._FAN_OUT", 3)  # for a deeper tree

    def check(rank):
        found = [exchange({"third": rank / 3}, rank=rank, step=n - 2**62) for n in range(3)]
        return [{name: each.tolist() for name, each in one.items()} for one in found]

    by_rank = {"rank": [*range(ranks)], "third": [rank / 3 for rank in range(ranks)]}
    expected = [{**by_rank, "step": [n - 2**62] * ranks} for n in range(3)]
    assert on_ranks(ranks, check) == [expected] * ranks


def test_workers_are_forked_on_every_python():
    d2dist.build_train_loader([sample(4)] * 2, mapper=None, total_batch_size=1, num_workers=2)
    assert multiprocessing.get_start_method() == "fork"
