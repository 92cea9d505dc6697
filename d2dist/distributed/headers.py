"""Before any payload moves, the ranks of a collective show each other what they were given.

Every rank then sees the same headers, so all raise the same error, and the group stays in step.
A header is JSON, large enough to carry a number or a tiny tensor, so those take one round.
"""

import json
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
import torch.distributed as dist

from d2dist.errors import first_few

Header = dict[str, Any]

_SLOT = 192
_LENGTH = 8
_ALONE = [0], 0, torch.device("cpu")

# Each group's layout is cached, since asking torch takes about as long as a small collective.
_layouts: MutableMapping[Any, tuple[list[int], int, torch.device]] = weakref.WeakKeyDictionary()


class Group:
    """The ranks of one collective. `group` is torch's, or None for this process alone."""

    def __init__(self, group: Any = None) -> None:
        self.handle = group
        if group is not None and group not in _layouts:
            # NCCL moves only what is on this rank's GPU. gloo does all that it can on the CPU.
            device = torch.device("cpu" if "cpu:" in dist.get_backend_config(group) else "cuda")
            _layouts[group] = dist.get_process_group_ranks(group), dist.get_rank(group), device
        self.ranks, self.me, self.device = _ALONE if group is None else _layouts[group]

    def exchange(self, call: str, describe: Callable[[], Header]) -> list[Header]:
        """Every rank's header. A TypeError or ValueError from `describe` is raised on all."""
        try:
            mine = {"call": call, **describe()}
        except (TypeError, ValueError) as error:
            mine = {"call": call, "error": str(error), "of_type": isinstance(error, TypeError)}
        headers = [mine] if len(self.ranks) == 1 else self._gather(mine)
        self.agree(headers, "which collective they called", lambda each: each["call"])
        for rank, each in zip(self.ranks, headers, strict=True):
            if "error" in each:
                kind = TypeError if each["of_type"] else ValueError
                raise kind(f"d2dist.{call} on rank {rank}: {each['error']}")
        return headers

    def agree(self, headers: list[Header], what: str, value: Callable[[Header], Any]) -> None:
        """Raise a ValueError that shows what each rank passed, unless all passed the same."""
        passed: dict[str, list[int]] = {}
        for rank, each in zip(self.ranks, headers, strict=True):
            passed.setdefault(str(value(each)), []).append(rank)
        if len(passed) > 1:
            shown = [f"rank {first_few(ranks, 6)}: {text}" for text, ranks in passed.items()]
            raise ValueError(f"The ranks disagree on {what}. All must match: {'; '.join(shown)}.")

    def _gather(self, header: Header) -> list[Header]:
        text = json.dumps(header).encode()
        message = len(text).to_bytes(_LENGTH, "little") + text
        slots = self._gather_bytes(message[:_SLOT], _SLOT)
        ends = [_LENGTH + int.from_bytes(slot[:_LENGTH], "little") for slot in slots]
        if max(ends) > _SLOT:
            slots = self._gather_bytes(message, max(ends))
        return [json.loads(slot[_LENGTH:end]) for slot, end in zip(slots, ends, strict=True)]

    def _gather_bytes(self, message: bytes, width: int) -> list[bytearray]:
        message, size = message.ljust(width, b"\0"), len(self.ranks)
        joined = bytearray(size * width)
        if self.device.type == "cpu" and width == _SLOT:
            # all_to_all takes one hop, and gloo's all_gather a ring. That halves a scalar's cost.
            copies = _view(bytearray(message * size))
            dist.all_to_all_single(_view(joined), copies, group=self.handle)
        else:
            everyone, mine = (_view(each).to(self.device) for each in (joined, bytearray(message)))
            dist.all_gather(list(everyone.chunk(size)), mine, group=self.handle)
            _view(joined).copy_(everyone)
        return [joined[start : start + width] for start in range(0, len(joined), width)]


def _view(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
