"""Finding the coordinator: it takes the first free port, and the other ranks try them all."""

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
from d2dist.launcher.connection import LONGEST_MESSAGE, VERSION, Connection, token

_ANSWER_S = 10


def listen(placement: Placement) -> socket.socket:
    """The coordinator's socket. If all ranks are on this machine, nothing outside can connect."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 4 * placement.world_size + 1024:  # for the coordinator, the store and gloo
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    failure = None
    for port in placement.ports:
        try:
            if placement.endpoint.addresses == (LOOPBACK,):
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
    """For a `file://` URL, keep the coordinator's address in that file, for this user alone."""
    if placement.endpoint.file is None:
        yield
        return
    path = Path(placement.endpoint.file)
    try:
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            json.dump({"version": VERSION, "host": socket.gethostname(), "port": port}, draft)
        os.replace(draft.name, path)
    except OSError as error:
        raise LaunchError(f"Cannot write --dist-url's file: {error}. Use tcp://.") from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


async def find_coordinator(placement: Placement, own_port: int | None) -> Connection:
    """Connect to this run's coordinator. All places are tried at once, as one may be silent."""
    endpoint = placement.endpoint
    if own_port is not None:
        places: list[tuple[str, int] | Path] = [(LOOPBACK, own_port)]
    elif endpoint.file is not None:
        places = [Path(endpoint.file)]
    else:
        places = [(address, port) for port in placement.ports for address in endpoint.addresses]
    per_port = max(1, len(endpoint.addresses))
    attempts = [
        asyncio.create_task(_keep_trying(place, placement.run_id, number // per_port))
        for number, place in enumerate(places)
    ]
    try:
        done, _ = await asyncio.wait(attempts, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for attempt in attempts:
            attempt.cancel()
    found, *spare = (attempt.result() for attempt in done)  # two addresses may name one host
    for each in spare:
        each.close()
    return found


def describe(placement: Placement) -> str:
    """The places that `find_coordinator` tries."""
    if placement.endpoint.file is not None:
        return f"the address in {placement.endpoint.file}"
    first, *others = placement.ports
    places = " and ".join(f"{address}:{first}" for address in placement.endpoint.addresses)
    return places + (f" (and ports {', '.join(map(str, others))})" if others else "")


async def _keep_trying(place: tuple[str, int] | Path, run_id: str, fallback: int) -> Connection:
    pause = 0.0
    while True:
        # Fallback ports are seldom needed, and a thousand ranks may be trying them.
        await asyncio.sleep(0.3 * fallback + pause)
        pause = min(pause + 0.01, 0.3)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, asyncio.TimeoutError):
            if connection := await asyncio.wait_for(_connect(place, run_id), _ANSWER_S):
                return connection


async def _connect(place: tuple[str, int] | Path, run_id: str) -> Connection | None:
    if isinstance(place, Path):
        written = json.loads(place.read_text())
        place = written["host"], written["port"]
    connection = Connection(*await asyncio.open_connection(*place, limit=LONGEST_MESSAGE))
    ours = False
    try:
        greeting = await connection.receive() or {}
        ours = greeting.get("token") == token(run_id, "coordinator")
    finally:
        if not ours:
            connection.close()
    return connection if ours else None
