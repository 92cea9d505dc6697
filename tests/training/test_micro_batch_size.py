"""What `auto` chooses, and what a resume keeps of it."""

import itertools
import json
import logging

import pytest
import torch
from detectron2.data.samplers import TrainingSampler
from detectron2.layers import FrozenBatchNorm2d
from torch import nn

from d2dist import Trainer
from d2dist.training.micro_batch_size import choose_for
from tests.training.micro_models import RECORDS, Mapper, Model, ids, loader

COCO = Mapper(tuple(range(480, 801, 32)))


def auto(ranks, total, on_gpu=False, model=None, mapper=COCO, **options):
    data = loader(total, mapper, rank=0, world_size=ranks, **options)
    return choose_for(None, model or Model(), data, on_gpu)


@pytest.mark.parametrize(
    ("ranks", "total", "on_cpu", "on_gpu"),
    [(8, 16, 1, None), (4, 16, 1, 2), (3, 16, 1, 2), (1, 16, 2, 2), (16, 16, None, None)],
)
def test_a_gpu_keeps_two_images_of_cocos_size_in_a_pass(ranks, total, on_cpu, on_gpu):
    assert auto(ranks, total).size in (on_cpu, on_cpu and 1)
    assert auto(ranks, total, True).size == on_gpu


def test_small_images_are_split_on_a_gpu_only_if_the_ranks_need_it():
    assert auto(2, 16, True, mapper=Mapper()).size is None
    assert auto(3, 16, True, mapper=Mapper()).size == 4


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": Model(norm=nn.BatchNorm2d(2))}, "batch statistics, in norm"),
        ({"model": Model(norm=nn.SyncBatchNorm(2))}, "batch statistics"),
        ({"model": Model(norm=nn.BatchNorm2d(2, track_running_stats=False).eval())}, "statistics"),
        ({"square_size": 1344}, "gain next to nothing"),
        ({"window_steps": 8}, "window"),
        ({"group_by": "length", "length": "width"}, "window"),
        ({"collate_fn": list}, "collate_fn"),
        ({"on_gpu": True, "mapper": lambda record: record}, "pixels are not known"),
    ],
)
def test_what_is_not_split(options, reason):
    choice = auto(2, 16, **options)
    assert choice.size is None
    assert reason in choice.reason


@pytest.mark.parametrize(
    "options",
    [
        {"model": Model(norm=FrozenBatchNorm2d(2))},
        {"model": Model(norm=nn.BatchNorm2d(2).eval())},
        {"group_by": "length", "length": lambda record: 1 + record["id"], "window_steps": 1},
        {"sampler": range(240)},
    ],
    ids=["FrozenBN", "BN in eval mode", "lengths", "own sampler"],
)
def test_what_is_split(options):
    assert auto(2, 16, **options).size in (1, 2)


def test_the_seed_has_no_say():
    assert len({auto(4, 16, True, seed=seed) for seed in range(3)}) == 1


def test_unsplit_steps_that_pad_more_than_stocks_get_a_warning(caplog):
    auto(8, 16, True)
    assert not caplog.text
    auto(3, 24, model=Model(norm=nn.BatchNorm2d(2)), mapper=Mapper((800,)))
    choose_for(16, Model(), loader(16, COCO), on_gpu=True)
    assert caplog.text.count("and stock's have") == 2


def test_batch_statistics_are_split_only_on_request(caplog):
    caplog.set_level(logging.INFO, "d2dist")
    with pytest.raises(ValueError, match=r"batch statistics.* such as 18, .* one of 4, 2, 1"):
        steps(3, 16, norm=True)
    assert steps(3, 16, norm=True, size=2)[1]["split"]["size"] == 2
    assert "as 3 micro-batches of 2 images (as given)" in caplog.text


def steps(ranks, total=12, *, size="auto", norm=False, state=None, count=6, **options):
    """The images of each step, and the loader's state after them. The ranks take turns."""
    found = [[] for _ in range(count)]
    for rank in range(ranks):
        model = Model(norm=nn.BatchNorm2d(2).double() if norm else None)
        data = loader(total, rank=rank, world_size=ranks, **options)
        trainer = Trainer(
            model, data, torch.optim.SGD(model.parameters(), 0), micro_batch_size=size
        )
        if state:
            data.load_state_dict(state)
        for step in found:
            trainer.train(0, 1)
            step += {each["id"] for batch in model.seen for each in batch}
            model.seen.clear()
    return list(map(sorted, found)), json.loads(json.dumps(data.state_dict()))


def test_a_step_is_the_plain_draw_unless_it_is_unsplit_on_one_or_two_ranks():
    plain = steps(1, norm=True, window_steps=1)[0]
    for ranks, options in [(1, {}), (2, {}), (5, {}), (3, {"norm": True}), (2, {"size": 6})]:
        assert steps(ranks, **options)[0] == plain
    assert steps(2, norm=True, aspect_ratio_grouping=False)[0] == plain
    for ranks in (1, 2):
        assert steps(ranks, norm=True)[0] != plain
        batches = itertools.islice(loader(rank=0, world_size=ranks), 19)
        assert all(len({d["height"] > d["width"] for d in batch}) == 1 for batch in batches)


def test_a_sampler_that_does_not_shuffle_keeps_its_steps():
    data = loader(sampler=TrainingSampler(len(RECORDS), shuffle=False))
    assert ids(list(itertools.islice(data, 2))[1]) == list(range(12, 24))


@pytest.mark.parametrize("norm", [False, True], ids=["plain", "oriented"])
@pytest.mark.parametrize(("ranks", "size"), [(1, "auto"), (2, "auto"), (3, "auto"), (5, 1)])
def test_a_resume_on_any_ranks_has_the_same_steps(norm, ranks, size):
    _, state = steps(2, norm=norm, count=2)
    assert steps(ranks, norm=norm, size=size, state=state, count=4)[0] == steps(2, norm=norm)[0][2:]


def test_a_resume_on_as_many_ranks_keeps_the_size_unless_one_is_given():
    _, state = steps(2, size=3, count=1)
    sizes = [
        steps(ranks, size=size, state=state, count=1)[1]["split"]["size"]
        for ranks, size in [(2, "auto"), (2, 2), (4, "auto")]
    ]
    assert sizes == [3, 2, 1]
    (data := loader(rank=0, world_size=2)).load_state_dict(state)
    assert data.state_dict() == state  # for a stop before the first step


def test_a_window_is_kept_on_resume_and_warned_of(caplog):
    expected, _ = steps(2, window_steps=4)
    assert "can cost several points of AP" in caplog.text
    _, state = steps(2, window_steps=4, count=2)
    assert steps(2, state=state, count=4)[0] == expected[2:]


@pytest.mark.parametrize("size", [0, 1.5, "two", True, None])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="must be auto or an integer"):
        steps(1, size=size)
