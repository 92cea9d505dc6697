"""The few numbers that the ranks tell each other in every step.

They travel through gloo, on d2dist's own group, so they never wait for a GPU.
"""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from d2dist.distributed import identity, world

Messages = dict[str, np.ndarray]


def exchange(**fields: int) -> Messages:
    """Each field's values in rank order. Every rank must call this, with the same fields.

    This is Bruck's all-gather, in which each round doubles what a rank knows. gloo's own takes a
    round for every rank, and on another thread, which alone costs a millisecond.
    """
    rank, ranks = identity.get_rank(), identity.get_world_size()
    rows = np.empty((ranks, len(fields)), np.int64)  # row n is that of the nth rank after this one
    rows[0], known = list(fields.values()), 1
    while known < ranks:
        count, group = min(known, ranks - known), world.own_group()
        theirs, own = torch.from_numpy(rows[known : known + count]), torch.from_numpy(rows[:count])
        receiving: Any = dist.irecv(theirs, (rank + known) % ranks, group)
        sending: Any = dist.isend(own, (rank - known) % ranks, group)
        receiving.wait()
        sending.wait()
        known += count
    return dict(zip(fields, rows[np.arange(ranks) - rank].T, strict=True))
