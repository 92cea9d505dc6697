import pickle

import pytest
from torch.utils.data import DataLoader, IterableDataset

from d2dist import SplitError, require_split, split_by_rank, split_by_worker
from tests.support import on_ranks


class Hidden(IterableDataset):
    """A user's wrapper that builds its source only when it is iterated."""

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        yield from self.make()


def read(dataset, workers):
    return list(DataLoader(dataset, batch_size=None, num_workers=workers))


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 2), (3, 2)])
def test_both_orders_give_every_item_once(ranks, workers):
    pipelines = [
        require_split(split_by_rank(split_by_worker(range(23)))),
        require_split(split_by_worker(split_by_rank(range(23)))),
        split_by_rank(require_split(split_by_worker(range(23)))),
        require_split(Hidden(lambda: split_by_worker(split_by_rank(range(23))))),
    ]
    found = on_ranks(ranks, lambda _: [read(each, workers) for each in pipelines])
    for parts in zip(*found, strict=True):
        assert sorted(item for part in parts for item in part) == list(range(23))


def test_a_spawned_worker_knows_its_rank():
    pickled = on_ranks(2, lambda _: pickle.dumps(split_by_rank(range(4))))
    assert [list(pickle.loads(each)) for each in pickled] == [[0, 2], [1, 3]]


def test_splitting_twice_is_an_error_even_when_hidden():
    with pytest.raises(SplitError, match="by rank twice"):
        split_by_rank(split_by_worker(split_by_rank([1])))
    with pytest.raises(SplitError, match="by worker twice"):
        list(split_by_worker(Hidden(lambda: split_by_worker([1]))))


def test_the_missing_axis_and_its_call_are_named():
    def check(rank):
        with pytest.raises(SplitError, match=r"by rank, .* d2dist.split_by_rank\(dataset\)"):
            read(require_split(split_by_worker(range(9))), 2)
        with pytest.raises(SplitError, match=r"by worker, .* d2dist.split_by_worker\(dataset\)"):
            read(require_split(split_by_rank(range(9))), 2)
        declared = Hidden(lambda: [rank])
        declared.split_axes = ("rank",)
        assert read(require_split(declared), 0) == [rank]

    on_ranks(2, check)


@pytest.mark.parametrize("workers", [0, 1])
def test_one_consumer_needs_no_split(workers):
    assert read(require_split(range(3)), workers) == [0, 1, 2]
