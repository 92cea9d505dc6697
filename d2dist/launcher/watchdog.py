"""A rank's line to the hub, kept by a thread that works whatever the main thread is blocked in."""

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
from d2dist.cluster.topology import Arrival, Roster
from d2dist.errors import LaunchError
from d2dist.launcher import connection, rendezvous
from d2dist.launcher.coordinator import INQUIRY_S, Hub
from d2dist.launcher.diagnosis import Report, death_of
from d2dist.launcher.stacks import Pulse, main_thread_report
from d2dist.processes import exit_now, in_background

T = TypeVar("T")

_TICK_S = 0.2
_VERDICT_S = INQUIRY_S + 3


@dataclasses.dataclass(frozen=True)
class Verdict:
    text: str
    frozen: bool = False  # some rank will not end by itself


class Watchdog:
    """Meets the other ranks, and ends this one when any of them fails.

    Args:
        announce: shows a verdict, just before this thread ends the process.

    Attributes:
        routable_address: the coordinator's, if some rank has reached it from another node.
    """

    def __init__(
        self, placement: Placement, timeout_s: float, announce: Callable[[Verdict], None]
    ) -> None:
        self.listener: socket.socket | None = None
        self.routable_address: str | None = None
        self._placement = placement
        self._announce = announce
        self._pulse = Pulse(timeout_s)
        self._hub: Hub | None = None
        self._hub_name = "the meeting's host"
        self._verdict: futures.Future[Verdict] = futures.Future()
        self._no_fault = threading.Event()
        self._main_thread_waits = False
        self._loop = asyncio.new_event_loop()
        self._thread = in_background(self._loop.run_forever)

    @property
    def hub_address(self) -> tuple[str, int]:
        return self._line.peer[:2]

    def meet(self, arrival: Arrival, timeout_s: float) -> Roster:
        """Wait for all ranks. From then on, a fault on any of them ends this process."""
        if not self._placement.hosts_meeting:
            return self._run(self._meet(arrival, timeout_s, None))
        self.listener = rendezvous.listen(self._placement)
        port = self.listener.getsockname()[1]
        self._hub = Hub(self._placement, self.listener)
        self._run(self._hub.start())
        with rendezvous.published(self._placement, port):
            return self._run(self._meet(arrival, timeout_s, port))

    def tell(self, kind: str, **fields: Any) -> None:
        self._loop.call_soon_threadsafe(lambda: self._line.send(kind, **fields))

    def all_ranks_are_sound(self) -> bool:
        """Whether none has failed so far. If one has, this process will most likely end in here."""
        self._no_fault.clear()
        self.tell("any fault?")
        return self._no_fault.wait(_VERDICT_S)

    def fail(self, report: Report) -> Verdict:
        """Report the main thread's own failure, and learn whose fault it was."""
        self._main_thread_waits = True
        self.tell("report", **dataclasses.asdict(report))
        with contextlib.suppress(futures.TimeoutError):
            return self._verdict.result(_VERDICT_S)
        return Verdict(
            f"{self._hub_name} is stuck: it is frozen, or holds Python's lock. Rank "
            f"{self._placement.rank} failed with {report.text}",
            frozen=True,
        )

    def leave(self, timeout_s: float, main_timeout_s: float) -> Verdict | None:
        """Say goodbye. The hub's rank stays for the others, but not for ever."""
        self._main_thread_waits = self._hub is None  # later faults no longer concern other ranks
        self.tell("report", state="returned")
        if self._hub is None:
            return None
        start = time.monotonic()
        while others := self._hub.busy_ranks() - {self._placement.rank}:
            if time.monotonic() - start > (main_timeout_s if 0 in others else timeout_s):
                return self.fail(Report("timed out", "The other ranks did not return."))
            time.sleep(0.01)
        return None

    def close(self) -> None:
        self._main_thread_waits = True
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._pulse.stop()
        if self.listener is not None:
            self.listener.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _meet(self, arrival: Arrival, timeout_s: float, own_port: int | None) -> Roster:
        place, deadline = self._placement, time.monotonic() + timeout_s
        context = (
            f"within {timeout_s:g} s, at {rendezvous.describe(place)}. Look at its own output. If "
            f"it is only slow, raise d2dist.launch.startup_timeout_s; if a firewall is in the way, "
            f"set d2dist.launch.port."
        )
        try:
            self._line = await asyncio.wait_for(rendezvous.find_hub(place, own_port), timeout_s)
        except asyncio.TimeoutError:
            raise LaunchError(f"{_expected_host(place)} never arrived {context}") from None
        password = connection.password(place.run_id, "rank")
        self._line.send("hello", password=password, arrival=dataclasses.asdict(arrival))
        wait = max(0.0, deadline - time.monotonic())
        give_up = self._loop.call_later(wait, lambda: self._line.send("give up", context=context))
        answer = None
        with contextlib.suppress(asyncio.TimeoutError):
            answer = await asyncio.wait_for(self._line.receive(), wait + _VERDICT_S)
        give_up.cancel()
        if answer is None:
            raise LaunchError(f"{_expected_host(place)} was killed, or froze, before all had met.")
        if answer.pop("kind") == "verdict":
            await self._linger()
            raise LaunchError(answer["text"])
        roster = Roster(**answer["roster"])
        self._hub_name, self.routable_address = roster.name(answer["hub"]), answer["address"]
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._tick())]
        return roster

    async def _listen(self) -> None:
        verdict = Verdict(death_of(self._hub_name))
        while message := await self._line.receive():
            kind = message.pop("kind")
            if kind == "status":
                self._line.send("report", **dataclasses.asdict(main_thread_report()))
            elif kind == "notice":
                signals.note(message["signal"])
            elif kind == "no fault":
                self._no_fault.set()
            elif kind == "exit":
                await self._linger()
                exit_now(message["status"])
            elif kind == "verdict":
                verdict = Verdict(**message)
                break
        await self._linger()
        self._verdict.set_result(verdict)
        if not self._main_thread_waits:
            own_stack = "" if "Stack of" in verdict.text else self._pulse.confession()
            self._announce(dataclasses.replace(verdict, text=verdict.text + own_stack))
            exit_now(1)

    async def _tick(self) -> None:
        passed_on = False
        while True:
            self._pulse.beat()
            if not passed_on and (number := signals.received()):
                self._line.send("notice", signal=number)
                passed_on = True
            await asyncio.sleep(_TICK_S)

    async def _linger(self) -> None:
        if self._hub is not None:  # so that its last words reach everyone
            await asyncio.sleep(0.3)

    async def _close(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._hub is not None:
            self._hub.close()
        if hasattr(self, "_line"):
            self._line.close()
        await asyncio.sleep(0)


def _expected_host(placement: Placement) -> str:
    """Who should host the meeting, as far as a rank that cannot reach it can tell."""
    places = [name for name, _ in placement.tasks_on] or placement.venue.addresses
    node = places[0] if places else "host unknown"
    if node == LOOPBACK:
        node = socket.gethostname()
    return f"rank 0 ({node})" if placement.rank_0_hosts else f"the first task on {node}"
