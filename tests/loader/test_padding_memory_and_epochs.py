"""The planned loader pads no more than stock's, holds no more images, and counts epochs alike."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import time
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import build_detection_train_loader, samplers
from detectron2.utils import comm

from d2dist import build_train_loader
from d2dist.batching.cost import Padding, useful_share
from d2dist.loader.unplanned import steps_per_epoch_of
from tests.support import on_ranks, wait_until
from tests.training.micro_models import RECORDS, SIZES, Mapper, ids, loader

SHUFFLED = np.random.default_rng(0).permutation(SIZES * 100 + [(500, 500)] * 80).tolist()
MANY = [{"id": n, "height": h, "width": w} for n, (h, w) in enumerate(SHUFFLED)]
SAMPLERS = {
    "none": lambda: None,
    "ordered": lambda: samplers.TrainingSampler(len(MANY), shuffle=False),
    "repeat": lambda: samplers.RepeatFactorTrainingSampler(1 + torch.arange(len(MANY)) % 2, seed=0),
    "own": lambda: torch.utils.data.DistributedSampler(MANY),
}


@pytest.mark.parametrize(
    ("edges", "ranks", "size", "sampler", "given"),
    [
        ((24,), 4, 2, "none", False),
        ((24,), 3, 8, "repeat", False),
        ((24,), 1, 8, "none", True),
        ((20, 24), 2, 4, "own", False),
        ((20, 24), 4, 4, "ordered", True),
    ],
)
@pytest.mark.long
def test_an_unsplit_step_pads_no_more_than_stocks(edges, ranks, size, sampler, given):
    def shapes(_):
        np.random.seed(comm.get_rank())
        found = []
        for build in (build_detection_train_loader, build_train_loader):
            options = {"sampler": SAMPLERS[sampler](), "total_batch_size": ranks * size}
            if build is build_train_loader:
                data = build(MANY, mapper=Mapper(edges), size_divisibility=1, seed=0, **options)
                data.split_into(size if given else None)
            else:
                data = build(MANY, mapper=Mapper(edges), **options)
            batches = itertools.islice(data, len(MANY) // (ranks * size) - 2)
            found.append([[each["image"].shape[1:] for each in batch] for batch in batches])
        return found

    both = np.array(on_ranks(ranks, shapes)).transpose(1, 2, 0, 3, 4)
    stock, ours = (useful_share(each, Padding(1)) for each in both)
    assert ours > stock - 0.01


class Counting(Mapper):
    def __init__(self):
        super().__init__()
        self.calls = multiprocessing.Value("i")

    def __call__(self, record):
        with self.calls.get_lock():
            self.calls.value += 1
        return super().__call__(record)


@pytest.mark.parametrize("collate_fn", [None, list])
def test_each_worker_loads_two_images_ahead_however_large_a_step_is(collate_fn):
    with loader(24, mapper := Counting(), num_workers=3, collate_fn=collate_fn) as data:
        data.split_into(2)
        next(batches := iter(data))
        wait_until(lambda: mapper.calls.value >= 24 + 6)
        time.sleep(0.2)
        assert (mapper.calls.value, batches.next_step) == (24 + 6, 1)


def test_a_step_is_let_go_before_the_next_is_loaded():
    def collate(samples):
        alive.append(sum(each() is not None for each in images))
        images.append(weakref.ref(samples[0]["image"]))

    images, alive = [], []
    with loader(4, num_workers=2, collate_fn=lambda batch: collate(batch) or batch) as data:
        batches = iter(data)
        for _ in range(3):
            next(batches)
    assert alive == [0, 0, 0]


def test_a_collate_fn_draws_the_same_in_any_process():
    def draws(**options):
        data = loader(4, collate_fn=lambda batch: (ids(batch), np.random.rand()), **options)
        return list(itertools.islice(data, 5))

    before = np.random.get_state()[1].copy()
    assert draws(num_workers=2) == draws(num_workers=0)
    assert (np.random.get_state()[1] == before).all()


def children():
    found = set()
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            found |= {path.parent.name} if f"PPid:\t{os.getpid()}\n" in path.read_text() else set()
    return found


def test_a_fork_plans_and_the_rank_takes_over_if_it_dies():
    planned = partial(build_train_loader, RECORDS, mapper=None, total_batch_size=4, seed=0)

    def check(_):
        expected, before = [own.indices.tolist() for own in take(planned().plan(), 99)], children()
        with planned() as data:
            found = take(batches := iter(data), 2)
            (planner,) = children() - before
            os.kill(int(planner), signal.SIGKILL)
            found += take(batches, 97)
        assert [[[each["id"] for each in batch]] for batch in found] == expected
        with planned() as data:
            next(batches := iter(data))
        assert children() == before

    on_ranks(1, check)


def take(items, count):
    return list(itertools.islice(items, count))


@pytest.mark.parametrize("build", [build_train_loader, build_detection_train_loader])
@pytest.mark.parametrize(
    ("sampler", "steps"),
    [
        (lambda: None, 40),
        (lambda: torch.utils.data.WeightedRandomSampler([1.0] * 240, 720), 120),
        (lambda: samplers.RepeatFactorTrainingSampler(torch.tensor([2.0, 4.0] * 120)), 120),
        (lambda: type("Own", (samplers.TrainingSampler,), {})(60), 10),
        (lambda: samplers.RandomSubsetTrainingSampler(240, 0.5), 20),
    ],
)
def test_an_epoch_is_the_samplers_pass(build, sampler, steps):
    data = build(RECORDS, mapper=None, sampler=sampler(), total_batch_size=6)
    assert (getattr(data, "steps_per_epoch", None) or steps_per_epoch_of(data)) == steps
