import pytest

from d2dist.cluster.topology import RankInfo, build_topology
from d2dist.errors import LaunchError


def topology(*gpus, backend="nccl"):
    return build_topology(
        [RankInfo(rank, len(gpus), "n1", backend, list(own)) for rank, own in enumerate(gpus)]
    )


@pytest.mark.parametrize(
    ("gpus", "indices"),
    [
        (["ab", "ab"], [0, 1]),  # --gres=gpu:2
        (["a", "b"], [0, 0]),  # --gpus-per-task=1
        (["ab", "cd", "ab", "cd"], [0, 0, 1, 1]),  # --gpu-bind=closest
        (["ab", "a"], [1, 0]),
    ],
)
def test_each_rank_gets_its_own_gpu(gpus, indices):
    assert (topology(*gpus).gpu_indices, topology(*gpus).warnings) == (indices, [])


@pytest.mark.parametrize(
    ("gpus", "node"),
    [(["a"], None), (["abc", "abc"], None), (["a", "b"], "n1"), (["ab", "cd", "ab", "cd"], "n1")],
)
def test_it_knows_where_ranks_cannot_see_each_others_gpus(gpus, node):
    assert topology(*gpus).node_with_hidden_gpus == node
    one_a_node = [RankInfo(n, len(gpus), f"n{n}", "nccl", [f"{n}"]) for n in range(len(gpus))]
    assert build_topology(one_a_node).node_with_hidden_gpus is None


def test_only_gloo_ranks_may_share_a_gpu():
    with pytest.raises(LaunchError, match=r"Ranks 0 and 2 on n1 .* --ntasks-per-node"):
        topology("ab", "ab", "ab")
    assert topology("ab", "ab", "ab", backend="gloo").gpu_indices == [0, 1, 0]


def test_idle_gpus_get_a_warning():
    assert "3 visible GPUs stay idle, on n1" in topology("abcd").warnings[0]


def test_a_node_without_gpus_is_named():
    with pytest.raises(LaunchError, match=r"rank 1 \(n2\) chose gloo"):
        build_topology([RankInfo(0, 2, "n1", "nccl", ["a"]), RankInfo(1, 2, "n2", "gloo")])


def test_table():
    assert topology("abc", "abc", "abc").table().split()[3:] == ["n1", "0-2", "cuda:0-2"]


@pytest.mark.parametrize(
    ("masks", "on_node", "fewest"),
    [
        ([range(12)] * 2, None, 6),  # spawned by one task
        ([range(6), range(6, 8)], 8, 2),  # bound by srun
        ([range(64)] * 2, 4, 2),  # not bound
        ([range(1)] * 2, None, 1),
    ],
)
def test_ranks_divide_the_cpus_that_they_share(masks, on_node, fewest):
    ranks = [
        RankInfo(n, 2, "n1", "gloo", cpus=m, cpus_on_node=on_node) for n, m in enumerate(masks)
    ]
    assert build_topology(ranks).fewest_cpus == fewest
