import tarfile
from io import BytesIO

import pytest
from detectron2.data import build_detection_train_loader
from torch.utils.data import IterableDataset

from d2dist import SplitError, build_train_loader, split_by_rank, split_by_worker
from tests.conftest import needs_module
from tests.support import on_ranks

OPTIONS = {"mapper": None, "total_batch_size": 4, "num_workers": 2, "aspect_ratio_grouping": False}


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return ({"n": n} for n in range(self.count))


def read(stream, **options):
    return list(build_train_loader(stream, **OPTIONS | options))


def test_the_check_loses_and_reorders_nothing():
    def check(_):
        stream = split_by_worker(split_by_rank(Stream(1600)))
        assert read(stream) == list(build_detection_train_loader(stream, **OPTIONS))

    on_ranks(2, check)


def test_resampling_can_be_declared_and_the_guard_turned_off():
    stream = Stream(8)
    with pytest.raises(SplitError, match="workers 0 and 1"):
        read(stream)
    assert len(read(stream, split_guard=False)) == 4
    stream.resampled = True
    assert len(read(split_by_rank(stream))) == 4


def test_a_stream_that_ends_early_is_an_error_on_every_rank():
    def check(_):
        with pytest.raises(ValueError, match="stream of rank 1 ended after 3 batches"):
            read(split_by_rank(Stream(15)), num_workers=0)

    on_ranks(2, check)


def webdataset_stream(folder, split, rank):
    library = needs_module("webdataset")
    shards = [str(folder / f"{number}.tar") for number in range(4)]
    nodes = library.split_by_node if split else iter
    return library.WebDataset(shards, shardshuffle=False, nodesplitter=nodes)


def datasets_stream(folder, split, rank):
    from datasets import Dataset
    from datasets.distributed import split_dataset_by_node

    stream = Dataset.from_dict({"txt": [b"%d" % n for n in range(40)]}).to_iterable_dataset(4)
    return split_dataset_by_node(stream, rank, 2) if split else stream


@pytest.mark.long
@pytest.mark.parametrize("make", [webdataset_stream, datasets_stream])
def test_other_libraries_streams(tmp_path, make):
    needs_module(make.__name__.removesuffix("_stream"))
    for shard in range(4):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for n in range(10 * shard, 10 * shard + 10):
                member = tarfile.TarInfo(f"{n}.txt")
                member.size = len(str(n))
                archive.addfile(member, BytesIO(b"%d" % n))

    def check(rank):
        with pytest.raises(SplitError, match="ranks 0 and 1"):
            read(make(tmp_path, False, rank))
        return [int(item["txt"]) for batch in read(make(tmp_path, True, rank)) for item in batch]

    first, second = on_ranks(2, check)
    assert sorted(first + second) == list(range(40))
