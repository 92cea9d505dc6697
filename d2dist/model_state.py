"""Undoes what passes outside the training leave in a model."""

import contextlib
import logging
import operator
import random
import zlib
from collections import deque
from collections.abc import Container, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from detectron2.utils.events import EventStorage
from torch import nn

from d2dist import rng

_LARGEST_CODEBOOK = 2**22
_WITH_SET_STATE: Any = torch.Generator, np.random.RandomState


@contextlib.contextmanager
def scratch_pass(*held: Any, iteration: int = 0, parameters: bool = True) -> Iterator[EventStorage]:
    """Passes inside draw from seed 0, log to the storage that this yields, and leave no trace.

    It puts back models' modes, buffers, attributes and generators, which a pass may change.
    Nothing plainer serves. `state_dict` misses attributes such as RetinaNet's loss normaliser. A
    deep copy of the model fails on a cached activation, and its closures still reach the original.
    So this notes what each module holds, two levels deep.

    Args:
        held: modules, tensors and containers.
        parameters: put small frozen ones back too.
    """
    with rng.seeded(0), EventStorage(iteration) as storage, contextlib.ExitStack() as undo:
        for each in held:
            for part in map(vars, each.modules()) if isinstance(each, nn.Module) else [each]:
                _put_back_later(part, undo, depth=2, parameters=parameters)
        yield storage


def _put_back_later(value: Any, undo: contextlib.ExitStack, depth: int, parameters: bool) -> None:
    value = value.bit_generator if isinstance(value, np.random.Generator) else value
    if isinstance(value, np.random.BitGenerator):
        undo.callback(setattr, value, "state", value.state)
    elif isinstance(value, _WITH_SET_STATE):
        undo.callback(value.set_state, value.get_state())
    elif type(value) is random.Random:
        undo.callback(value.setstate, value.getstate())
    elif _is_helper(value):
        _put_back_later(vars(value), undo, depth, parameters)
    elif _may_change(value) and (parameters or not isinstance(value, nn.Parameter)):
        undo.callback(_put_back_tensor, value, value.detach().clone())
    elif isinstance(value, dict | list | deque) and depth >= 0:
        undo.callback(_put_back_items, value, value.copy())
        for each in value.values() if isinstance(value, dict) else ():
            _put_back_later(each, undo, depth - 1, parameters)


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


def checksum(tensor: torch.Tensor) -> int:
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(flat.view(torch.uint8).numpy().data) if flat.numel() else 0
