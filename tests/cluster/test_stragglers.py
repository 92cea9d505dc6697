import json
from pathlib import Path

import numpy as np
import pytest

from d2dist.batching.micro_batches import deal
from d2dist.cluster.stragglers import StepTimes, Stragglers, describe_slow_ranks

NODES = ["n1"] * 4 + ["n2"] * 4
RECORDED = json.loads(Path(__file__).with_name("recorded_steps.json").read_text())


def train(found, seed, steps=150, *, speed=1, pixels=1, wait=0, mapping=1):
    """Steps of about 0.3 s on images of random sizes. The arguments are by rank, or for all."""
    random, ranks = np.random.default_rng(seed), len(NODES)
    for _ in range(steps):
        sizes = random.uniform(0.5, 2, ranks) * pixels
        hiccups = 0.5 * (random.random(ranks) < 0.01)
        computing = (0.1 + 0.16 * sizes) * random.normal(1, 0.05, ranks) * speed + hiccups
        waiting = np.broadcast_to(wait, ranks) * 4 * (random.random() < 0.6) / 2.4
        wall = np.full(ranks, (computing + waiting).max())
        times = wall, 0 * wall, computing, waiting, 0.05 * sizes * mapping
        found.add(StepTimes(*times, 1e6 * sizes, 1e6 * sizes, 0 * sizes))
    return [(each["rank"], each["node"], each["cause"]) for each in found.slow_ranks]


def only(rank, value, others=1):
    return np.where(np.arange(len(NODES)) == rank, value, others)


@pytest.fixture
def found():
    return Stragglers(NODES, 90_000)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("pixels", [1, only(5, 3), only(5, 0.3), np.linspace(1, 4, 8)])
def test_a_healthy_run_names_nobody_whatever_its_ranks_images(found, seed, pixels):
    for part in range(6):
        assert train(found, [seed, part], 100, pixels=pixels, speed=np.linspace(1, 1.08, 8)) == []
    assert found.data_wait is None


@pytest.mark.parametrize("seed", range(4))
def test_a_slow_rank_is_named_with_its_ratio_until_it_recovers(found, seed):
    assert train(found, seed, speed=only(5, 2)) == [(5, "n2", "computing")]
    assert found.slow_ranks[0]["ratio"] == pytest.approx(2, rel=0.15)
    assert train(found, seed) == []


def test_a_short_spell_names_nobody(found):
    train(found, 0)
    for _ in range(15):  # of a second each
        assert train(found, 0, 1, speed=only(5, 3)) == []


def test_a_whole_node_is_excluded_once(found):
    assert len(train(found, 0, speed=np.repeat([1, 1.8], 4))) == 4
    text = describe_slow_ranks(found.slow_ranks)
    assert text.startswith("Ranks 4-7 (n2) are slow in computing") and text.endswith("--exclude=n2")


def test_a_wait_counts_against_a_rank_only_if_its_mapper_is_slow(found):
    assert train(found, 0, wait=only(2, 0.4, 0), mapping=only(2, 9)) == [(2, "n1", "loading")]
    assert found.data_wait is None
    assert train(found, 0, wait=only(2, 0.4, 0), mapping=9) == []
    assert found.data_wait["share"] == pytest.approx(0.4 / (0.4 + 0.35), abs=0.1)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ("slow forward pass", [(1, "computing")]),
        ("slow backward pass", [(0, "computing")]),
        ("slow, with a collective", [(1, "computing")]),
        ("slow workers", [(1, "loading")]),
        ("slow on the larger images", [(0, "computing")]),
        ("larger images", []),
        ("a hook", []),
        ("a hook, with an unseen collective", []),
    ],
)
def test_recorded_runs(run, expected):
    found = Stragglers(["n1", "n2"], len(RECORDED[run]))
    for step in RECORDED[run]:
        found.add(StepTimes(*np.array(step)))
    assert [(each["rank"], each["cause"]) for each in found.slow_ranks] == expected


def ever_named(ranks, passes, power, *, slow=(), only_planned=False):
    """In a run whose passes are dealt as the plan deals them, and cost their size to `power`."""
    random, named = np.random.default_rng(0), set()
    found = Stragglers([f"n{rank // 8}" for rank in range(ranks)], 500)
    for _ in range(300):
        drawn = random.choice(np.arange(480, 801, 32), ranks * passes) ** 2 / 4e5
        drawn *= random.choice([1, 1.33, 1.5], ranks * passes, p=[0.1, 0.5, 0.4])
        sizes = drawn[deal(drawn.tolist(), ranks)]
        seconds = 0.1 * (sizes**power).sum(axis=1) * random.normal(1, 0.05, ranks)
        seconds[list(slow)] *= 1.6
        work = [sizes.sum(axis=1), sizes.max(axis=1), 0 * seconds]
        times = seconds, 0 * seconds, seconds, 0 * seconds, seconds
        found.add(StepTimes(*times, *(work[2:] * 2 + work[:1] if only_planned else work)))
        named |= {each["rank"] for each in found.slow_ranks or ()}
    return named


@pytest.mark.parametrize("power", [0.5, 1, 2, 3])
@pytest.mark.parametrize(("ranks", "passes"), [(2, 1), (3, 1), (8, 1), (64, 1), (8, 2), (4, 4)])
def test_the_rank_that_is_dealt_the_costliest_images_is_not_slow(ranks, passes, power):
    assert ever_named(ranks, passes, power) == set()


def test_nor_is_it_where_only_the_plan_shows_the_sizes():
    assert ever_named(8, 1, 2, only_planned=True) == set()


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize(
    ("ranks", "passes", "slow"), [(2, 1, [0]), (8, 1, [0]), (8, 2, [5]), (32, 2, range(8))]
)
def test_a_rank_that_is_slower_on_like_work_is_named(ranks, passes, slow, power):
    """A slow node's first ranks may have only each other to be compared with."""
    assert set() < ever_named(ranks, passes, power, slow=slow) <= set(slow)


def test_with_images_of_one_size_a_slow_step_of_the_other_rank_excuses_nobody():
    found, one = Stragglers(["n1", "n2"], 30), np.ones(2)
    for step in range(30):
        seconds = np.array([2.0, 3.0 if step == 0 else 1.0])
        found.add(StepTimes(3 * one, 0 * one, seconds, 0 * one, one, one, one, one))
    assert [each["rank"] for each in found.slow_ranks] == [0]
