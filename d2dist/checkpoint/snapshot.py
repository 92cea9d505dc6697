"""A copy of a checkpoint's contents, which stays as it is while training goes on."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch


class Snapshots:
    """Copies a checkpoint's contents into host memory. Each copy overwrites the one before.

    The memory is reused because getting fresh pages costs more than the copy itself.
    """

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []

    def reserve(self, sizes: Iterable[int]) -> None:
        """Have the memory ready for storages of these sizes, in bytes."""
        self._buffers = [torch.empty(size, dtype=torch.uint8) for size in sizes]
        for each in self._buffers:
            each.numpy().fill(0)  # with NumPy, which starts no threads

    def take(self, contents: Any) -> Any:
        free, buffers = defaultdict(list), {}
        while self._buffers:
            free[len(self._buffers[-1])].append(self._buffers.pop())
        for key, storage in storages_in(contents).items():
            spare = free[storage.nbytes()]
            buffers[key] = spare.pop() if spare else torch.empty(len(storage), dtype=torch.uint8)
            buffers[key].untyped_storage().copy_(storage)
        self._buffers = list(buffers.values())
        # Views stay views, so tied weights are written once, as torch.save would write them.
        copies = {
            id(each): torch.empty(0, dtype=each.dtype).set_(
                buffers[_key(each)].untyped_storage(),
                each.storage_offset(),
                each.shape,
                each.stride(),
            )
            for each in plain_tensors(contents)
        }
        return copy.deepcopy(contents, copies)


def on_the_cpu(contents: Any) -> Any:
    """`contents` with every tensor in its dicts, lists and tuples moved to the CPU."""
    moved = {id(each): each.detach().cpu() for each in _tensors(contents)}
    return copy.deepcopy(contents, moved)


def storages_in(contents: Any) -> dict[tuple, torch.UntypedStorage]:
    return {_key(each): each.untyped_storage() for each in plain_tensors(contents)}


def plain_tensors(contents: Any) -> Iterator[torch.Tensor]:
    return filter(_is_plain, _tensors(contents))


def _tensors(contents: Any) -> Iterator[torch.Tensor]:
    if isinstance(contents, torch.Tensor):
        yield contents
    elif isinstance(contents, Mapping | list | tuple):
        for each in contents.values() if isinstance(contents, Mapping) else contents:
            yield from _tensors(each)


def _is_plain(value: Any) -> bool:
    """Whether `value` is a tensor that its storage, shape and strides describe in full."""
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided
    return is_dense and not (value.is_quantized or value.is_meta or value.is_conj())


def _key(tensor: torch.Tensor) -> tuple:
    return tensor.device, tensor.untyped_storage().data_ptr(), tensor.dtype
