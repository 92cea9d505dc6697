"""The meeting's host. It gathers the ranks, then keeps a line to each to see who fails first.

A rank sends it one message to arrive and one to leave, however large the world is.
"""

import asyncio
import contextlib
import dataclasses
import socket

from d2dist.cluster.placement import Placement
from d2dist.cluster.topology import Arrival, Roster, seat
from d2dist.errors import LaunchError
from d2dist.launcher import connection, diagnosis, interfaces
from d2dist.launcher.diagnosis import Report

_HELLO_S = 30
# After a fault: how long its effects get to show, and how long a rank gets to answer.
_SETTLE_S = 0.5
INQUIRY_S = 3
_MOST_NAMED = 8


class Hub:
    def __init__(self, placement: Placement, listener: socket.socket) -> None:
        self._placement = placement
        self._listener = listener
        self._arrivals: dict[int, Arrival] = {}
        self._lines: dict[int, connection.Connection] = {}
        self._roster: Roster | None = None
        self._reports: dict[int, Report] = {}
        self._returned: set[int] = set()
        self._inquiry: asyncio.Task | None = None
        self._failure: bytes | None = None

    async def start(self) -> None:
        # On a duplicate, because torch's store takes the port over once everyone is here.
        self._server = await asyncio.start_server(
            self._serve, sock=self._listener.dup(), limit=connection.LONGEST_LINE, backlog=4096
        )

    def close(self) -> None:
        self._server.close()

    def busy_ranks(self) -> set[int]:
        """The ranks that have not left in good order."""
        return self._arrivals.keys() - self._returned

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        line = connection.Connection(reader, writer)
        try:
            arrival = await self._greet(line)
            if arrival is not None and self._admit(arrival, line):
                while message := await line.receive():
                    self._handle(arrival.rank, message)
                self._on_gone(arrival.rank)
        except asyncio.CancelledError:  # the hub is closing
            pass
        finally:
            line.close()

    async def _greet(self, line: connection.Connection) -> Arrival | None:
        """The hub speaks first, so that a rank never sends a byte to someone else's server."""
        line.send("hub", password=connection.password(self._placement.run_id, "hub"))
        with contextlib.suppress(asyncio.TimeoutError, KeyError, TypeError):
            hello = await asyncio.wait_for(line.receive(), _HELLO_S)
            if hello and hello["password"] == connection.password(self._placement.run_id, "rank"):
                return Arrival(**hello["arrival"])
        return None

    def _admit(self, new: Arrival, line: connection.Connection) -> bool:
        if self._roster is not None:
            return False
        mine = self._placement
        if new.world_size != mine.world_size:
            self._fail(
                f"Rank {new.rank} ({new.node}) expects {new.world_size} ranks, but rank "
                f"{mine.rank} expects {mine.world_size}. Give every node the same --num-gpus and "
                f"--num-machines."
            )
        elif new.rank in self._arrivals:
            self._fail(
                f"Two processes claim rank {new.rank}, on {self._arrivals[new.rank].node} and "
                f"{new.node}. Give each machine its own --machine-rank, and each run its own port."
            )
        if self._failure is not None:
            line.send_encoded(self._failure)
            return False
        self._arrivals[new.rank], self._lines[new.rank] = new, line
        if len(self._arrivals) == mine.world_size:
            self._server.close()
            try:
                self._roster = seat([self._arrivals[rank] for rank in range(mine.world_size)])
            except LaunchError as error:
                self._fail(str(error))
            else:
                roster, address = dataclasses.asdict(self._roster), self._routable_address()
                self._tell_all("roster", roster=roster, hub=mine.rank, address=address)
        return True

    def _routable_address(self) -> str | None:
        """An address at which another node has reached this one."""
        used = (interfaces.routable_ipv4(line.own_address) for line in self._lines.values())
        return next(filter(None, used), None)

    def _handle(self, rank: int, message: connection.Message) -> None:
        kind = message.pop("kind")
        if kind == "report":
            self._on_report(rank, Report(**message))
        elif kind == "give up" and self._roster is None:
            self._fail(f"{self._absentees()} never arrived {message['context']}")
        elif kind == "any fault?" and self._inquiry is None:  # otherwise its diagnosis answers
            self._lines[rank].send("no fault")
        elif kind in ("notice", "exit"):
            self._tell_all(kind, **message)

    def _absentees(self) -> str:
        known = {mate: each.node for each in self._arrivals.values() for mate in each.node_mates}
        known |= {rank: each.node for rank, each in self._arrivals.items()}
        missing = [rank for rank in range(self._placement.world_size) if rank not in self._arrivals]
        nodes = self._placement.locate(missing, known)
        names = [f"rank {rank} ({node})" for rank, node in zip(missing, nodes, strict=True)]
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        return " never arrived, ".join(names[:_MOST_NAMED]) + more

    def _on_gone(self, rank: int) -> None:
        del self._lines[rank]
        if self._roster is None:
            self._fail(f"{self._name(rank)} was killed, or crashed, before all ranks had met.")
        else:
            self._on_report(rank, Report("died"))

    def _on_report(self, rank: int, report: Report) -> None:
        # A rank's own word stands, whatever its stack shows later or however it then ends.
        is_news = rank not in self._reports or self._reports[rank].state in ("running", "waiting")
        if not (is_news or report.state == "timed out"):
            return
        self._reports[rank] = report
        if report.state == "returned":
            self._returned = self._returned | {rank}  # a new set, for the main thread reads it
        elif self._inquiry is None:
            self._inquiry = asyncio.create_task(self._inquire())

    async def _inquire(self) -> None:
        ranks = range(self._placement.world_size)
        await asyncio.sleep(_SETTLE_S)
        self._tell_all("status")
        for _ in range(INQUIRY_S * 20):
            if len(self._reports) < len(ranks):
                await asyncio.sleep(0.05)
        reports = {rank: self._reports.get(rank, Report("silent")) for rank in ranks}
        frozen = any(report.state == "silent" for report in reports.values())
        self._fail(diagnosis.verdict(reports, self._name), frozen=frozen)

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self._arrivals[rank].node})"

    def _fail(self, text: str, frozen: bool = False) -> None:
        if self._failure is None:
            self._failure = self._tell_all("verdict", text=text, frozen=frozen)

    def _tell_all(self, kind: str, **fields: object) -> bytes:
        encoded = connection.encode(kind, **fields)
        for line in self._lines.values():
            line.send_encoded(encoded)
        return encoded
