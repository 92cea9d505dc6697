"""Finds the rank that caused a fault, from what every rank reports afterwards."""

import dis
import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from d2dist.errors import D2DistError, first_few, too_large_in

# A backend also refuses wrong calls, in messages that name it. So its name alone proves nothing.
_BACKEND_ERROR = re.compile(
    r"gloo/transport/|connectFullMesh|nccl(System|Remote)Error|no socket interface"
    r"|NCCL communicator was aborted|collective operation timeout|NCCL timeout"
)
_ANY_SOCKETS_ERROR = re.compile(r"Connection (closed|reset) by peer|Socket Timeout")
_COMMUNICATES = re.compile(r"/(torch/(distributed|nn/parallel)/|d2dist/(launcher/|compat\.py))")
_NETWORK_ERROR_TYPES = ("DistNetworkError", "DistStoreError")  # from torch 2.2
_TIMED_OUT = re.compile(r"[Tt]imed? ?out")
_MOST_NAMED = 4

State = Literal[
    "running",  # the rank answered, from outside any collective
    "waiting",  # it answered, from inside a collective
    "silent",  # it did not answer
    "returned",  # it left in good order
    "died",  # its connection closed without a report
    "refused",  # it raised an error whose message says it all
    "raised",  # it raised anything else
    "timed out",  # its collective timed out, which is usually another rank's doing
    "cut off",  # it could not reach another rank, which is usually that rank's doing
]


class GroupError(RuntimeError):
    """The rendezvous succeeded, but a process group could not be made."""


@dataclass(frozen=True)
class Report:
    state: State
    text: str = ""  # the exception, or the stack of a rank that has none
    collectives: int | None = None  # how many the rank has entered on the default group
    too_large: int = 0  # the images in its pass, if that ran out of memory


@dataclass(frozen=True)
class Diagnosis:
    text: str
    frozen: bool = False  # some rank will not end by itself
    too_large: int = 0  # the images in a pass, if a rank's ran out of memory


def is_network_error(error: BaseException) -> bool:
    """Whether a backend or the store could not reach another rank, or gave up waiting for it."""
    if not isinstance(error, RuntimeError):
        return False
    origin = error.__traceback__
    while origin and origin.tb_next:
        origin = origin.tb_next
    if origin is None or _COMMUNICATES.search(origin.tb_frame.f_code.co_filename):
        return describes_network(error)
    # A backend's C++ error can surface in a user's code, in `.backward()`, `.wait()` or `.item()`.
    # It has the same type as a user's `raise RuntimeError`, and can have the same text. Only the
    # opcode tells them apart: an error from C++ never comes from a `raise` statement.
    raised = dis.opname[origin.tb_frame.f_code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
    return not raised and _names_backend(error)


def describes_network(error: RuntimeError) -> bool:
    """Whether an error that is known to come from a backend or the store is a network error."""
    return _names_backend(error) or bool(_ANY_SOCKETS_ERROR.search(str(error)))


def _names_backend(error: RuntimeError) -> bool:
    return type(error).__name__ in _NETWORK_ERROR_TYPES or bool(_BACKEND_ERROR.search(str(error)))


def report_of(error: BaseException) -> Report:
    text = "".join(traceback.format_exception_only(error)).strip()[:4000]
    if isinstance(error, D2DistError):
        return Report("refused", str(error))
    if isinstance(error, GroupError):
        return Report("cut off", str(error))
    if is_network_error(error):
        return Report("timed out" if _TIMED_OUT.search(text) else "cut off", text)
    return Report("raised", text, too_large=too_large_in(error))


def death_of(name: str) -> str:
    return f"{name} was killed, or crashed. If nobody ended it, check for lack of memory."


def _furthest_behind(ranks: list[int], reports: Mapping[int, Report]) -> list[int]:
    """The `ranks` that have entered the fewest collectives. The others only wait for those."""
    counts = {rank: count for rank in ranks if (count := reports[rank].collectives) is not None}
    return [rank for rank in ranks if rank not in counts or counts[rank] == min(counts.values())]


def diagnose(reports: Mapping[int, Report], name: Callable[[int], str]) -> str:
    """Say what went wrong. One fault makes other ranks fail too, so causes are looked for first."""

    def having(*states: State) -> list[int]:
        return sorted(rank for rank, report in reports.items() if report.state in states)

    def named(ranks: list[int]) -> str:
        return first_few([name(rank) for rank in ranks], _MOST_NAMED)

    if ranks := having("raised", "refused"):
        first = reports[ranks[0]]
        alike = [rank for rank in ranks if reports[rank] == first]
        if first.state == "raised":
            return f"{named(alike)} raised {first.text}"
        return first.text if len(alike) == len(reports) else f"{named(alike)}: {first.text}"
    if ranks := having("died"):
        return death_of(named(ranks))
    waited = having("timed out")
    # With no collective failed, the reports are those of ranks whose step has taken too long.
    if (waited or not having("cut off")) and (
        ranks := having("running", "silent") or having("waiting")
    ):
        ranks = _furthest_behind(ranks, reports)
        stacks = [
            f"\nStack of {name(rank)}:\n{reports[rank].text.rstrip()}"
            if reports[rank].text
            else f"\n{name(rank)} does not answer: it is frozen, or holds the GIL."
            for rank in ranks[:_MOST_NAMED]
        ]
        why = f"{named(waited)} timed out waiting for it" if waited else "the step has timed out"
        return (
            f"{named(ranks)} is stuck: {why}. If it is only slow, raise d2dist.launch.timeout_s "
            f"(in an evaluation, eval_timeout_s).{''.join(stacks)}"
        )
    failed = waited or having("cut off")
    if ranks := having("returned"):
        return (
            f"{named(ranks)} returned while {named(failed)} waited for it in a collective. All "
            f"ranks must make the same collective calls."
        )
    return f"{name(failed[0])} could not reach the others: {reports[failed[0]].text}"
