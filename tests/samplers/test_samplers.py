import numpy as np
import pytest

from d2dist import DistributedLengthGroupedSampler, LengthGroupedSampler
from tests.support import on_ranks

LENGTHS = np.random.default_rng(0).integers(1, 1000, 1003)


def shards(lengths, batch_size, ranks, epoch=0, **options):
    samplers = [
        DistributedLengthGroupedSampler(lengths, batch_size, num_replicas=ranks, rank=r, **options)
        for r in range(ranks)
    ]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    assert all(len(sampler) == len(list(sampler)) for sampler in samplers)
    return np.array([list(sampler) for sampler in samplers])


@pytest.mark.parametrize("seed", range(25))
def test_each_index_once_and_disjoint_shards(seed):
    size, batch_size, ranks, window = np.random.default_rng(seed).integers(
        [40, 1, 1, 1], [400, 9, 5, 30]
    )
    options = {"window_batches": window, "seed": seed}
    sampler = LengthGroupedSampler(LENGTHS[:size], batch_size, **options)
    assert (sorted(sampler), len(sampler)) == (list(range(size)), size)
    dealt = shards(LENGTHS[:size], batch_size, ranks, **options)
    assert len(np.unique(dealt)) == dealt.size == size - size % (batch_size * ranks)


def test_batches_are_tight_and_shuffled_with_the_partial_one_last():
    batches = LENGTHS[list(LengthGroupedSampler(LENGTHS, 10))[:1000]].reshape(-1, 10)
    assert np.ptp(batches, axis=1).max() < 60
    assert 0.35 < np.mean(np.diff(batches.mean(axis=1)) > 0) < 0.65


def test_the_ranks_of_a_step_get_similar_lengths():
    longest = LENGTHS[shards(LENGTHS, 5, 4)].reshape(4, -1, 5).max(axis=2)
    assert np.ptp(longest, axis=0).mean() < 6


def test_only_the_seed_and_the_epoch_change_the_order():
    def order(seed, epoch):
        sampler = LengthGroupedSampler(LENGTHS, 4, seed=seed)
        sampler.set_epoch(epoch)
        assert list(sampler) == list(sampler)
        return tuple(sampler)

    assert len({order(seed, epoch) for seed in (0, 1) for epoch in (0, 1)}) == 4


def test_what_is_dropped_is_a_random_draw():
    dropped = [np.setdiff1d(range(50), shards(np.arange(50), 4, 2, epoch)) for epoch in range(300)]
    assert len(np.unique(dropped)) == 50
    assert abs(np.mean(dropped) - 24.5) < 2


def test_the_process_group_gives_the_rank():
    found = on_ranks(2, lambda _: list(DistributedLengthGroupedSampler(LENGTHS, 4)))
    assert found == shards(LENGTHS, 4, 2).tolist()
    with pytest.raises(RuntimeError, match="no process group"):
        DistributedLengthGroupedSampler(LENGTHS, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 0}, "batch_size .* it is 0"),
        ({"window_batches": -3}, "window_batches .* it is -3"),
        ({"num_replicas": 0}, "num_replicas .* it is 0"),
        ({"rank": 2}, "rank .* from 0 to 1, but it is 2"),
        ({"lengths": []}, "at least 1 sample"),
        ({"lengths": [1, float("nan")]}, r"lengths\[1\] is nan"),
        ({"lengths": [1, 2, 3]}, "3 samples cannot fill one step"),
    ],
)
def test_bad_arguments_are_quoted(change, message):
    good = {"lengths": LENGTHS, "batch_size": 2, "num_replicas": 2, "rank": 0}
    with pytest.raises(ValueError, match=message):
        DistributedLengthGroupedSampler(**good | change)
