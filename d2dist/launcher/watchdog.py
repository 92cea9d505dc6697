"""A rank's connection to the coordinator, on a thread that runs while the main one is blocked."""

import asyncio
import contextlib
import dataclasses
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent import futures
from typing import Any, TypeVar

from d2dist import signals
from d2dist.cluster.placement import LOOPBACK, Placement
from d2dist.cluster.topology import RankInfo, Topology
from d2dist.errors import LaunchError
from d2dist.launcher import connection, rendezvous
from d2dist.launcher.coordinator import REPORTS_WITHIN_S, Coordinator
from d2dist.launcher.diagnosis import Diagnosis, Report, death_of
from d2dist.launcher.stacks import Heartbeat, main_thread_report
from d2dist.processes import exit_now, in_background

T = TypeVar("T")

_TICK_S = 0.2
_DIAGNOSIS_S = REPORTS_WITHIN_S + 3


class Watchdog(contextlib.AbstractContextManager):
    """Joins the rendezvous. When another rank fails, it calls `announce` and ends this one."""

    def __init__(
        self, placement: Placement, timeout_s: float, announce: Callable[[Diagnosis], None]
    ) -> None:
        self.listener: socket.socket | None = None
        # The coordinator's address, if some rank has reached it from another node.
        self.routable_address: str | None = None
        self._placement = placement
        self.announce = announce
        self._heartbeat = Heartbeat(timeout_s)
        self._coordinator: Coordinator | None = None
        self._coordinator_name = "the coordinator"
        self._diagnosis: futures.Future[Diagnosis] = futures.Future()
        self._no_fault = threading.Event()
        self._main_thread_waits = False
        self._loop = asyncio.new_event_loop()
        self._thread = in_background(self._loop.run_forever)

    def rendezvous(self, info: RankInfo, timeout_s: float) -> Topology:
        """Wait for all ranks. From then on, a fault on any of them ends this process."""
        if not self._placement.is_coordinator:
            return self._run(self._join(info, timeout_s, None))
        self.listener = rendezvous.listen(self._placement)
        port = self.listener.getsockname()[1]
        self._coordinator = Coordinator(self._placement, self.listener)
        self._run(self._coordinator.start())
        with rendezvous.published(self._placement, port):
            return self._run(self._join(info, timeout_s, port))

    def tell(self, kind: str, **fields: Any) -> None:
        self._loop.call_soon_threadsafe(lambda: self._connection.send(kind, **fields))

    def all_ranks_are_sound(self) -> bool:
        """Whether no rank has failed. If one has, this process will most likely end in here."""
        self._no_fault.clear()
        self.tell("any fault?")
        return self._no_fault.wait(_DIAGNOSIS_S)

    def fail(self, report: Report) -> Diagnosis:
        """Report the main thread's own failure, and learn whose fault it was."""
        self._main_thread_waits = True
        self.tell("report", **dataclasses.asdict(report))
        with contextlib.suppress(futures.TimeoutError):
            return self._diagnosis.result(_DIAGNOSIS_S)
        return Diagnosis(
            f"{self._coordinator_name} is stuck: it is frozen, or holds the GIL. Rank "
            f"{self._placement.rank} failed with {report.text}",
            frozen=True,
        )

    def leave(self, timeout_s: float, main_timeout_s: float) -> Diagnosis | None:
        """Report a good end. The coordinator's rank stays for the others, but not for ever."""
        self._main_thread_waits = self._coordinator is None  # later faults must not end this rank
        self.tell("report", state="returned")
        if self._coordinator is None:
            return None
        start = time.monotonic()
        while others := self._coordinator.busy_ranks() - {self._placement.rank}:
            if time.monotonic() - start > (main_timeout_s if 0 in others else timeout_s):
                return self.fail(Report("timed out", "The other ranks did not return."))
            time.sleep(0.01)
        return None

    def __exit__(self, *_: object) -> None:
        self._main_thread_waits = True
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._heartbeat.stop()
        if self.listener is not None:
            self.listener.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _join(self, info: RankInfo, timeout_s: float, own_port: int | None) -> Topology:
        place, deadline = self._placement, time.monotonic() + timeout_s
        context = (
            f"within {timeout_s:g} s, at {rendezvous.describe(place)}. Look at its own output. If "
            f"it is only slow, raise d2dist.launch.startup_timeout_s; if a firewall is in the way, "
            f"set d2dist.launch.port."
        )
        try:
            search = rendezvous.find_coordinator(place, own_port)
            self._connection = await asyncio.wait_for(search, timeout_s)
        except asyncio.TimeoutError:
            raise LaunchError(f"{_coordinator_of(place)} never arrived {context}") from None
        token = connection.token(place.run_id, "rank")
        self._connection.send("hello", token=token, info=dataclasses.asdict(info))
        wait = max(0.0, deadline - time.monotonic())
        give_up = self._loop.call_later(wait, lambda: self.tell("give up", context=context))
        answer = None
        with contextlib.suppress(asyncio.TimeoutError):
            answer = await asyncio.wait_for(self._connection.receive(), wait + _DIAGNOSIS_S)
        give_up.cancel()
        if answer is None:
            raise LaunchError(f"{_coordinator_of(place)} was killed, or froze, at start-up.")
        if answer.pop("kind") == "diagnosis":
            await self._linger()
            raise LaunchError(answer["text"])
        self.coordinator_address = self._connection.peer[:2]
        topology = Topology(**answer["topology"])
        self._coordinator_name = topology.name(answer["rank"])
        self.routable_address = answer["address"]
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._tick())]
        return topology

    async def _listen(self) -> None:
        diagnosis = Diagnosis(death_of(self._coordinator_name))
        while message := await self._connection.receive():
            kind = message.pop("kind")
            if kind == "status":
                self._connection.send("report", **dataclasses.asdict(main_thread_report()))
            elif kind == "stop signal":
                signals.note(message["signal"])
            elif kind == "no fault":
                self._no_fault.set()
            elif kind == "exit":
                await self._linger()
                exit_now(message["status"])
            elif kind == "diagnosis":
                diagnosis = Diagnosis(**message)
                break
        await self._linger()
        self._diagnosis.set_result(diagnosis)
        if not self._main_thread_waits:
            own_stack = "" if "Stack of" in diagnosis.text else self._heartbeat.stack_dump()
            self.announce(dataclasses.replace(diagnosis, text=diagnosis.text + own_stack))
            exit_now(1)

    async def _tick(self) -> None:
        passed_on = False
        while True:
            self._heartbeat.beat()
            if not passed_on and (number := signals.received()):
                self._connection.send("stop signal", signal=number)
                passed_on = True
            await asyncio.sleep(_TICK_S)

    async def _linger(self) -> None:
        if self._coordinator is not None:  # so that its last message reaches everyone
            await asyncio.sleep(0.3)

    async def _close(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._coordinator is not None:
            self._coordinator.server.close()
        if hasattr(self, "_connection"):
            self._connection.close()
        await asyncio.sleep(0)


def _coordinator_of(placement: Placement) -> str:
    """Who should be the coordinator, as far as a rank that cannot reach it can tell."""
    places = [name for name, _ in placement.tasks_on] or placement.endpoint.addresses
    node = places[0] if places else "host unknown"
    if node == LOOPBACK:
        node = socket.gethostname()
    return f"rank 0 ({node})" if placement.rank_0_coordinates else f"the first task on {node}"
