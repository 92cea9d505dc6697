"""What a split step computes."""

import itertools
from functools import partial

import pytest
import torch
from detectron2.engine import SimpleTrainer
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from d2dist import Trainer, UsefulShare, create_ddp_model
from d2dist.training.clipping import clip_gradients
from tests.support import on_ranks
from tests.training.micro_models import Mapper, Model, ids, loader, segmentor

STEPS = 3


def train(model, data, size, *, kind=Trainer, hooks=(), **ddp):
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    clip_gradients(optimizer, 0.7)
    options = {"micro_batch_size": size} if kind is Trainer else {}
    trainer = kind(create_ddp_model(model, **ddp), data, optimizer, **options)
    trainer.register_hooks(hooks)
    trainer.train(0, STEPS)
    logged = trainer.storage.histories()
    return {
        "weights": model.state_dict(),
        "gradients": [each.grad for each in model.parameters()],
        "losses": {k: [v for v, _ in logged[k].values()] for k in logged if "loss" in k},
    }


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("branch", [False, True], ids=["all used", "find_unused_parameters"])
def test_any_ranks_compute_what_stock_does_with_one_micro_batch_on_each(branch):
    def ours(_):
        model = Model(branch=branch, collective=True)
        return train(model, loader(8, num_workers=2), 2, find_unused_parameters=branch), model.seen

    def stock(rank):
        data, model = passes[rank::4], Model(branch=branch)
        return train(model, data, None, kind=SimpleTrainer, find_unused_parameters=branch)

    alone, passes = ours(0)
    assert [len(each) for each in passes] == [2] * 4 * STEPS
    assert not branch or 0 < sum(each[0]["id"] % 4 == 0 for each in passes) < len(passes)
    expected = on_ranks(4, stock)[0]
    assert expected["losses"].keys() == {"loss_a", "loss_b", "total_loss"}
    assert_same(alone, expected)
    for ranks in (2, 3):  # 3 ranks have 4 micro-batches and 2 dummy passes
        (main, _), *others = on_ranks(ranks, ours)
        assert_same(main, expected)
        for other, _ in others:
            assert_same(other["weights"], expected["weights"])


class Branching(Model):
    """It uses its head only for some images, as a mask head does, in a way of its own."""

    def __init__(self, way, collective=False):
        super().__init__(collective=collective)
        self.way, self.head = way, torch.nn.Linear(1, 1).double()
        self.register_buffer("shared", torch.zeros(1))

    def forward(self, batch):
        ones = torch.ones(1, 1, dtype=torch.double, requires_grad=True)
        rare = (
            partial(checkpoint, self.head, use_reentrant=True)
            if "checkp" in self.way
            else self.head
        )
        if any(each["id"] % 2 for each in batch):
            return super().forward(batch) | {"loss_rare": rare(ones).square().sum()}
        if self.way == "no loss at all":
            return dict.fromkeys(["loss_a", "loss_b", "loss_rare"], ones.detach().sum())
        return super().forward(batch) | {"loss_rare": 0 * ones.detach().sum()}


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("way", "collective", "ddp"),
    [
        ("plain", False, {}),
        ("plain", True, {"bucket_cap_mb": 1e-6}),
        ("plain", False, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-6}),
        ("checkpointed", False, {}),
        ("no loss at all", False, {}),
        ("no loss at all", False, {"find_unused_parameters": True}),
    ],
    ids=str,
)
def test_a_branch_that_some_passes_skip_trains_as_on_one_rank(way, collective, ddp):
    def run(_):
        return train(Branching(way, collective), loader(), 1, **ddp)

    main, other = on_ranks(2, run)
    assert_same(main, run(0))
    assert_same(other["weights"], main["weights"])


@pytest.mark.parametrize(
    "ddp", [{"static_graph": True}, {"gradient_as_bucket_view": True}], ids=str
)
def test_other_options_of_ddp(ddp):
    together = on_ranks(2, lambda _: train(Model(), loader(), 2, **ddp))[0]
    assert_same(together, train(Model(), loader(), 2))


def test_gradients_are_reduced_once_a_step():
    def count(_):
        model, calls = DistributedDataParallel(Model()), []
        model.register_comm_hook(
            None, lambda _, bucket: calls.append(1) or allreduce_hook(_, bucket)
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        Trainer(model, loader(), optimizer, micro_batch_size=1).train(0, STEPS)
        return len(calls), len(model.module.seen)

    assert on_ranks(2, count) == [(STEPS, 6 * STEPS)] * 2


def test_a_dummy_pass_counts_as_waste():
    def share(_):
        model, hook = Model(), UsefulShare()
        trainer = Trainer(
            create_ddp_model(model),
            loader(3, lambda record: {**record, "image": torch.ones(1, 4, 4).double()}),
            torch.optim.SGD(model.parameters(), 0.1),
            micro_batch_size=1,
        )
        trainer.register_hooks([hook])
        trainer.train(0, STEPS)
        return trainer.storage.latest().get("useful_share")

    assert on_ranks(2, share)[0][0] == 3 / 4


def test_an_image_without_labels_may_have_a_pass_to_itself():
    class Unlabelled(Mapper):
        def __call__(self, record):
            sample = super().__call__(record)
            sample["sem_seg"][:] = 255 * (record["id"] % 2)
            return sample

    found = train(segmentor(), loader(mapper=Unlabelled()), "auto")
    assert all(0 < loss < 1 for loss in found["losses"]["total_loss"])
    assert all(each.isfinite().all() for each in found["weights"].values())


def test_a_model_may_use_its_inputs_up():
    class Consuming(Model):
        def forward(self, batch):
            return super().forward([{"image": each.pop("image")} for each in batch])

    together = on_ranks(2, lambda _: train(Consuming(), loader(6), 2))[0]
    assert_same(together, train(Model(), loader(6), 2))


def test_a_forward_pass_may_make_and_zero_gradients():
    class Challenging(Model):
        def forward(self, batch):
            self.zero_grad()
            super().forward(batch)["loss_a"].backward()
            return super().forward(batch)

    assert_same(train(Challenging(), loader(), 3), train(Model(), loader(), 3))


def test_a_collate_fn_gets_each_micro_batch():
    class Unpacking(Model):
        def forward(self, batch):
            return super().forward(batch["samples"])

    def collated(_):
        return train(Unpacking(), loader(6, collate_fn=lambda batch: {"samples": batch}), 2)

    assert_same(on_ranks(2, collated)[0], train(Model(), loader(6), 2))


def test_any_other_loaders_batches_are_split_if_a_size_is_given():
    batches = list(itertools.islice(loader(window_steps=1), STEPS))
    shuffled = [[batch[n * 5 % 12] for n in range(12)] for batch in batches]
    assert_same(train(Model(), shuffled, 1), train(Model(), loader(), 1))
    train(model := Model(), shuffled, "auto")
    assert list(map(ids, model.seen)) == list(map(ids, batches))


@pytest.mark.parametrize(
    ("lengths", "message"), [((4, 4), "3 does not divide .* work: 4, 2, 1"), ((3, 6), "one length")]
)
def test_batches_that_cannot_be_split_are_refused(lengths, message):
    samples = next(iter(loader()))

    def check(_):
        with pytest.raises(ValueError, match=message):
            train(Model(), [samples[:length] for length in lengths], 3)

    on_ranks(2, check)
    with pytest.raises(ValueError, match="lists of samples, but this loader gives a dict"):
        train(Model(), [{"samples": samples}], 3)


def test_a_stock_trainer_gets_one_flat_list_a_step():
    def seen(_):
        train(model := Model(), loader(), None, kind=SimpleTrainer)
        with pytest.raises(ValueError, match="9 is not divisible by the 2 ranks"):
            train(Model(), loader(9), None, kind=SimpleTrainer)
        return [(type(batch), len(batch)) for batch in model.seen]

    assert on_ranks(2, seen) == [[(list, 6)] * STEPS] * 2


def test_a_sampler_of_ones_own_keeps_each_ranks_images():
    def seen(rank):
        train(model := Model(), loader(8, sampler=range(rank, 240, 2)), 2)
        return ids(model.seen[0] + model.seen[1])

    assert on_ranks(2, seen) == [[0, 2, 4, 6], [1, 3, 5, 7]]
