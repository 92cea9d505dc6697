"""Collectives that check what every rank passed, so that a mismatch is an error and not a hang.

Each works the same in one process as in many. Results are new values on the input's device,
without gradients. Bad input on any rank raises the same error on all, and the group still works.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from d2dist import compat
from d2dist.distributed import identity
from d2dist.distributed.groups import as_group
from d2dist.distributed.headers import Group, Header
from d2dist.distributed.payloads import collect, describe, value_in
from d2dist.errors import is_int

P = ParamSpec("P")
T = TypeVar("T")


def _keeping_nan(pick: Callable[[list], Any]) -> Callable[[list], Any]:
    # Python's min and max keep or lose a NaN by its position.
    return lambda values: math.nan if any(value != value for value in values) else pick(values)


# Each op on a list of numbers, and along a tensor's dimension.
_OPS: dict[str, tuple[Callable, Callable]] = {
    "SUM": (sum, torch.sum),
    "MIN": (_keeping_nan(min), torch.amin),
    "MAX": (_keeping_nan(max), torch.amax),
    "PRODUCT": (math.prod, torch.prod),
}
_NO_ARITHMETIC = ("uint16", "uint32", "uint64", "float8", "float4", "complex32", "bits")


def all_reduce(tensor: Any, op: str = "SUM", group: Any = None) -> Any:
    """The SUM, MIN, MAX or PRODUCT of every rank's number or tensor. An int stays exact."""
    group = as_group(group)

    def header() -> Header:
        described = describe(tensor, "tensor", "number")
        if not isinstance(op, str) or op not in _OPS:
            raise ValueError(f"op={op!r} is not one of {', '.join(_OPS)}.")
        dtype = described.get("dtype", "")
        if dtype.startswith(_NO_ARITHMETIC) or ("complex" in dtype and op in ("MIN", "MAX")):
            raise TypeError(f"torch has no {op} of {dtype}. Convert the tensor first.")
        return {"op": op, **described}

    headers = group.exchange("all_reduce", header)
    group.agree(headers, "the op", lambda each: each["op"])
    _agree_on_type(group, headers, slice(None))
    on_numbers, on_tensors = _OPS[op]
    if not isinstance(tensor, torch.Tensor):
        return on_numbers([value_in(each) for each in headers])
    if len(group.ranks) == 1:
        return tensor.detach().clone()
    if "values" in headers[0] or not compat.reduces_natively(headers[0]["dtype"]):
        parts = collect(group, dict(enumerate(headers)), tensor)  # and reduced on each rank
        if tensor.dim():
            parts = parts.view(len(headers), *tensor.shape)
        if parts.dtype == torch.float16:  # older torch has no product of these on the CPU
            parts = parts.float()
        return on_tensors(parts, 0).to(tensor.device, tensor.dtype)
    result = tensor.detach().to(group.device, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(result, getattr(dist.ReduceOp, op), group.handle)
    return result.to(tensor.device)


def all_gather(tensor: Any, group: Any = None) -> Any:
    """Every rank's number or string in a list, or their tensors joined along dimension 0."""
    group = as_group(group)
    headers = group.exchange("all_gather", lambda: describe(tensor, "tensor", "number", "string"))
    _agree_on_type(group, headers, slice(1, None))
    if isinstance(tensor, torch.Tensor):
        return _join(group, headers, tensor)
    return [value_in(each) for each in headers]


def evenly_divisible_all_gather(data: torch.Tensor, concat: bool = True) -> Any:
    """Every rank's tensor, joined or in a list. First dimensions may differ, and may be 0."""
    group = as_group(None)
    headers = group.exchange("evenly_divisible_all_gather", lambda: describe(data, "tensor"))
    _agree_on_type(group, headers, slice(1, None))
    joined = _join(group, headers, data)
    if concat:
        return joined
    parts = joined.split([_rows(each) for each in headers])
    return [part.view(each["shape"]) for part, each in zip(parts, headers, strict=True)]


def broadcast(tensor: Any, src: int = 0, safe_mode: bool = False) -> Any:
    """Rank `src`'s number, string or tensor.

    The other ranks pass a value of the same kind, or with `safe_mode` anything at all. A rank
    that passes no tensor gets the result on `d2dist.device()`.
    """
    group = as_group(None)

    def header() -> Header:
        _require_rank("src", src)
        if group.me != src and safe_mode:
            return {"src": int(src)}
        if tensor is None:
            fix = "Pass a value." if group.me == src else "Pass a placeholder, or safe_mode=True."
            raise ValueError(f"it was given None, and the source is rank {src}. {fix}")
        described = describe(tensor, "tensor", "number", "string")
        if group.me != src:  # a placeholder's content need not travel
            described = {k: v for k, v in described.items() if k in ("kind", "dtype", "shape")}
        return {"src": int(src), **described}

    headers = group.exchange("broadcast", header)
    group.agree(headers, "src", lambda each: each["src"])
    sent = headers[src]
    _agree_on_type(group, [each if "kind" in each else sent for each in headers], slice(1, None))
    if sent["kind"] != "tensor":
        return value_in(sent)
    device = tensor.device if isinstance(tensor, torch.Tensor) else identity.device()
    return collect(group, {src: sent}, tensor).view(sent["shape"]).to(device)


def barrier() -> None:
    """Wait for all ranks."""
    as_group(None).exchange("barrier", dict)


def one_rank_only(
    rank: int = 0, with_barrier: bool = False
) -> Callable[[Callable[P, T]], Callable[P, T | None]]:
    """A decorator that runs the function on `rank` alone. The other ranks get None.

    With `with_barrier` they wait for it, and raise a RuntimeError if it raised.
    """
    if callable(rank):
        raise TypeError("one_rank_only needs its parentheses: write @one_rank_only().")

    def decorate(function: Callable[P, T]) -> Callable[P, T | None]:
        def wait(failure: str = "") -> None:
            def header() -> Header:
                _require_rank("rank", rank)
                return {"rank": int(rank), "failure": failure}

            group = as_group(None)
            headers = group.exchange("one_rank_only", header)
            group.agree(headers, "the chosen rank", lambda each: each["rank"])
            if headers[rank]["failure"] and group.me != rank:
                name = getattr(function, "__name__", function)
                raise RuntimeError(f"{name} raised on rank {rank}: {headers[rank]['failure']}")

        @functools.wraps(function)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
            chosen = identity.get_rank() == rank
            if not with_barrier:
                _require_rank("rank", rank)
                return function(*args, **kwargs) if chosen else None
            try:
                result = function(*args, **kwargs) if chosen else None
            except BaseException as error:
                wait(f"{type(error).__name__}: {error}")
                raise
            wait()
            return result

        return guarded

    return decorate


def _require_rank(name: str, rank: Any) -> None:
    size = identity.get_world_size()
    if not (is_int(rank) and 0 <= rank < size):
        raise ValueError(f"{name}={rank!r} is not a rank from 0 to {size - 1}.")


def _agree_on_type(group: Group, headers: list[Header], dimensions: slice) -> None:
    def matters(each: Header) -> Any:
        return each["kind"], each.get("dtype"), each.get("shape", [])[dimensions]

    def shown(each: Header) -> str:
        if each["kind"] != "tensor":
            return f"a {each['kind']}"
        return f"torch.{each['dtype']} of shape {tuple(each['shape'])}"

    if any(matters(each) != matters(headers[0]) for each in headers[1:]):
        shape = "shape" if dimensions.start is None else "shape after dimension 0"
        group.agree(headers, f"the type, dtype or {shape} in {headers[0]['call']}", shown)


def _rows(header: Header) -> int:
    return header["shape"][0] if header["shape"] else 1


def _join(group: Group, headers: list[Header], mine: torch.Tensor) -> torch.Tensor:
    joined = collect(group, dict(enumerate(headers)), mine)
    return joined.view(sum(map(_rows, headers)), *mine.shape[1:]).to(mine.device)
