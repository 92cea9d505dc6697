"""The few numbers that the ranks tell each other in every step.

They travel through gloo, on d2dist's own group, so they never wait for a GPU.
"""

import numpy as np
import torch
import torch.distributed as dist

from d2dist.distributed import identity, world

Messages = dict[str, np.ndarray]


def exchange(**fields: int) -> Messages:
    """Each field's values in rank order, from one all-gather. All ranks give the same fields."""
    own = np.array(list(fields.values()), np.int64)
    everyone = np.tile(own, (identity.get_world_size(), 1))
    if identity.is_distributed():
        rows = list(torch.from_numpy(everyone))
        dist.all_gather(rows, torch.from_numpy(own), group=world.own_group())
    return dict(zip(fields, everyone.T, strict=True))
