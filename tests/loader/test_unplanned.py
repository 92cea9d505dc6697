"""A loader that d2dist does not plan goes on after a resume, and does not start again."""

import itertools

import pytest
from detectron2.data import build_detection_train_loader, samplers
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from d2dist import build_train_loader, split_by_worker
from d2dist.loader import unplanned
from d2dist.loader.unplanned import batches_after
from tests.loader.batches import take

RECORDS = [{"id": n, "height": 1, "width": 2} for n in range(120)]


class Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return itertools.cycle(RECORDS)


def stock(mapper, **options):
    options = {"total_batch_size": 4, "num_workers": 2, **options}
    sampler = samplers.TrainingSampler(len(RECORDS), seed=0)
    return build_detection_train_loader(RECORDS, mapper=mapper, sampler=sampler, **options)


def stream(mapper, **options):
    source = split_by_worker(Stream())
    return build_train_loader(source, mapper=mapper, total_batch_size=4, num_workers=2, **options)


LOADERS = {
    "stock": stock,
    "ungrouped": lambda mapper: stock(mapper, aspect_ratio_grouping=False),
    "collated": lambda mapper: stock(mapper, collate_fn=tuple),
    "stream": stream,
    "ungrouped stream": lambda mapper: stream(mapper, aspect_ratio_grouping=False),
    "torch's": lambda mapper: DataLoader(
        RECORDS, 4, num_workers=2, collate_fn=lambda batch: [*map(mapper, batch)]
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_it_goes_on_without_mapping_what_it_skips(name):
    whole = take(LOADERS[name](dict), 16)
    skipped = {each["id"] for batch in whole[:10] for each in batch}

    def mapper(record):
        assert record["id"] not in skipped
        return record

    assert take(batches_after(LOADERS[name](mapper), 10), 6) == whole[10:]


def test_any_other_loader_is_read_past_and_a_later_pass_is_whole():
    assert list(batches_after((n for n in range(9)), 6)) == [6, 7, 8]
    loader = DataLoader(range(8), 2, num_workers=2, collate_fn=list)
    assert list(batches_after(loader, 4 + 3)) == [[6, 7]]
    assert len(list(loader)) == 4


def test_what_is_too_far_to_read_is_reshuffled(monkeypatch, caplog):
    monkeypatch.setattr(unplanned, "_LONGEST_SKIP_S", 0.05)
    next(batches_after(source := Stream(), 10**12))
    assert source.epoch == 10**12
    assert "some of it now repeats" in caplog.text


@pytest.mark.long
def test_a_run_on_the_stock_loader_repeats_no_image_in_its_first_epoch(run):
    words = "--resume", "d2dist.sampler.group_by=stock", "train.max_iter=6"
    words += ("dataloader.train.aspect_ratio_grouping=false",)
    run.start(*words, faults={"step 3": (0, "SIGUSR1")}).fails("Stopping")
    run.start(*words).succeeds()
    assert len({image for batch in run.global_batches().values() for image, _ in batch}) == 36


def test_a_stream_that_worker_init_fn_splits_stays_split():
    class Shard(IterableDataset):
        start, stride = 0, 1

        def __iter__(self):
            return itertools.count(self.start, self.stride)

    def split(number):
        get_worker_info().dataset.start, get_worker_info().dataset.stride = number, 2

    loader = DataLoader(Shard(), 2, num_workers=2, worker_init_fn=split, collate_fn=list)
    assert take(batches_after(loader, 4), 4) == take(loader, 8)[4:]
