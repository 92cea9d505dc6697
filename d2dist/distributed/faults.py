"""From what every rank reports after a fault, to the one rank that caused it."""

import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from d2dist.errors import D2DistError

_FROM_A_BACKEND = re.compile(
    r"gloo[/\]]|NCCL|c10d|Connection (closed|reset) by peer|Socket Timeout"
)
_TIMED_OUT = re.compile(r"[Tt]imed? ?out")
_MOST_NAMED = 4

State = Literal[
    "running",  # it answered, from outside any collective
    "waiting",  # it answered, from inside one
    "silent",  # it did not answer
    "returned",  # it left in good order
    "died",  # it left without a word
    "refused",  # it raised an error whose message says it all
    "raised",  # it raised anything else
    "timed out",  # a collective failed, which is usually another rank's doing
    "cut off",  # likewise
]


class GroupError(RuntimeError):
    """The ranks met, but a process group could not be made."""


@dataclass(frozen=True)
class Report:
    state: State
    text: str = ""  # the exception, or the stack of a rank that has none


def report_of(error: BaseException) -> Report:
    text = "".join(traceback.format_exception_only(error)).strip()[:4000]
    if isinstance(error, D2DistError):
        return Report("refused", str(error))
    if isinstance(error, GroupError):
        return Report("cut off", str(error))
    from_torch = type(error).__module__.startswith("torch.distributed")
    if isinstance(error, RuntimeError) and (from_torch or _FROM_A_BACKEND.search(text)):
        return Report("timed out" if _TIMED_OUT.search(text) else "cut off", text)
    return Report("raised", text)


def death_of(name: str) -> str:
    return f"{name} was killed, or crashed. If nobody ended it, check for lack of memory."


def verdict(reports: Mapping[int, Report], name: Callable[[int], str]) -> str:
    """What went wrong. One fault makes the others fail too, so causes come before effects."""

    def having(*states: State) -> list[int]:
        return sorted(rank for rank, report in reports.items() if report.state in states)

    def named(ranks: list[int]) -> str:
        more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
        return ", ".join(map(name, ranks[:_MOST_NAMED])) + more

    if ranks := having("raised", "refused"):
        first = reports[ranks[0]]
        alike = [rank for rank in ranks if reports[rank] == first]
        if first.state == "raised":
            return f"{named(alike)} raised {first.text}"
        return first.text if len(alike) == len(reports) else f"{named(alike)}: {first.text}"
    if ranks := having("died"):
        return death_of(named(ranks))
    waited = having("timed out")
    if waited and (ranks := having("running", "silent") or having("waiting")):
        stacks = [
            f"\nStack of {name(rank)}:\n{reports[rank].text.rstrip()}"
            if reports[rank].text
            else f"\n{name(rank)} does not answer: it is frozen, or holds Python's lock."
            for rank in ranks[:_MOST_NAMED]
        ]
        return (
            f"{named(ranks)} is stuck: {named(waited)} timed out waiting for it. If it is only "
            f"slow, raise d2dist.launch.timeout_s (in scoring, eval_timeout_s).{''.join(stacks)}"
        )
    failed = waited or having("cut off")
    if ranks := having("returned"):
        return (
            f"{named(ranks)} returned while {named(failed)} waited for it in a collective. All "
            f"ranks must make the same collective calls."
        )
    return f"{name(failed[0])} could not reach the others: {reports[failed[0]].text}"
