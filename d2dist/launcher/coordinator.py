"""Hosts the rendezvous, and then stays connected to every rank, to see which fails first.

A rank sends the coordinator one message to join and one to leave, however large the world is.
"""

import asyncio
import contextlib
import dataclasses
import socket

from d2dist.cluster.placement import Placement
from d2dist.cluster.topology import RankInfo, Topology, build_topology
from d2dist.errors import LaunchError, first_few
from d2dist.launcher import interfaces
from d2dist.launcher.connection import LONGEST_MESSAGE, Connection, Message, encode, token
from d2dist.launcher.diagnosis import Report, diagnose

_HELLO_S = 30
# After a fault: how long its effects get to show, and how long a rank gets to answer.
_SETTLE_S = 0.5
REPORTS_WITHIN_S = 3


class Coordinator:
    def __init__(self, placement: Placement, listener: socket.socket) -> None:
        self._placement = placement
        self._listener = listener
        self._infos: dict[int, RankInfo] = {}
        self._connections: dict[int, Connection] = {}
        self._topology: Topology | None = None
        self._reports: dict[int, Report] = {}
        self._returned: set[int] = set()
        self._diagnosing: asyncio.Task | None = None
        self._failure: bytes | None = None

    async def start(self) -> None:
        # Serve on a duplicate socket: torch's store takes the port over after the rendezvous.
        self.server = await asyncio.start_server(
            self._talk_to_rank, sock=self._listener.dup(), limit=LONGEST_MESSAGE, backlog=4096
        )

    def busy_ranks(self) -> set[int]:
        """The ranks that have not left in good order."""
        return self._infos.keys() - self._returned

    async def _talk_to_rank(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        connection = Connection(reader, writer)
        try:
            info = await self._greet(connection)
            if info is not None and self._admit(info, connection):
                while message := await connection.receive():
                    self._handle(info.rank, message)
                self._on_gone(info.rank)
        except asyncio.CancelledError:  # the coordinator is closing
            pass
        finally:
            connection.close()

    async def _greet(self, connection: Connection) -> RankInfo | None:
        """Exchange tokens. The coordinator speaks first, so no rank writes to a foreign server."""
        connection.send("coordinator", token=token(self._placement.run_id, "coordinator"))
        with contextlib.suppress(asyncio.TimeoutError, KeyError, TypeError):
            hello = await asyncio.wait_for(connection.receive(), _HELLO_S)
            if hello and hello["token"] == token(self._placement.run_id, "rank"):
                return RankInfo(**hello["info"])
        return None

    def _admit(self, new: RankInfo, connection: Connection) -> bool:
        if self._topology is not None:
            return False
        mine = self._placement
        if new.world_size != mine.world_size:
            self._fail(
                f"Rank {new.rank} ({new.node}) expects {new.world_size} ranks, but rank "
                f"{mine.rank} expects {mine.world_size}. Give every node the same --num-gpus and "
                f"--num-machines."
            )
        elif new.rank in self._infos:
            self._fail(
                f"Two processes claim rank {new.rank}, on {self._infos[new.rank].node} and "
                f"{new.node}. Give each machine its own --machine-rank, and each run its own port."
            )
        if self._failure is not None:
            connection.send_encoded(self._failure)
            return False
        self._infos[new.rank], self._connections[new.rank] = new, connection
        if len(self._infos) == mine.world_size:
            self._end_rendezvous()
        return True

    def _end_rendezvous(self) -> None:
        self.server.close()
        try:
            self._topology = build_topology([info for _, info in sorted(self._infos.items())])
        except LaunchError as error:
            self._fail(str(error))
            return
        topology, address = dataclasses.asdict(self._topology), self._routable_address()
        self._tell_all("topology", topology=topology, rank=self._placement.rank, address=address)

    def _routable_address(self) -> str | None:
        """An address at which another node has reached this one."""
        used = (interfaces.routable_ipv4(each.own_address) for each in self._connections.values())
        return next(filter(None, used), None)

    def _handle(self, rank: int, message: Message) -> None:
        kind = message.pop("kind")
        if kind == "report":
            self._on_report(rank, Report(**message))
        elif kind == "give up" and self._topology is None:
            self._fail(f"{self._missing_ranks()} never arrived {message['context']}")
        elif kind == "any fault?" and self._diagnosing is None:  # otherwise its diagnosis answers
            self._connections[rank].send("no fault")
        elif kind in ("stop signal", "exit"):
            self._tell_all(kind, **message)

    def _missing_ranks(self) -> str:
        known = {rank: each.node for each in self._infos.values() for rank in each.local_ranks}
        known |= {rank: each.node for rank, each in self._infos.items()}
        missing = [rank for rank in range(self._placement.world_size) if rank not in self._infos]
        nodes = self._placement.locate(missing, known)
        names = [f"rank {rank} ({node})" for rank, node in zip(missing, nodes, strict=True)]
        return first_few(names, 8, " never arrived, ")

    def _on_gone(self, rank: int) -> None:
        del self._connections[rank]
        if self._topology is None:
            self._fail(f"{self._name(rank)} was killed, or crashed, during the rendezvous.")
        else:
            self._on_report(rank, Report("died"))

    def _on_report(self, rank: int, report: Report) -> None:
        # A rank's own report stands, whatever its stack shows later or however it then ends.
        is_news = rank not in self._reports or self._reports[rank].state in ("running", "waiting")
        if not (is_news or report.state == "timed out"):
            return
        self._reports[rank] = report
        if report.state == "returned":
            self._returned = self._returned | {rank}  # a new set, for the main thread reads it
        elif self._diagnosing is None:
            self._diagnosing = asyncio.create_task(self._diagnose())

    async def _diagnose(self) -> None:
        ranks = range(self._placement.world_size)
        await asyncio.sleep(_SETTLE_S)
        self._tell_all("status")
        for _ in range(REPORTS_WITHIN_S * 20):
            if len(self._reports) < len(ranks):
                await asyncio.sleep(0.05)
        reports = {rank: self._reports.get(rank, Report("silent")) for rank in ranks}
        frozen = any(report.state == "silent" for report in reports.values())
        too_large = max(report.too_large for report in reports.values())
        self._fail(diagnose(reports, self._name), frozen=frozen, too_large=too_large)

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self._infos[rank].node})"

    def _fail(self, text: str, **findings: int) -> None:
        if self._failure is None:
            self._failure = self._tell_all("diagnosis", text=text, **findings)

    def _tell_all(self, kind: str, **fields: object) -> bytes:
        encoded = encode(kind, **fields)
        for connection in self._connections.values():
            connection.send_encoded(encoded)
        return encoded
