"""Describes values for their headers, and moves tensors as bytes, which suits every dtype."""

import math
import numbers
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from d2dist.distributed.headers import Group, Header

# JSON holds these dtypes exactly, so a tiny tensor of one can travel inside its header.
_INLINE = {"float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64"}
_MOST_INLINE = 3


def describe(value: Any, *kinds: str) -> Header:
    """A header for `value`, which must be of one of `kinds`: tensor, number or string."""
    if isinstance(value, torch.Tensor) and "tensor" in kinds:
        if value.layout != torch.strided or value.is_quantized or value.is_meta or value.is_nested:
            raise TypeError("it takes only dense tensors. Convert this one first.")
        dtype = str(value.dtype).removeprefix("torch.")
        header: Header = {"kind": "tensor", "dtype": dtype, "shape": list(value.shape)}
        if dtype in _INLINE and value.numel() <= _MOST_INLINE:
            header["values"] = value.flatten().tolist() if value.dim() else [value.item()]
        return header
    if isinstance(value, str) and "string" in kinds:
        return {"kind": "string", "value": str(value)}
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    if isinstance(value, bool | float) and "number" in kinds:
        return {"kind": "number", "value": value}
    if isinstance(value, numbers.Integral) and "number" in kinds:
        # Python refuses to write an integer of over 4,300 digits in decimal.
        return {"kind": "number", "hex": hex(int(value))}
    raise TypeError(f"it takes a {' or a '.join(kinds)}, not a {type(value).__name__}.")


def value_in(header: Header) -> Any:
    """The number or string that a header carries."""
    return int(header["hex"], 16) if "hex" in header else header["value"]


def collect(group: Group, headers: dict[int, Header], mine: Any) -> torch.Tensor:
    """The tensors of some ranks, flat and end to end, on the group's device.

    Each is sent straight into its place, so nothing is padded, and nothing is copied twice.

    Args:
        headers: the senders' headers, by their rank in the group. They agree on the dtype.
    """
    dtype = getattr(torch, next(iter(headers.values()))["dtype"])
    if all("values" in each for each in headers.values()):
        return torch.tensor([n for each in headers.values() for n in each["values"]], dtype=dtype)
    sizes = [math.prod(each["shape"]) for each in headers.values()]
    device = group.device if len(group.ranks) > 1 else mine.device
    joined = torch.empty(sum(sizes), dtype=dtype, device=device)
    transfers = []
    for (sender, header), part in zip(headers.items(), joined.split(sizes), strict=True):
        if sender == group.me:
            part.view(header["shape"]).copy_(mine.detach())
        if len(part) and len(group.ranks) > 1:
            raw, source = part.view(torch.uint8), group.ranks[sender]
            transfers.append(dist.broadcast(raw, source, group.handle, async_op=True))
    for transfer in transfers:
        transfer.wait()
    return joined
