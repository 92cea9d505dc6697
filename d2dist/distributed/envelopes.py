"""Before any payload moves, the ranks of a collective show each other what they were given.

Every rank then sees the same envelopes, so all raise the same error, and the group stays in step.
An envelope is JSON, large enough to carry a number or a tiny tensor, so those take one round.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

Envelope = dict[str, Any]

_SLOT = 192
_LENGTH = 8
_MOST_SHOWN = 6
_ERRORS = {"TypeError": TypeError, "ValueError": ValueError}


class Team:
    """The ranks of one collective. With no group, that is this process alone."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.ranks = [0] if group is None else dist.get_process_group_ranks(group)
        self.me = 0 if group is None else dist.get_rank(group)
        # NCCL moves only what is on this rank's GPU. gloo does all that it can on the CPU.
        on_gpu = group is not None and "cpu:" not in dist.get_backend_config(group)
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        )

    def exchange(self, call: str, describe: Callable[[], Envelope]) -> list[Envelope]:
        """Every rank's envelope. A TypeError or ValueError from `describe` is raised on all."""
        try:
            mine = {"call": call, **describe()}
        except (TypeError, ValueError) as error:
            kind = "TypeError" if isinstance(error, TypeError) else "ValueError"
            mine = {"call": call, "error": [kind, str(error)]}
        envelopes = [mine] if len(self.ranks) == 1 else self._gather(mine)
        self.agree(envelopes, "which collective they called", lambda each: each["call"])
        for rank, each in zip(self.ranks, envelopes, strict=True):
            if "error" in each:
                kind, text = each["error"]
                raise _ERRORS[kind](f"d2dist.{call} on rank {rank}: {text}")
        return envelopes

    def agree(self, envelopes: list[Envelope], what: str, value: Callable[[Envelope], Any]) -> None:
        """Raise a ValueError that shows what each rank passed, unless all passed the same."""
        passed: dict[str, list[int]] = {}
        for rank, each in zip(self.ranks, envelopes, strict=True):
            passed.setdefault(str(value(each)), []).append(rank)
        if len(passed) > 1:
            shown = [
                f"rank {', '.join(map(str, ranks[:_MOST_SHOWN]))}"
                f"{' and others' if ranks[_MOST_SHOWN:] else ''}: {text}"
                for text, ranks in passed.items()
            ]
            raise ValueError(f"The ranks disagree on {what}. All must match: {'; '.join(shown)}.")

    def _gather(self, envelope: Envelope) -> list[Envelope]:
        text = json.dumps(envelope, separators=(",", ":")).encode()
        message = len(text).to_bytes(_LENGTH, "little") + text
        slots = self._gather_bytes(message[:_SLOT], _SLOT)
        ends = [_LENGTH + int.from_bytes(slot[:_LENGTH], "little") for slot in slots]
        if max(ends) > _SLOT:
            slots = self._gather_bytes(message, max(ends))
        return [json.loads(slot[_LENGTH:end]) for slot, end in zip(slots, ends, strict=True)]

    def _gather_bytes(self, message: bytes, width: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(message.ljust(width, b"\0")), dtype=torch.uint8)
        everyone = torch.empty(len(self.ranks) * width, dtype=torch.uint8, device=self.device)
        dist.all_gather_into_tensor(everyone, mine.to(self.device), group=self.group)
        joined = everyone.cpu().numpy().tobytes()
        return [joined[start : start + width] for start in range(0, len(joined), width)]
