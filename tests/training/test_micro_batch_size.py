"""What `auto` chooses, and what a resume keeps of it."""

import itertools
import json
import logging
from functools import partial

import pytest
import torch
from detectron2.data.samplers import TrainingSampler
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import GeneralizedRCNN, StandardROIHeads
from torch import nn

from d2dist import Trainer
from d2dist.training.micro_batch_size import choose_for
from tests.speedups.detectors import detector
from tests.training.micro_models import RECORDS, Mapper, Model, ids, loader, segmentor

COCO = Mapper(tuple(range(480, 801, 32)))


@pytest.fixture(autouse=True)
def _a_quick_estimate(monkeypatch):
    monkeypatch.setattr("d2dist.batching.estimate._DRAWS", 512)


@pytest.fixture
def _passes_cost_nothing(monkeypatch):
    """So that the tiny images of `steps` are split."""
    monkeypatch.setattr("d2dist.batching.auto._PASS_PIXELS", 0)


def auto(ranks, total, on_gpu=False, model=None, mapper=COCO, **options):
    data = loader(total, mapper, rank=0, world_size=ranks, **options)
    return choose_for(None, model or segmentor(), data, on_gpu)


@pytest.mark.parametrize(
    ("ranks", "total", "on_cpu", "on_gpu"),
    [(8, 16, 1, None), (4, 16, 1, None), (3, 16, 1, 4), (1, 16, 2, None), (16, 16, None, None)],
)
def test_without_a_trial_a_gpu_splits_only_where_it_must(ranks, total, on_cpu, on_gpu):
    assert auto(ranks, total).size in (on_cpu, on_cpu and 1)
    assert auto(ranks, total, True).size == on_gpu


@pytest.mark.parametrize(
    ("edges", "size"), [((48, 64, 80), None), ((96, 128, 160), None), ((240, 320, 400), 1)]
)
def test_the_cpu_splits_only_if_that_saves_more_than_its_passes_cost(edges, size):
    assert auto(2, 8, mapper=Mapper(edges), size_divisibility=32).size == size


@pytest.mark.parametrize(
    ("too_large", "model", "size"),
    [(8, segmentor, 4), (2, segmentor, 1), (16, segmentor, None), (8, Model, None)],
)
def test_auto_stays_below_a_size_that_has_run_out_of_memory(too_large, model, size):
    (data := loader(16, rank=0, world_size=2)).too_large = too_large
    assert choose_for(None, model(), data, on_gpu=True).size == size
    assert choose_for(8, model(), data, on_gpu=True).size == 8


def with_own(part, kind):
    owner = (model := detector()).get_submodule(part)
    owner.__class__ = type("Own", (kind,), {"__module__": __name__})
    return model


def with_own_forward():
    head = (model := detector()).roi_heads.box_head
    head.forward = partial(head.forward)
    return model


@pytest.mark.parametrize(
    ("build", "part"),
    [
        (Model, "Model"),
        (partial(with_own, "", GeneralizedRCNN), "Own"),
        (partial(with_own, "roi_heads", StandardROIHeads), "roi_heads"),
        (with_own_forward, "roi_heads.box_head"),
    ],
)
def test_a_model_of_ones_own_is_split_only_if_it_must_be(build, part):
    choice = auto(2, 16, model=build())
    assert (choice.size, choice.is_open) == (None, False)
    assert f"{part} is not detectron2's own" in choice.reason
    assert "d2dist.step.micro_batch_size=1 would split" in choice.reason
    assert auto(3, 16, model=build())[::2] == (4, False)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": segmentor(norm=nn.BatchNorm2d(2))}, "batch statistics, in backbone.norm"),
        ({"model": segmentor(norm=nn.SyncBatchNorm(2))}, "batch statistics"),
        (
            {"model": segmentor(norm=nn.BatchNorm2d(2, track_running_stats=False).eval())},
            "statistics",
        ),
        ({"square_size": 1344}, "gain next to nothing"),
        ({"window_steps": 8}, "window"),
        ({"group_by": "length", "length": "width"}, "window"),
        ({"collate_fn": list}, "collate_fn"),
        ({"on_gpu": True}, "only a trial"),
    ],
)
def test_what_is_not_split(options, reason):
    choice = auto(2, 16, **options)
    assert choice.size is None
    assert reason in choice.reason


@pytest.mark.parametrize(
    "options",
    [
        {"model": segmentor(norm=FrozenBatchNorm2d(2))},
        {"model": segmentor(norm=nn.BatchNorm2d(2).eval())},
        {"group_by": "length", "length": lambda record: 1 + record["id"], "window_steps": 1},
        {"sampler": range(240)},
        {"model": detector()},
        {"model": detector("retinanet")},
    ],
    ids=["FrozenBN", "BN in eval mode", "lengths", "own sampler", "Mask R-CNN", "RetinaNet"],
)
def test_what_is_split(options):
    assert auto(2, 16, **options).size in (1, 2)


def test_the_seed_has_no_say():
    assert len({auto(4, 16, seed=seed) for seed in range(3)}) == 1


def test_batch_statistics_are_split_only_on_request(caplog):
    caplog.set_level(logging.INFO, "d2dist")
    with pytest.raises(ValueError, match=r"batch statistics.* such as 18, .* one of 4, 2, 1"):
        steps(3, 16, norm=True)
    assert steps(3, 16, norm=True, size=2)[1]["split"]["size"] == 2
    assert "as 3 micro-batches of 2 images (as given)" in caplog.text


def steps(ranks, total=12, *, size="auto", norm=False, state=None, count=6, kind=None, **options):
    """The images of each step, and the loader's state after them. The ranks take turns."""
    found = [[] for _ in range(count)]
    for rank in range(ranks):
        model, seen = (kind or segmentor)(norm=nn.BatchNorm2d(2).double() if norm else None), []
        model.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.extend(inputs[0]))
        data = loader(total, rank=rank, world_size=ranks, **options)
        trainer = Trainer(
            model, data, torch.optim.SGD(model.parameters(), 0), micro_batch_size=size
        )
        if state:
            data.load_state_dict(state)
        for step in found:
            trainer.train(0, 1)
            step += {each["id"] for each in seen}
            seen.clear()
    return list(map(sorted, found)), json.loads(json.dumps(data.state_dict()))


@pytest.mark.long
@pytest.mark.usefixtures("_passes_cost_nothing")
def test_a_step_is_the_plain_draw_unless_it_is_unsplit_and_would_pad_more():
    plain = steps(1, norm=True, window_steps=1)[0]
    for ranks, options in [(1, {}), (2, {}), (5, {}), (2, {"size": 3}), (12, {})]:
        assert steps(ranks, **options)[0] == plain
    assert steps(2, norm=True, aspect_ratio_grouping=False)[0] == plain
    assert steps(2, size=6) == steps(2, norm=True)
    for ranks in (1, 2):
        assert steps(ranks, norm=True)[0] != plain
        batches = itertools.islice(loader(rank=0, world_size=ranks), 19)
        assert all(len({d["height"] > d["width"] for d in batch}) == 1 for batch in batches)


def test_a_sampler_that_does_not_shuffle_keeps_its_steps():
    data = loader(sampler=TrainingSampler(len(RECORDS), shuffle=False), aspect_ratio_grouping=False)
    assert ids(list(itertools.islice(data, 2))[1]) == list(range(12, 24))


@pytest.mark.parametrize("norm", [False, True], ids=["plain", "oriented"])
@pytest.mark.parametrize(("ranks", "size"), [(1, "auto"), (2, "auto"), (3, "auto"), (5, 1)])
@pytest.mark.long
@pytest.mark.usefixtures("_passes_cost_nothing")
def test_a_resume_on_any_ranks_has_the_same_steps(norm, ranks, size):
    _, state = steps(2, norm=norm, count=2)
    assert steps(ranks, norm=norm, size=size, state=state, count=4)[0] == steps(2, norm=norm)[0][2:]


@pytest.mark.usefixtures("_passes_cost_nothing")
def test_a_resume_keeps_the_size_unless_one_is_given_or_the_ranks_cannot_share_it():
    _, state = steps(2, size=3, count=1)
    sizes = [
        steps(ranks, size=size, state=state, count=1)[1]["split"]["size"]
        for ranks, size in [(2, "auto"), (2, 2), (4, "auto"), (3, "auto")]
    ]
    assert sizes == [3, 2, 3, 1]
    assert steps(1, state=state, count=1, kind=Model)[1]["split"]["size"] == 3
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
