"""Planning leaves what the workers inherit untouched, and no foreign generator enters the plan."""

import functools
import os
import random
import threading
import zipfile

import detectron2.data.transforms as T
import numpy as np
import pytest
import torch

from d2dist import build_train_loader
from d2dist.forking import ForkFailed, in_a_fork
from tests.commands import Command
from tests.loader.batches import contents, ids, joined, take
from tests.loader.mappers import Custom, Tint, Zoom, resize, stock
from tests.support import PYTHON, on_ranks


class Archive:
    handle = None

    def __init__(self, path):
        self.path, self.augmentations = path, [resize(32, 48)]

    def read(self, key):
        self.handle = self.handle or zipfile.ZipFile(self.path)
        return np.frombuffer(self.handle.read(str(key)), np.uint8).reshape(30, 40, 3).copy()

    def __call__(self, record):
        image, _ = T.apply_augmentations(self.augmentations, self.read(record["key"]))
        return {**record, "image": torch.tensor(image.transpose(2, 0, 1).copy())}


class Index(Archive, torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, key):
        return {"key": key, "height": len(self.read(key)), "width": 40}


class Images(Index):
    def __getitem__(self, key):
        return self(super().__getitem__(key))


@pytest.mark.parametrize("kind", ["mapper", "index", "images", "lengths"])
def test_an_archive_is_first_opened_in_the_workers(tmp_path, kind):
    with zipfile.ZipFile(path := tmp_path / "tiles.zip", "w") as archive:
        for key in range(32):
            archive.writestr(str(key), np.random.bytes(30 * 40 * 3))
    records = [{"key": key, "height": 30, "width": 40} for key in range(32)]
    reader = {"mapper": Archive, "images": Images}.get(kind, Index)(path)
    dataset, mapper = (records, reader) if kind == "mapper" else (reader, None)
    options = {"group_by": "length", "length": "key"} if kind == "lengths" else {}
    loader = build_train_loader(
        dataset, mapper=mapper, total_batch_size=4, num_workers=2, **options
    )
    assert sorted(each["key"] for batch in take(loader, 8) for each in batch) == list(range(32))
    assert reader.handle is None
    assert hasattr(loader, "plan") == (kind != "images")


@functools.cache
def background():
    return 1


class Paste(Tint):
    def __init__(self):
        self.own, self.cache = random.Random(0), {}

    def apply_image(self, image):
        self.cache[self.own.random()] = background()
        return super().apply_image(image)


def test_an_augmentation_keeps_its_generator_and_its_caches(dicts):
    background.cache_clear()
    loader = build_train_loader(
        dicts, mapper=stock(paste := Paste(), resize()), total_batch_size=4, num_workers=2
    )
    assert 0 < loader.estimate.share(1) <= 1
    assert (loader.knows_shapes, background.cache_info().currsize) == (True, 0)
    take(loader, 3)
    assert (paste.cache, paste.own.getstate()) == ({}, random.Random(0).getstate())


def stating_at_random():
    mapper, zoom = stock(resize()), Zoom()
    mapper.output_shape = lambda height, width: (int(height * zoom.factor()), width)
    return mapper


def with_a_lock():
    paste = Paste()
    paste.lock = threading.Lock()
    return stock(paste, resize())


@pytest.mark.parametrize(
    "mapper",
    [
        lambda: stock(Zoom()),
        lambda: stock(T.RandomApply(Zoom(), 0.001), resize()),
        lambda: Custom(lambda m: m.held, held=[Zoom()]),
        stating_at_random,
        with_a_lock,
    ],
    ids=["always", "seldom", "own mapper", "stated", "no copy"],
)
def test_what_cannot_be_predicted_safely_is_left_out_of_the_plan(dicts, mapper, caplog):
    def epoch(_):
        options = {"total_batch_size": 4, "num_workers": 2, "window_steps": 10}
        batches = contents(dicts, 10, mapper=mapper(), **options)
        assert caplog.text.count("cannot be planned") == 1
        return batches

    assert sorted(ids(joined(on_ranks(2, epoch)))) == list(range(1, 41))


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (threading.Event().wait, "no result in 0.5 s"),
        (functools.partial(os._exit, 3), "crashed"),
    ],
)
def test_a_fork_that_gives_no_result_says_why(work, message):
    with pytest.raises(ForkFailed, match=message):
        in_a_fork(work, 0.5)


@pytest.mark.long
def test_a_fork_that_is_left_does_not_hold_up_the_exit():
    code = (
        "import itertools, sys; from multiprocessing import resource_tracker;"
        "from d2dist.forking import from_a_fork; resource_tracker.ensure_running();"
        "sys.kept = itertools.kept = from_a_fork(itertools.count()); next(sys.kept)"
    )
    Command(PYTHON, "-c", code).wait(60).succeeds().leaves_nothing()
