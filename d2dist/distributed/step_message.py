"""The few numbers that the ranks tell each other in every step.

They travel through gloo, on d2dist's own group, so they never wait for a GPU.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from d2dist.distributed import identity, world

Messages = dict[str, np.ndarray]

_FAN_OUT = 8


def exchange(floats: Mapping[str, float] = {}, /, **integers: int) -> Messages:
    """Each field's values in rank order. Every rank must call this, with the same fields.

    The rows go up a wide tree, and the whole table comes down it. That takes two messages for each
    rank, where gloo's own all-gather takes one for each pair of ranks.
    """
    rank, ranks, split = identity.get_rank(), identity.get_world_size(), len(integers)
    rows = np.empty((ranks, split + len(floats)), np.int64)
    rows[rank, :split] = list(integers.values())
    rows.view(np.float64)[rank, split:] = list(floats.values())
    parent, end, children = _place_in_the_tree(rank, ranks)
    table, group = torch.from_numpy(rows), world.own_group()
    _wait([dist.irecv(table[child.start : child.stop], child.start, group) for child in children])
    if rank:
        # The table comes only once the parent has these rows, so it cannot overwrite them early.
        _wait([dist.irecv(table, parent, group), dist.isend(table[rank:end], parent, group)])
    _wait([dist.isend(table, child.start, group) for child in children])
    columns = *rows.T[:split], *rows.view(np.float64).T[split:]
    return dict(zip([*integers, *floats], columns, strict=True))


def _place_in_the_tree(rank: int, ranks: int) -> tuple[int, int, list[range]]:
    """The rank's parent, the end of the ranks in its subtree, and the ranks in each child's."""
    span, children = 1, []
    while span < ranks and rank % (span * _FAN_OUT) == 0:
        starts = range(rank + span, min(ranks, rank + span * _FAN_OUT), span)
        children += [range(start, min(ranks, start + span)) for start in starts]
        span *= _FAN_OUT
    return rank - rank % (span * _FAN_OUT), min(ranks, rank + span), children


def _wait(requests: list[Any]) -> None:
    for request in requests:
        request.wait()
