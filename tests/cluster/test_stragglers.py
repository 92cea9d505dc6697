import numpy as np
import pytest

from d2dist.cluster.stragglers import StepTimes, Stragglers, describe_slow_ranks

NODES = ["n1"] * 4 + ["n2"] * 4


def train(found, seed, steps=150, *, speed=1, pixels=1, wait=0, mapping=1):
    """Steps of about 0.3 s on images of random sizes. The arguments are by rank, or for all."""
    random, ranks = np.random.default_rng(seed), len(NODES)
    for _ in range(steps):
        sizes = random.uniform(0.5, 2, ranks) * pixels
        hiccups = 0.5 * (random.random(ranks) < 0.01)
        computing = (0.1 + 0.16 * sizes) * random.normal(1, 0.05, ranks) * speed + hiccups
        waiting = np.broadcast_to(wait, ranks) * 4 * (random.random() < 0.6) / 2.4
        wall = np.full(ranks, (computing + waiting).max())
        found.add(
            StepTimes(wall, 0 * wall, computing, waiting, 0.05 * sizes * mapping, 1e6 * sizes)
        )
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
