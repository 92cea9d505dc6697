"""Each check runs with no process group, and on 1, 2 and 3 real gloo ranks."""

import math
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

import d2dist
from d2dist import all_gather, all_reduce, broadcast, evenly_divisible_all_gather
from d2dist.compat import TORCH
from tests.support import on_ranks

pytestmark = pytest.mark.smoke

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
]
STORAGE_ONLY = [torch.uint16, torch.float8_e4m3fn] if TORCH >= (2, 3) else []


@pytest.fixture(params=[None, 1, 2, 3])
def everywhere(request):
    size = request.param
    return lambda check: check(0, 1) if size is None else on_ranks(size, check, size)


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tolist() == expected.tolist()


def test_numbers_and_strings(everywhere):
    def check(rank, size):
        ranks = range(size)
        assert all_reduce(10**5000 + rank) == size * 10**5000 + sum(ranks)
        assert all_reduce(1 + 2**-50, "MAX") == 1 + 2**-50
        assert all_reduce(np.int64(rank + 2), "PRODUCT") == math.prod(r + 2 for r in ranks)
        assert type(all_reduce(-rank, "MIN")) is int
        assert math.isnan(all_reduce(math.nan if rank == size - 1 else 0.0, "MAX"))
        assert all_gather(rank / 3) == [r / 3 for r in ranks]
        assert all_gather("é\0\udc80" * 9999 * rank) == ["é\0\udc80" * 9999 * r for r in ranks]
        for src in ranks:
            assert broadcast(f"from {rank}", src) == f"from {src}"
            assert broadcast(2**70 if rank == src else [None], src, safe_mode=True) == 2**70

    everywhere(check)


def random_tensor(seed, shape, dtype):
    """With odd strides."""
    values = torch.randint(0, 3, (*shape[::-1], 2), generator=torch.Generator().manual_seed(seed))
    return values.to(dtype)[..., 0].permute(list(reversed(range(len(shape)))))


def test_random_shapes_and_dtypes(everywhere):
    def check(rank, size):
        rng = random.Random(0)
        for case in range(60):
            dtype = rng.choice([*DTYPES, *STORAGE_ONLY])
            trailing = [rng.choice([0, 1, 2, 9]) for _ in range(rng.randrange(3))]
            parts = [
                random_tensor(case + r, (rng.choice([0, 0, 1, 7]), *trailing), dtype)
                for r in range(size)
            ]
            mine, src = parts[rank], rng.randrange(size)
            before = mine.clone()
            assert_same(evenly_divisible_all_gather(mine), torch.cat(parts))
            assert_same(all_gather(mine), torch.cat(parts))
            for got, part in zip(
                evenly_divisible_all_gather(mine, concat=False), parts, strict=True
            ):
                assert_same(got, part)
            assert_same(broadcast(mine, src), parts[src])
            assert_same(broadcast(mine if rank == src else None, src, safe_mode=True), parts[src])
            assert_same(mine, before)

    everywhere(check)


def test_tensors_reduce(everywhere):
    def check(rank, size):
        ops = {"SUM": torch.sum, "PRODUCT": torch.prod, "MIN": torch.amin, "MAX": torch.amax}
        for dtype in DTYPES:
            for shape in [(), (0, 2), (5, 9)]:
                parts = [random_tensor(r, shape, dtype) for r in range(size)]
                stacked = torch.stack(parts).to(torch.float32 if dtype == torch.float16 else dtype)
                for op in list(ops)[: 2 if dtype.is_complex else 4]:
                    result = all_reduce(parts[rank], op)
                    assert_same(result, ops[op](stacked, 0).to(dtype))
                    result.zero_()
                    assert_same(parts[rank], random_tensor(rank, shape, dtype))

    everywhere(check)


def test_zero_dim_tensors(everywhere):
    def check(rank, size):
        mine = torch.tensor(float(rank), requires_grad=True)
        assert_same(all_gather(mine), torch.arange(float(size)))
        assert [each.shape for each in evenly_divisible_all_gather(mine, concat=False)] == [
            ()
        ] * size

    everywhere(check)


def test_one_ranks_bad_input_raises_the_same_error_on_all(everywhere):
    def check(rank, size):
        def on_last(bad, good):
            return bad if rank == size - 1 else good

        cases = [
            (TypeError, "not a list", lambda: all_gather(on_last([1], 1))),
            (TypeError, "not a str", lambda: all_reduce(on_last("a", 1))),
            (
                TypeError,
                "not a float",
                lambda: evenly_divisible_all_gather(on_last(1.0, torch.ones(1))),
            ),
            (ValueError, "op='MEAN'", lambda: all_reduce(1, on_last("MEAN", "SUM"))),
            (ValueError, "src=7", lambda: broadcast(1, on_last(7, 0))),
            (ValueError, "None", lambda: broadcast(on_last(None, 1), size - 1, safe_mode=True)),
            (ValueError, "None", lambda: broadcast(on_last(None, 1))),
        ]
        two = torch.ones(2, 2)
        mismatches = [
            ("float32 .*rank .: torch.int64", lambda: all_gather(on_last(two.long(), two))),
            (r"\(2, 2\).*\(2, 1\)", lambda: evenly_divisible_all_gather(on_last(two[:, :1], two))),
            (r"\(2, 2\).*\(1, 2\)", lambda: all_reduce(on_last(two[:1], two))),
            ("SUM.*MAX", lambda: all_reduce(1, on_last("MAX", "SUM"))),
            ("a number.*a string", lambda: all_gather(on_last("1", 1))),
            ("all_reduce.*barrier", on_last(d2dist.barrier, lambda: all_reduce(two))),
            ("disagree on src", lambda: broadcast(1, on_last(1, 0))),
            (r"\[0\].*\[1\]", lambda: d2dist.new_group(on_last([1], [0]))),
            ("distinct integer ranks", lambda: d2dist.new_group(on_last([9], [0]))),
        ]
        messages = []
        for kind, pattern, call in cases + [(ValueError, *each) for each in mismatches] * (
            size > 1
        ):
            with pytest.raises(kind, match=pattern) as raised:
                call()
            messages.append(str(raised.value))
            assert all_reduce(1) == size
        assert all_gather(str(messages)) == [str(messages)] * size

    everywhere(check)


@pytest.mark.parametrize("group", ["01", 1, [], [0, 0], [0.0], [True], [-1], [5]])
def test_a_bad_group_raises_locally(group):
    def check(rank):
        if rank == 1:
            with pytest.raises(ValueError, match="list of distinct integer ranks"):
                all_reduce(1, group=group)
        assert all_reduce(1) == 2

    on_ranks(2, check)
    with pytest.raises(ValueError, match="list of distinct integer ranks"):
        all_gather(1, group=group)


def test_groups():
    def check(rank):
        group = d2dist.new_group([0, 2])
        assert d2dist.new_group([2, 0]) is group
        members = [0, 2] if rank != 1 else [1]  # a non-member is on its own
        for named in (group, [0, 2]):
            assert all_gather(rank, named) == members
            assert all_reduce(torch.full((99,), rank), group=named)[0] == sum(members)
            assert all_gather(torch.full((99,), rank), named)[::99].tolist() == members
        assert all_reduce(1, group=dist.group.WORLD) == 3

    on_ranks(3, check)
    assert d2dist.new_group([0, 1]) == [0, 1]


def test_one_rank_only(everywhere):
    def check(rank, size):
        chosen = size - 1
        for with_barrier in (False, True):
            assert d2dist.one_rank_only(chosen, with_barrier)(abs)(-4) == (
                4 if rank == chosen else None
            )
            with pytest.raises(ValueError, match="rank=9"):
                d2dist.one_rank_only(9, with_barrier)(abs)(1)
        with pytest.raises(ZeroDivisionError if rank == chosen else RuntimeError, match="by zero"):
            d2dist.one_rank_only(chosen, with_barrier=True)(lambda: 1 / 0)()
        d2dist.barrier()

    everywhere(check)


def test_identity_without_a_launch(everywhere):
    def check(rank, size):
        assert (d2dist.get_rank(), d2dist.get_world_size()) == (rank, size)
        assert (d2dist.get_local_rank(), d2dist.get_nproc_per_node()) == (rank, size)
        assert (d2dist.get_node_rank(), d2dist.get_nnodes()) == (0, 1)
        assert d2dist.is_distributed() == (size > 1)
        assert d2dist.backend() == ("gloo" if dist.is_initialized() else None)
        assert d2dist.device().type == "cpu" or not dist.is_initialized()

    everywhere(check)


def test_identity_in_another_launchers_group(monkeypatch):
    def check(rank):
        for name, value in {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1}.items():
            monkeypatch.setenv(name, str(value))
        return d2dist.get_local_rank(), d2dist.get_node_rank(), d2dist.get_nnodes()

    assert on_ranks(2, check) == [(0, 0, 2), (0, 1, 2)]
