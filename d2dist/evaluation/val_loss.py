"""`dataloader.val_loss`: the mean losses on held-out data, with no trace left in the model."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from detectron2.utils import comm
from torch import nn

from d2dist.model_state import scratch_pass


def mean_losses(model: nn.Module, loader: Iterable, iteration: int) -> dict[str, float]:
    """`val_loss` and `val_loss/NAME`, as means over all ranks' images. All must call this.

    Each call draws the same augmentations and samples, so that its results can be compared.
    """
    sums: Counter[str] = Counter()
    count = 0
    with scratch_pass(model, iteration=iteration), torch.no_grad():
        model.train()
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()  # a batch of one has no useful statistics
        for batch, images in _in_step(loader):
            losses = model(batch)
            named = losses.items() if isinstance(losses, dict) else [("total_loss", losses)]
            sums.update({name: images * float(loss) for name, loss in named if images})
            count += images
    total: Counter[str] = Counter()
    for part in comm.all_gather(sums):
        total.update(part)
    count = sum(comm.all_gather(count))
    means = {f"val_loss/{name}": each / count for name, each in total.items()}
    return {"val_loss": sum(means.values()), **means} if count else {}


def _in_step(loader: Iterable) -> Iterator[tuple[Any, int]]:
    """Batches and their lengths. A rank that has run out borrows a batch, with a length of 0.

    All ranks must run equally many, since a loss may call a collective.
    """
    for batch in itertools.chain(loader, itertools.repeat(None)):
        have = comm.all_gather(batch is not None)
        if not any(have):
            return
        if not all(have):
            lent = comm.all_gather(batch if comm.get_rank() == have.index(True) else None)
        if batch is None:
            yield lent[have.index(True)], 0
        else:
            yield batch, len(batch) if isinstance(batch, list) else 1
