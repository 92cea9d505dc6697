"""Whatever the stock loader serves, d2dist's serves too."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, build_detection_train_loader, samplers
from detectron2.data.detection_utils import read_image
from detectron2.utils import comm
from PIL import Image

import d2dist
from d2dist import build_train_loader
from d2dist.training.micro_batch_size import reason_not_to_split
from tests.loader.batches import take
from tests.loader.mappers import Custom, Zoom, resize, stock
from tests.support import on_ranks

SIZE, BATCH = 24, 6


class Wrapped(torch.utils.data.Dataset):
    def __init__(self, records, load=lambda record: record):
        self.records, self.load = records, load

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.load(self.records[index])


class Strided(torch.utils.data.Sampler):
    def __init__(self):
        self.own = slice(comm.get_rank(), None, comm.get_world_size())

    def __iter__(self):
        return itertools.cycle(random.Random(0).sample(range(SIZE), SIZE)[self.own])


def load_any(record):
    name = record["file_name"]
    if name.endswith(".npy"):
        image = np.load(name)
    else:
        image = np.zeros((20, 30, 3)) if name.startswith("key") else read_image(name, "RGB")
    height, width = image.shape[:2]
    return {**record, "image": torch.zeros(3, height, width), "height": height, "width": width}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for number in range(SIZE):  # all wide, so that stock's buckets hold nothing back
        Image.new("RGB", (30 + number, 20)).save(folder / f"{number}.png")
        np.save(folder / f"{number}.npy", np.zeros((20, 30 + number, 7)))
    return folder


FILES = {
    "png": lambda folder, n: {"file_name": f"{folder}/{n}.png", "height": 20, "width": 30 + n},
    "png, no size": lambda folder, n: {"file_name": f"{folder}/{n}.png"},
    "npy": lambda folder, n: {"file_name": f"{folder}/{n}.npy", "height": 20, "width": 30 + n},
    "npy, no size": lambda folder, n: {"file_name": f"{folder}/{n}.npy"},
    "one npy": lambda folder, n: {"file_name": f"{folder}/{n}.{'png' if n else 'npy'}"},
    "keys": lambda _, n: {"file_name": f"key{n}", "height": 20, "width": 30},
    "placeholders": lambda _, n: {"file_name": f"key{n}", "height": -1, "width": 0},
}
DATASETS = {
    "list": list,
    "tuple": tuple,
    "Dataset": Wrapped,
    "joined": lambda records: Wrapped(records[:9]) + Wrapped(records[9:]),
    "loading": lambda records: Wrapped(records, load_any),
    "random": lambda records: Wrapped(records, lambda r: {**r, "width": random.randint(30, 99)}),
}
MAPPERS = {
    "none": lambda: None,
    "function": lambda: load_any,
    "stock": lambda: stock(resize(10, 14)),
    "own generator": lambda: stock(Zoom(), resize(10)),
    "own class": lambda: Custom(lambda m: m.held, held=[resize(10, 14)]),
}
SAMPLERS = {
    "none": lambda: None,
    "ordered": lambda: samplers.TrainingSampler(SIZE, shuffle=False),
    "repeat": lambda: samplers.RepeatFactorTrainingSampler(1 + (torch.arange(SIZE) < 12).float()),
    "subset": lambda: samplers.RandomSubsetTrainingSampler(SIZE, 0.5, seed_subset=1),
    "own": Strided,
}
STEPS = {"repeat": 6, "subset": 2}


@pytest.mark.parametrize(
    "seed", [n if n < 8 else pytest.param(n, marks=pytest.mark.long) for n in range(40)]
)
def test_an_epoch_holds_the_same_samples(files, seed):
    draw = random.Random(seed).choice

    def epoch(build):
        records = [{"image_id": n, **FILES[kind](files, n)} for n in range(SIZE)]
        loader = build(
            DATASETS[dataset](records),
            mapper=MAPPERS[mapper](),
            sampler=SAMPLERS[sampler](),
            total_batch_size=BATCH,
            num_workers=workers,
            aspect_ratio_grouping=orients,
        )
        return [each["image_id"] for batch in take(loader, STEPS.get(sampler, 4)) for each in batch]

    def stock_serves():
        try:
            return epoch(build_detection_train_loader)
        except Exception:
            return None

    while True:
        kind, dataset, mapper, sampler = (draw([*x]) for x in (FILES, DATASETS, MAPPERS, SAMPLERS))
        workers, ranks, orients = 0, draw([1, 2, 3]), draw([True, False])
        if stock_serves() and not (orients and mapper == "own generator"):
            break
    workers = draw([0, 2, 2])
    both = on_ranks(ranks, lambda _: (stock_serves(), epoch(build_train_loader)))
    theirs, ours = (Counter(itertools.chain(*each)) for each in zip(*both, strict=True))
    assert ours == theirs, (kind, dataset, mapper, sampler, workers, ranks, orients)


class OneToThree(torch.utils.data.Sampler):
    def __iter__(self):
        own = random.Random(comm.get_rank())
        while True:
            yield from [own.randrange(8), *own.sample(range(8, 32), 3)]


MIXED = [{"id": n, "height": 40 + n, "width": 90 - 2 * n} for n in range(32)]


@pytest.mark.parametrize(("orients", "size"), [(True, 2), (False, None), (False, 2)])
def test_a_users_sampler_keeps_its_steps_and_their_order(orients, size):
    def check(_):
        options = {"total_batch_size": 8, "num_workers": 2, "aspect_ratio_grouping": orients}
        loader = build_train_loader(MIXED, mapper=None, sampler=OneToThree(), **options)
        assert (reason_not_to_split(torch.nn.Identity(), loader) is None) == orients
        loader.split_into(size)
        ours = [[each["id"] for each in batch] for batch in take(loader, 70)]
        theirs = np.reshape(take(OneToThree(), 280), (70, 4)).tolist()
        assert list(map(sorted, ours)) == list(map(sorted, theirs))
        assert orients or ours == theirs

    on_ranks(2, check)


def test_unsplit_a_users_sampler_gives_stocks_very_batches():
    def check(_):
        options = {"mapper": None, "sampler": OneToThree(), "total_batch_size": 8}
        stock = take(build_detection_train_loader(MIXED, **options), 90)
        assert take(build_train_loader(MIXED, **options, num_workers=2), 90) == stock
        assert take(build_train_loader(MIXED, **options, start_step=71), 19) == stock[71:]

    on_ranks(2, check)


def test_an_ordered_sampler_deals_as_stock_does():
    def check(_):
        sampler = samplers.TrainingSampler(32, shuffle=False)
        options = {"sampler": sampler, "total_batch_size": 8, "aspect_ratio_grouping": False}
        ours = build_train_loader(MIXED, mapper=None, num_workers=2, **options)
        assert take(ours, 9) == take(build_detection_train_loader(MIXED, mapper=None, **options), 9)

    on_ranks(2, check)


def test_a_mapper_gets_no_size_that_its_record_lacks(files):
    records = [{"file_name": f"{files}/3.png", "tile": n} for n in range(4)]
    (batch,) = take(build_train_loader(records, mapper=None, total_batch_size=4, num_workers=2), 1)
    assert sorted(batch, key=lambda each: each["tile"]) == records


def test_each_rank_may_have_a_shard_of_its_own(dicts, caplog):
    def check(rank):
        DatasetCatalog.register("shard", lambda: dicts[comm.get_rank() :: 2])
        shard = d2dist.get_shared_dataset_dicts("shard")
        batches = take(build_train_loader(shard, mapper=None, total_batch_size=4, num_workers=2), 9)
        assert {each["image_id"] % 2 for batch in batches for each in batch} == {1 - rank}
        assert caplog.text.count("Each rank has samples of its own") == 1

    on_ranks(2, check)
