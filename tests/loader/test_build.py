import functools
import itertools
import os
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog, build_detection_train_loader, samplers
from detectron2.utils import comm
from PIL import Image

import d2dist
from d2dist import LengthGroupedTrainingSampler, build_train_loader
from d2dist.loader import shared_dataset
from tests.loader.batches import MAPPER, contents, ids, joined, take
from tests.loader.mappers import Custom, resize, stock
from tests.support import on_ranks


@pytest.mark.parametrize(("ranks", "workers"), [(1, 3), (2, 2), (3, 0)])
@pytest.mark.parametrize("window_steps", [1, 2000])
def test_the_global_batch_is_the_same_for_any_ranks_and_workers(
    dicts, ranks, workers, window_steps
):
    steps = functools.partial(contents, dicts, window_steps=window_steps)
    assert joined(on_ranks(ranks, lambda _: steps(num_workers=workers))) == joined([steps()])


@pytest.mark.parametrize(
    ("total", "workers", "pauses"), [(4, 2, True), (8, 2, False), (4, 0, False)]
)
def test_only_a_worker_that_is_a_step_ahead_gives_way(monkeypatch, total, workers, pauses):
    def mapper(record):
        return {**record, "has_paused": bool(slept)}

    slept, clock = [], SimpleNamespace(perf_counter=itertools.count().__next__)
    clock.sleep = slept.append
    monkeypatch.setattr("d2dist.loader.mapping.time", clock)
    mapper.output_shape = lambda height, width: (height, width)
    records = [{"height": 8, "width": 8}] * 32
    options = {"total_batch_size": total, "num_workers": workers}
    with build_train_loader(records, mapper=mapper, **options) as batches:
        assert list(itertools.islice(batches, 2))[1][0]["has_paused"] == pauses


def test_with_no_seed_the_ranks_share_one(dicts):
    def epoch(rank):
        np.random.seed(rank)
        return contents(dicts, 10, seed=None, total_batch_size=4)

    assert sorted(ids(joined(on_ranks(2, epoch)))) == list(range(1, 41))


@pytest.mark.long
def test_spawned_workers_give_the_same(dicts):
    assert contents(dicts, 3, num_workers=1, multiprocessing_context="spawn") == contents(dicts, 3)


def test_a_late_start_maps_only_its_own_steps(dicts):
    calls = []

    def mapper(record):
        calls.append(record)
        return MAPPER(record)

    late = contents(dicts, 2, mapper=mapper, start_step=10**6)
    assert len(calls) == 12
    assert late == contents(dicts, 5, mapper=mapper, start_step=10**6 - 3)[3:]


def test_loading_leaves_the_models_generators_alone(dicts):
    def draws(load):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        load()
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(lambda: contents(dicts)) == draws(lambda: None)


def test_stock_samplers_keep_their_meaning(dicts):
    def draws(sampler, steps):
        return ids(contents(dicts, steps, sampler=sampler, total_batch_size=4, seed=None))

    assert draws(samplers.TrainingSampler(40, seed=3), 9) == draws(
        samplers.TrainingSampler(40, seed=3), 9
    )
    assert draws(samplers.TrainingSampler(40, seed=3), 9) != draws(
        samplers.TrainingSampler(40, seed=4), 9
    )
    ordered = draws(samplers.TrainingSampler(40, shuffle=False), 10)
    assert (sorted(ordered), max(ordered[:4]) < 9) == (list(range(1, 41)), True)
    subset = samplers.RandomSubsetTrainingSampler(40, 0.3)
    assert Counter(draws(subset, 6)) == {index + 1: 2 for index in take(subset, 12)}
    repeats = samplers.RepeatFactorTrainingSampler(torch.tensor([5.0] + [1.0] * 39))
    assert Counter(draws(repeats, 11)) == {1: 5} | dict.fromkeys(range(2, 41), 1)


def test_an_unknown_sampler_keeps_its_indices_and_is_named(dicts, caplog):
    class Evens(torch.utils.data.Sampler):
        def __iter__(self):
            return iter(range(0, 40, 2))

    batches = contents(dicts, 20, sampler=Evens(), total_batch_size=4)
    assert Counter(ids(batches)) == dict.fromkeys(range(1, 41, 2), 4)
    assert contents(dicts, 5, sampler=Evens(), total_batch_size=4, start_step=13) == batches[13:18]
    assert "Evens, so each rank keeps" in caplog.text


def test_a_refused_sample_is_replaced_the_same_way_everywhere(dicts):
    def picky(record):
        return MAPPER(record) if record["image_id"] % 3 else None

    steps = functools.partial(contents, dicts, mapper=picky, window_steps=1)
    batches = joined([steps()])
    assert all(image % 3 for image in ids(batches))
    assert joined([steps(rank=rank, world_size=2, num_workers=2) for rank in (0, 1)]) == batches
    with pytest.raises(ValueError, match="returned None for sample"):
        contents(dicts, mapper=lambda _: None)


@pytest.mark.parametrize("length", ["width", lambda record: record["width"]])
def test_grouping_by_length(dicts, length):
    loader = build_train_loader(
        dicts, mapper=None, total_batch_size=4, group_by="length", length=length
    )
    widths = sorted([record["width"] for record in batch] for batch in take(loader, 10))
    assert list(itertools.chain(*widths)) == sorted(record["width"] for record in dicts)


@pytest.mark.parametrize("spell", [float, str, lambda n: f" {n}.0", np.uint16, lambda _: None])
def test_sizes_in_any_spelling_or_missing(dicts, spell):
    messy = [{**d, "height": spell(d["height"]), "width": spell(d["width"])} for d in dicts]
    assert contents(messy) == contents(dicts)
    assert contents(torch.utils.data.Subset(messy, range(40))) == contents(dicts)


def test_exif_rotation_is_honoured(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("L", (30, 20)).save(tmp_path / "a.jpg", exif=exif)
    loader = build_train_loader(
        [{"file_name": str(tmp_path / "a.jpg")}], mapper=stock(), total_batch_size=2
    )
    assert [sample["image"].shape for sample in next(iter(loader))] == [(3, 30, 20)] * 2


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (
            {"file_name": "a.jpg", "height": 0, "width": 5},
            {},
            r"height of sample 40 \(a.jpg\) is 0",
        ),
        ({"file_name": "a.jpg", "height": 5, "width": "5,5"}, {}, r"width .*a.jpg.* is '5,5'"),
        ({"file_name": __file__}, {}, "Cannot read the size of .*test_build.py"),
        (None, {"group_by": "length"}, "needs d2dist.sampler.length"),
        (None, {"group_by": "length", "length": "widht"}, "Did you mean 'width'"),
        (None, {"group_by": "shapes"}, "Did you mean 'shape'"),
        (None, {"ratios": [1]}, "has no argument 'ratios'"),
        (None, {"window_steps": 0}, "window_steps .* it is 0"),
        (None, {"total_batch_size": 5}, "5 is not divisible by the 2 ranks"),
    ],
)
def test_bad_input_is_refused_on_every_rank(dicts, record, options, message):
    def check(_):
        with pytest.raises(ValueError, match=message):
            contents(dicts + [record] * bool(record), **options)

    on_ranks(2, check)


@pytest.mark.parametrize("odd_one", [resize(33), None], ids=["another guess", "no guess"])
def test_ranks_that_expect_different_shapes_still_share_one_plan(dicts, odd_one):
    def epoch(rank):
        held = {"usual": [resize()], "odd": [odd_one] if odd_one else []}
        mapper = Custom(lambda m: m.odd if rank else m.usual, **held)
        return contents(dicts, 10, mapper=mapper, total_batch_size=4, num_workers=2)

    assert sorted(ids(joined(on_ranks(2, epoch)))) == list(range(1, 41))


def test_ranks_with_different_datasets_are_refused(dicts):
    def check(rank):
        with pytest.raises(ValueError, match="Ranks see different datasets"):
            contents(dicts[::-1] if rank else dicts)

    on_ranks(2, check)


@pytest.mark.parametrize("room", [True, False])
def test_a_node_loads_and_holds_one_copy_if_there_is_room(dicts, monkeypatch, room):
    def check(_):
        loads = []

        def load():
            loads.append(MetadataCatalog.get("once").set(thing_classes=["a"]))
            return dicts

        if not room:
            full = functools.partial(open, "/dev/full", "w+b", 0)
            monkeypatch.setattr(shared_dataset, "_anonymous_file", full)
        DatasetCatalog.register("once", load)
        shared = d2dist.get_shared_dataset_dicts("once")
        assert (list(shared), shared[-2:]) == (dicts, dicts[-2:])
        assert MetadataCatalog.get("once").thing_classes == ["a"]
        with open(f"/proc/{os.getpid()}/maps") as maps:
            return len(loads), {line.split()[4] for line in maps if "d2dist-dataset" in line}

    (first, first_files), (second, second_files) = on_ranks(2, check)
    assert (first, second) == (1, 0 if room else 1)
    assert first_files == second_files


def test_the_endless_sampler_keeps_its_batches_with_any_workers():
    lengths = np.random.default_rng(0).permutation(120)

    def batches(workers):
        loader = build_detection_train_loader(
            list(range(120)),
            mapper=None,
            sampler=LengthGroupedTrainingSampler(lengths, 12),
            total_batch_size=12,
            aspect_ratio_grouping=False,
            num_workers=workers,
        )
        return take(loader, 20)

    alone = batches(0)
    assert all(np.ptp(lengths[batch]) == 11 for batch in alone)
    assert alone[:10] != alone[10:]
    assert batches(2) == batches(3) == alone
    halves = joined(on_ranks(2, lambda _: batches(2)))
    assert halves == list(map(sorted, alone))
    with pytest.raises(ValueError, match=r"total_batch_size .* it is 0"):
        LengthGroupedTrainingSampler(lengths, 0)


def test_a_dataset_function_may_call_collectives(dicts):
    def check(_):
        DatasetCatalog.register("waits", lambda: comm.all_gather(dicts)[0])
        return list(d2dist.get_shared_dataset_dicts("waits"))

    assert on_ranks(2, check) == [dicts, dicts]


def test_a_dataset_that_loads_its_own_images_is_not_read_through():
    class Loading(torch.utils.data.Dataset):
        reads = 0

        def __len__(self):
            return 100

        def __getitem__(self, index):
            self.reads += 1
            return {"image": torch.zeros(3, 4, 4), "height": 4, "width": 4}

    next(iter(build_train_loader(dataset := Loading(), mapper=None, total_batch_size=2)))
    assert dataset.reads == 2
