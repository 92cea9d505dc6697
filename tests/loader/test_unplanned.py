"""A loader that d2dist does not plan goes on after a resume, and does not start again."""

import itertools
import time

import pytest
from detectron2.data import build_detection_train_loader, samplers
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from d2dist import build_train_loader, split_by_worker
from d2dist.checkpoint.hook_state import _Batches
from d2dist.errors import DataError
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


@pytest.mark.parametrize("name", LOADERS)
def test_it_goes_on_between_the_turns_of_two_workers(name):
    assert take(batches_after(LOADERS[name](dict), 5), 4) == take(LOADERS[name](dict), 9)[5:]


class Slow(Stream):
    """Each item takes a minute, on the clock of the process that reads it."""

    def __iter__(self):
        with pytest.MonkeyPatch.context() as patch:
            for number in itertools.count():
                patch.setattr(time, "monotonic", lambda now=60.0 * number: now)
                yield number


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_stream_is_skipped_in_full(workers):
    loader = DataLoader(Slow(), 2, num_workers=workers, collate_fn=list)
    assert next(batches_after(loader, 100)) == [200, 201]


def test_a_source_with_set_epoch_starts_a_new_epoch_only_far_from_its_start(caplog):
    source = Stream()
    assert next(batches_after(source, 7)) == RECORDS[7]
    assert source.epoch == 0
    next(batches_after(source, 30_007))
    assert source.epoch == 30_007
    assert "goes on with set_epoch(30007)" in caplog.text


def test_precise_bn_goes_on_in_a_slow_loader():
    batches = _Batches(DataLoader(Slow(), None), is_the_trainers=False)
    batches.load_state_dict({"taken": 100, "loader": None})
    assert take(batches, 2) == [100, 101]


class Finite(IterableDataset):
    def __iter__(self):
        return iter(range(8))


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_a_stream_that_ends_while_it_is_skipped_is_an_error(workers):
    loader = Finite() if workers is None else DataLoader(Finite(), 2, num_workers=workers)
    with pytest.raises(DataError, match=r"ended after 8 of the \d+ items.*repeat endlessly"):
        next(batches_after(loader, 10))


@pytest.mark.parametrize("loader", [range(4), DataLoader(range(4), None)])
def test_a_finite_loader_starts_again_only_if_the_run_had_gone_round(loader):
    assert [list(batches_after(loader, n)) for n in (4, 6, 8)] == [[], [2, 3], [0, 1, 2, 3]]


def test_an_endless_loader_with_a_length_is_not_taken_to_go_round():
    class Endless(Stream):
        def __len__(self):
            return 4

    assert next(batches_after(Endless(), 6)) == RECORDS[6]


@pytest.mark.parametrize("dataset", [range(8), Finite()])
def test_persistent_workers_that_have_started_skip_too(dataset):
    loader = DataLoader(dataset, 2, num_workers=1, persistent_workers=True, collate_fn=list)
    iter(loader)  # as detectron2 0.6's trainer does when it is built
    assert list(batches_after(loader, 3)) == [[6, 7]]
    assert len(list(loader)) == 4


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
