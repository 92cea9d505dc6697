"""Seeded property tests of the planner's promises."""

import itertools
import threading
from collections import Counter

import numpy as np
import pytest

from d2dist.batching.baselines import bucketed_steps, stock_groups
from d2dist.batching.cost import Padding, useful_share
from d2dist.batching.grouping import ByLength, ByShape
from d2dist.batching.order import EpochOrder
from d2dist.batching.planner import Planner
from d2dist.batching.shuffle import permute
from tests.support import on_ranks


def planner(size, batch_size, window, seed=0, **order):
    lengths = np.random.default_rng(size).integers(1, 1000, size)
    return Planner(EpochOrder(size, batch_size, seed, **order), ByLength(lengths), window, seed)


def steps(plan, count, start=0):
    return list(itertools.islice(plan.batches(start), count))


def random_case(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 3, 17, 64, 257, 700]) + rng.integers(3))
    return size, int(rng.integers(1, 20)), int(rng.choice([1, 2, 7, 50, 2000]))


@pytest.mark.parametrize("size", [1, 2, 256, 257, 1024, 1025, 70_001])
def test_permute_is_a_permutation_that_can_be_read_anywhere(size):
    everything = permute(3, np.arange(size), size)
    assert sorted(everything) == list(range(size))
    assert list(permute(3, np.arange(size)[::-7], size)) == list(everything[::-7])


@pytest.mark.long
def test_permute_is_unbiased():
    firsts = np.array([permute(key, np.arange(2), 300) for key in range(3000)])
    assert np.bincount(firsts[:, 0] // 30).min() > 240
    assert abs(np.corrcoef(firsts.T)[0, 1]) < 0.06


@pytest.mark.parametrize("seed", range(40))
def test_draws_are_even_and_a_batch_has_no_avoidable_copy(seed):
    size, batch_size, window = random_case(seed)
    plan = planner(size, batch_size, window, seed)
    counts = np.zeros(size, int)
    for step, batch in enumerate(steps(plan, 5 * plan.order.steps_per_epoch), 1):
        assert len(batch.indices) == batch_size
        assert max(Counter(batch.indices).values()) == -(-batch_size // size)
        np.add.at(counts, batch.indices, 1)
        if step % plan.order.steps_per_epoch == 0:
            assert np.ptp(counts) <= 1


@pytest.mark.parametrize("seed", range(20))
def test_a_step_is_the_same_from_any_start(seed):
    plan = planner(*random_case(seed), seed)
    everything = [batch.draws() for batch in steps(plan, 130)]
    for start in np.random.default_rng(seed).integers(0, 120, 8).tolist():
        assert [batch.draws() for batch in steps(plan, 10, start)] == everything[start : start + 10]


def test_epochs_and_seeds_all_differ_and_so_does_each_draws_randomness():
    epochs = [
        steps(planner(96, 4, 50, seed), 24, 24 * epoch) for seed in (0, 1) for epoch in (0, 1)
    ]
    assert len({tuple(tuple(batch.indices) for batch in epoch) for epoch in epochs}) == 4
    assert len({seed for epoch in epochs for batch in epoch for seed in batch.seeds}) == 4 * 96


def test_a_window_of_one_groups_nothing_and_a_large_one_groups_tightly():
    spreads = [
        np.mean([np.ptp(b.sort_keys) for b in steps(planner(4000, 8, w), 500)]) for w in (1, 500)
    ]
    assert spreads[0] > 700
    assert spreads[1] < 4


def test_the_costs_of_adjacent_steps_are_uncorrelated():
    costs = [batch.sort_keys.max() for batch in steps(planner(16_000, 4, 2000), 4000)]
    assert abs(np.corrcoef(costs[:-1], costs[1:])[0, 1]) < 0.05


def test_repeat_factors_hold_and_repeats_do_not_pile_up():
    factors = np.random.default_rng(0).choice([0, 0.3, 1, 1.5, 9.2], 200)
    plan = planner(200, 8, 2000, repeat_factors=factors)
    batches = steps(plan, 150 * plan.order.steps_per_epoch)
    assert all(len(set(batch.indices)) == 8 for batch in batches)
    counts = np.bincount(np.concatenate([batch.indices for batch in batches]), minlength=200)
    np.testing.assert_allclose(counts * factors.sum() / counts.sum(), factors, atol=0.16)
    assert not counts[factors == 0].any()


def test_work_is_spread_over_steps_and_none_is_done_for_skipped_ones():
    measured = []

    class Counting(ByLength):
        def sort_keys(self, indices, seeds):
            measured.append(len(indices))
            return super().sort_keys(indices, seeds)

    steps(Planner(EpochOrder(4000, 4, 0), Counting(np.ones(4000)), 100, 0), 250, 10**9)
    assert (measured[0], max(measured[1:])) == (400, 5)
    assert sum(measured) == 3 * 400 + 49 * 400 // 90


def test_later_windows_are_sorted_beside_the_steps():
    sorting, taken = threading.Semaphore(0), threading.Event()

    class Slow(ByLength):
        def sort(self, keys, batch_size):
            if threading.current_thread() is not trainer:
                sorting.release()
                taken.wait(30)
            return super().sort(keys, batch_size)

    trainer = threading.current_thread()
    batches = Planner(EpochOrder(4000, 4, 0), Slow(np.ones(4000)), 100, 0).batches()
    first = list(itertools.islice(batches, 100))
    assert sorting.acquire(timeout=30)

    def rest_in_a_fork(_):  # which has no such thread
        taken.set()
        return next(batches).draws()

    (forked,) = on_ranks(1, rest_in_a_fork)
    taken.set()
    assert forked == next(batches).draws() != first[0].draws()


def test_the_cost_of_a_step_by_hand():
    step = np.array([[[[30, 60], [60, 30]], [[32, 32], [10, 10]]]])
    assert useful_share(step, Padding(32)) == (2 * 1800 + 1024 + 100) / (2 * 2 * 64 * 64)
    assert Padding(0, square=100).pixels(step).tolist() == [[20_000, 20_000]]


def test_planned_shapes_beat_the_stock_groups():
    rng = np.random.default_rng(0)
    short = rng.choice(np.arange(480, 801, 32), 32_000)
    shapes = rng.permuted(np.c_[short, short * rng.uniform(1, 1.66, 32_000)], axis=1).astype(int)
    plan = Planner(EpochOrder(32_000, 16, 0), ByShape(shapes, lambda s, _: s, Padding()), 2000, 0)
    planned = np.reshape([batch.sort_keys for batch in steps(plan, 2000)], (-1, 8, 2, 2))
    assert useful_share(planned, Padding()) > 0.975
    assert useful_share(bucketed_steps(shapes, stock_groups(shapes), 8, 2), Padding()) < 0.65


def test_the_plan_of_a_released_seed_never_changes():
    """Checkpoints store no batches, so an exact resume needs this in every later release."""
    shapes = np.c_[100 + np.arange(300) * 37 % 400, 100 + np.arange(300) * 91 % 400]
    plan = Planner(EpochOrder(300, 4, 7), ByShape(shapes, lambda s, _: s, Padding()), 30, 7)
    (batch,) = steps(plan, 1, 1000)
    assert (batch.indices.tolist(), int(batch.seeds[0])) == (
        [105, 268, 83, 17],
        2240833452543542651,
    )
