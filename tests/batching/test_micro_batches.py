import itertools

import numpy as np
import pytest

from d2dist.batching.baselines import stock_groups
from d2dist.batching.cost import Padding
from d2dist.batching.grouping import ByLength, ByShape
from d2dist.batching.micro_batches import Split, deal, is_dummy, require_workable, workable_sizes
from d2dist.batching.order import EpochOrder
from d2dist.batching.orientation import OrientedOrder
from d2dist.batching.planner import Planner

SIZES = np.random.default_rng(0).integers(40, 400, (500, 2))
BY_SHAPE = ByShape(SIZES, lambda sizes, _: sizes, Padding(8))


@pytest.mark.parametrize("grouping", [BY_SHAPE, ByLength(SIZES[:, 0])], ids=["shape", "length"])
@pytest.mark.parametrize("total", [1, 6, 16, 21])
def test_any_ranks_run_the_same_micro_batches_once_each_in_equally_many_passes(grouping, total):
    for step in itertools.islice(Planner(EpochOrder(500, total, 0), grouping, 1, 0).batches(), 4):
        for size in workable_sizes(total, 1):
            seen = []
            for ranks in range(1, total // size + 1):
                rows = Split(size, ranks).arrange(step.sort_keys, grouping)
                dummies = is_dummy(rows)
                assert rows.shape == (ranks, -(-total // size // ranks), size)
                assert not dummies[:, :-1].any()
                assert sorted(rows[~dummies].ravel()) == list(range(total))
                seen.append(sorted(rows[~dummies].tolist()))
            assert all(each == seen[0] for each in seen)


@pytest.mark.parametrize(
    ("costs", "ranks", "loads"),
    [([1, 8, 2, 7, 3, 6, 4, 5], 4, [9] * 4), ([1, 1, 1, 9], 2, [10, 2]), ([3, 1, 5], 2, [8, 2])],
)
def test_the_deal_balances_and_repeats_the_cheapest(costs, ranks, loads):
    dealt = np.array(costs)[deal(costs, ranks)]
    assert dealt.sum(axis=1).tolist() == loads
    assert (np.diff(dealt) <= 0).all()


def test_orientations_mix_in_the_squarest_images_alone():
    shapes = np.array([(80, 130), (80, 96), (80, 120), (130, 80), (120, 80), (96, 80)])
    shapes = shapes[BY_SHAPE.sort(shapes, 6)]
    batches = shapes[Split(None, 3).arrange(shapes, BY_SHAPE)[:, 0]]
    assert sorted(batches.max(axis=1).tolist()) == [[80, 130], [96, 96], [130, 80]]


@pytest.mark.parametrize(
    ("size", "total", "ranks", "message"),
    [
        (3, 16, 2, "3 does not divide a batch of 16. These sizes work: 8, 4, 2, 1"),
        (8, 16, 3, "leaves some of the 3 ranks .* work: 4, 2, 1"),
        (None, 2, 3, "Set it to 3 or more, or use at most 2 ranks"),
    ],
)
def test_what_cannot_work_is_refused_with_values_that_do(size, total, ranks, message):
    with pytest.raises(ValueError, match=message):
        require_workable(size, total, ranks)


@pytest.mark.parametrize(("total", "group"), [(10, 5), (4, 4)])
def test_an_oriented_epoch_has_the_same_draws_and_at_most_one_mixed_batch(total, group):
    def steps(order, start=0):
        batches = Planner(order, BY_SHAPE, 1, 0).batches(start)
        return [step.draws() for step in itertools.islice(batches, 500 // total)]

    plain = EpochOrder(500, total, 0)
    order = OrientedOrder(plain, SIZES, group)
    assert sorted(itertools.chain(*steps(order))) == sorted(itertools.chain(*steps(plain)))
    assert steps(order, 7)[:-7] == steps(order)[7:]
    wide = stock_groups(SIZES[next(order.windows(0, 1)).indices]).reshape(-1, group)
    assert np.ptp(wide, axis=1).sum() <= 1
    assert 0.3 < wide[: len(wide) // 2].mean() < 0.7  # neither orientation comes first
