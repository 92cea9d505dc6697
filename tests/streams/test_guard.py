import numpy as np
import pytest
import torch

from d2dist import SplitError
from d2dist.streams.guard import SAMPLES, fingerprint, refuse_overlap


def prints(size, order_seed, part):
    """What 2 ranks x 2 workers see first of an endless stream that reshuffles each epoch."""

    def stream(rank, worker):
        rng = np.random.default_rng(order_seed(rank))
        epochs = [part(rng.permutation(size), rank, worker) for _ in range(1 + 1000 // size * 2)]
        return np.concatenate(epochs)[:SAMPLES].tolist()

    return [[stream(rank, worker) for worker in range(2)] for rank in range(2)]


@pytest.mark.parametrize("size", [4, 7, 41, 400, 1001, 20_000])
@pytest.mark.parametrize("seed", range(5))
def test_a_correct_stream_passes_even_when_it_has_gone_round(size, seed):
    refuse_overlap(prints(size, lambda _: seed, lambda order, r, w: order[r::2][w::2]))


@pytest.mark.parametrize("size", [41, 400, 1001, 10_000])
@pytest.mark.parametrize("seed", range(5))
def test_a_seed_for_each_rank_overlaps_in_part(size, seed):
    with pytest.raises(SplitError, match=r"ranks . and \d\. .*one seed"):
        refuse_overlap(prints(size, lambda r: [seed, r], lambda order, r, w: order[r::2][w::2]))


@pytest.mark.parametrize(
    ("part", "call"),
    [
        (lambda order, r, w: order, r"split_by_worker\(d2dist.split_by_rank\(dataset"),
        (lambda order, r, w: order[r::2], r"with d2dist.split_by_worker\(dataset"),
        (lambda order, r, w: order[w::2], r"with d2dist.split_by_rank\(dataset"),
    ],
)
def test_the_call_to_add_is_named(part, call):
    with pytest.raises(SplitError, match=call):
        refuse_overlap(prints(100, lambda _: 0, part))


def test_fingerprints_follow_content_and_not_addresses():
    class Box:
        def __init__(self, value):
            self.value = value

    def item(value):
        return {"image": torch.zeros(2, 2).T, "more": [Box(np.full(2000, value)), b"x", object()]}

    assert fingerprint(item(1)) == fingerprint(item(1)) != fingerprint(item(2))
    assert fingerprint({"image_id": 1, "noise": 0.1}) == fingerprint({"image_id": 1, "noise": 0.2})
    assert fingerprint({"file_name": "a", "tile": 1}) != fingerprint({"file_name": "a", "tile": 2})
