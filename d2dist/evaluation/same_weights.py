"""Has all ranks evaluate the main rank's weights and buffers, which are those of the checkpoint."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from d2dist.distributed.shared_errors import on_all_ranks, on_main_rank
from d2dist.model_state import checksum


@contextlib.contextmanager
def as_on_the_main_rank(model: nn.Module) -> Iterator[dict[str, int]]:
    """Yields the tensors' checksums. Each rank gets its own BatchNorm statistics back after."""
    state = model.state_dict().items()
    tensors = {k: v for k, v in state if type(v) is torch.Tensor and v.layout == torch.strided}
    main, *others = on_all_ranks(lambda: {name: checksum(each) for name, each in tensors.items()})
    names = [name for name in main if any(each.get(name) != main[name] for each in others)]
    wanted = on_main_rank(lambda: {name: tensors[name].cpu().clone() for name in names})
    own = {
        k: tensors[k].cpu().clone()
        for k in names
        if k in tensors and tensors[k].shape == wanted[k].shape
    }
    _load(model, {name: wanted[name] for name in own})
    try:
        yield main
    finally:
        _load(model, own)


def _load(model: nn.Module, values: dict[str, torch.Tensor]) -> None:
    state = model.state_dict() if values else {}  # anew, since the model may have changed device
    for name, value in values.items():
        state[name].copy_(value)
