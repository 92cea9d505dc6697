"""`dataloader.val_loss`: the mean losses on held-out data, with no trace left in the model."""

import contextlib
import itertools
import logging
import operator
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from torch import nn

from d2dist import rng

_LARGEST_CODEBOOK = 2**22


def mean_losses(model: nn.Module, loader: Iterable, iteration: int) -> dict[str, float]:
    """`val_loss` and `val_loss/NAME`, as means over all ranks' images. All must call this.

    Each call draws the same augmentations and samples, so that its results can be compared.
    """
    sums: Counter[str] = Counter()
    count = 0
    with _left_as_it_was(model), _seeded(), torch.no_grad(), EventStorage(iteration):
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


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with rng.preserved(), torch.random.fork_rng(gpus):
        rng.seed_all(0)
        if gpus:
            torch.cuda.manual_seed(0)
        yield


@contextlib.contextmanager
def _left_as_it_was(model: nn.Module) -> Iterator[None]:
    """Put back the model's modes, buffers and attributes, which a forward pass may change.

    Nothing plainer serves. `state_dict` misses attributes such as RetinaNet's loss normaliser. A
    deep copy of the model fails on a cached activation, and its closures still reach the original.
    So this notes what each module holds, two levels deep.
    """
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            _put_back_later(vars(module), undo, depth=2)
        yield


def _put_back_later(value: Any, undo: contextlib.ExitStack, depth: int) -> None:
    value = vars(value) if _is_helper(value) else value
    if _may_change(value):
        undo.callback(_put_back_tensor, value, value.detach().clone())
    elif isinstance(value, dict | list | deque) and depth >= 0:
        undo.callback(_put_back_items, value, value.copy())
        for each in value.values() if isinstance(value, dict) else ():
            _put_back_later(each, undo, depth - 1)


def _put_back_tensor(tensor: torch.Tensor, former: torch.Tensor) -> None:
    if tensor.shape == former.shape and not torch.equal(tensor, former):
        tensor.detach().copy_(former)


def _put_back_items(now: Any, former: Any) -> None:
    both = [[*each, *each.values()] if isinstance(each, dict) else each for each in (now, former)]
    if len(now) != len(former) or not all(map(operator.is_, *both)):
        now.clear()
        now.update(former) if isinstance(former, dict) else now.extend(former)


def _is_helper(value: Any) -> bool:
    shared = torch.Tensor, nn.Module, logging.Logger, Container, ModuleType, type
    return hasattr(value, "__dict__") and not isinstance(value, shared)


def _may_change(value: Any) -> bool:
    """Whether a pass may write to `value`. A small frozen parameter may be a codebook."""
    if isinstance(value, nn.Parameter):
        return not value.requires_grad and value.numel() <= _LARGEST_CODEBOOK
    return isinstance(value, torch.Tensor) and value.layout == torch.strided
