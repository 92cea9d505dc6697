"""Describes values for their envelopes, and moves tensors as bytes, which suits every dtype."""

import math
import numbers
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from d2dist.distributed.headers import Envelope, Team

# JSON holds these exactly.
_INLINE = {"float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64"}
_MOST_INLINE = 3


def describe(value: Any, *kinds: str) -> Envelope:
    """An envelope for `value`, which must be of one of `kinds`: tensor, number or string."""
    if isinstance(value, torch.Tensor) and "tensor" in kinds:
        if value.layout != torch.strided or value.is_quantized or value.is_meta or value.is_nested:
            raise TypeError("it takes only dense tensors. Convert this one first.")
        envelope: Envelope = {
            "kind": "tensor",
            "dtype": str(value.dtype)[6:],
            "shape": list(value.shape),
        }
        if envelope["dtype"] in _INLINE and value.numel() <= _MOST_INLINE:
            envelope["values"] = value.flatten().tolist() if value.dim() else [value.item()]
        return envelope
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


def value_in(envelope: Envelope) -> Any:
    """The number or string that an envelope carries."""
    return int(envelope["hex"], 16) if "hex" in envelope else envelope["value"]


def collect(team: Team, envelopes: dict[int, Envelope], mine: Any) -> torch.Tensor:
    """The tensors of some ranks, flat and end to end, on the team's device.

    Each is sent straight into its place, so nothing is padded, and nothing is copied twice.

    Args:
        envelopes: of the ranks that send, by their place in the team. They agree on the dtype.
    """
    dtype = getattr(torch, next(iter(envelopes.values()))["dtype"])
    if all("values" in each for each in envelopes.values()):
        return torch.tensor([n for each in envelopes.values() for n in each["values"]], dtype=dtype)
    sizes = [math.prod(each["shape"]) for each in envelopes.values()]
    device = team.device if len(team.ranks) > 1 else mine.device
    joined = torch.empty(sum(sizes), dtype=dtype, device=device)
    transfers = []
    for (sender, envelope), part in zip(envelopes.items(), joined.split(sizes), strict=True):
        if sender == team.me:
            part.view(envelope["shape"]).copy_(mine.detach())
        if len(part) and len(team.ranks) > 1:
            source = team.ranks[sender]
            transfers.append(
                dist.broadcast(part.view(torch.uint8), source, team.group, async_op=True)
            )
    for transfer in transfers:
        transfer.wait()
    return joined
