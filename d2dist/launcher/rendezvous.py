"""Finding the hub: the host takes the first free port, and the others knock on all of them."""

import asyncio
import contextlib
import json
import os
import resource
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from d2dist.cluster.placement import LOOPBACK, Placement
from d2dist.errors import LaunchError
from d2dist.launcher import connection

_ANSWER_S = 10


def listen(placement: Placement) -> socket.socket:
    """The hub's socket. Where all ranks are on this machine, nothing outside it can connect."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 4 * placement.world_size + 1024:  # hub, store and gloo: a socket a rank each
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    failure = None
    for port in placement.ports:
        try:
            if placement.venue.addresses == (LOOPBACK,):
                return socket.create_server((LOOPBACK, port))
            if socket.has_dualstack_ipv6():
                return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
            return socket.create_server(("", port))
        except OSError as error:
            failure = error
    raise LaunchError(
        f"Rank {placement.rank} ({socket.gethostname()}) cannot listen on port "
        f"{', '.join(map(str, placement.ports))}: {failure}. Choose another with "
        f"d2dist.launch.port or --dist-url, or set neither."
    )


@contextlib.contextmanager
def published(placement: Placement, port: int) -> Iterator[None]:
    """For a `file://` URL, keep the host's address in that file, for this user's eyes."""
    if placement.venue.file is None:
        yield
        return
    path = Path(placement.venue.file)
    try:
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            json.dump(
                {"version": connection.VERSION, "host": socket.gethostname(), "port": port}, draft
            )
        os.replace(draft.name, path)
    except OSError as error:
        raise LaunchError(
            f"Cannot write --dist-url's file: {error}. Use tcp://HOST:PORT."
        ) from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


async def find_hub(placement: Placement, own_port: int | None) -> connection.Connection:
    """Knock until this run's hub answers. All at once, so that a silent port delays nothing."""
    venue = placement.venue
    if own_port is not None:
        doors: list[tuple[str, int] | Path] = [(LOOPBACK, own_port)]
    elif venue.file is not None:
        doors = [Path(venue.file)]
    else:
        doors = [(address, port) for port in placement.ports for address in venue.addresses]
    knocks = [
        asyncio.create_task(_knock(door, placement.run_id, number // max(1, len(venue.addresses))))
        for number, door in enumerate(doors)
    ]
    try:
        done, _ = await asyncio.wait(knocks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for knock in knocks:
            knock.cancel()
    line, *spare = (knock.result() for knock in done)  # two addresses may name one host
    for each in spare:
        each.close()
    return line


def describe(placement: Placement) -> str:
    """The places that `find_hub` tries."""
    if placement.venue.file is not None:
        return f"the address in {placement.venue.file}"
    first, *others = placement.ports
    places = " and ".join(f"{address}:{first}" for address in placement.venue.addresses)
    return places + (f" (and ports {', '.join(map(str, others))})" if others else "")


async def _knock(door: tuple[str, int] | Path, run_id: str, fallback: int) -> connection.Connection:
    pause = 0.0
    while True:
        # Fallback ports are seldom needed, and a thousand ranks may be knocking.
        await asyncio.sleep(0.3 * fallback + pause)
        pause = min(pause + 0.01, 0.3)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, asyncio.TimeoutError):
            if line := await asyncio.wait_for(_enter(door, run_id), _ANSWER_S):
                return line


async def _enter(door: tuple[str, int] | Path, run_id: str) -> connection.Connection | None:
    if isinstance(door, Path):
        written = json.loads(door.read_text())
        door = written["host"], written["port"]
    line = connection.Connection(
        *await asyncio.open_connection(*door, limit=connection.LONGEST_LINE)
    )
    ours = False
    try:
        greeting = await line.receive()
        ours = greeting is not None and greeting.get("password") == connection.password(
            run_id, "hub"
        )
    finally:
        if not ours:
            line.close()
    return line if ours else None
