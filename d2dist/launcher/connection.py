"""The connection between a rank and the coordinator: one JSON object a line. Nothing is pickled."""

import asyncio
import contextlib
import hashlib
import json
import os
import socket
import weakref
from typing import Any

VERSION = 3
LONGEST_MESSAGE = 2**24

Message = dict[str, Any]

_open: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def token(run_id: str, speaker: str) -> str:
    """A token that tells this run's processes from others. It catches accidents: it's no secret."""
    return hashlib.sha256(f"d2dist {VERSION} {speaker} {run_id}".encode()).hexdigest()


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.socket = writer.get_extra_info("socket")
        self.own_address = writer.get_extra_info("sockname")[0]
        self.peer = writer.get_extra_info("peername")
        # A node that loses power closes no socket. The kernel notices within about a minute.
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 20)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 5)
        _open.add(self)

    def send(self, kind: str, **fields: Any) -> None:
        self.send_encoded(encode(kind, **fields))

    def send_encoded(self, message: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(message)

    async def receive(self) -> Message | None:
        """The next message, or None if the peer has gone or speaks something else."""
        try:
            message = json.loads(await self._reader.readline())
        except (OSError, ValueError, RecursionError):
            return None
        return message if isinstance(message, dict) and "kind" in message else None

    def close(self) -> None:
        _open.discard(self)
        self._writer.close()


def encode(kind: str, **fields: Any) -> bytes:
    return json.dumps({"kind": kind, **fields}).encode() + b"\n"


def _disconnect_child() -> None:
    """Drop the sockets in a forked child: a worker that kept one would hide its rank's death."""
    for descriptor in {connection.socket.fileno() for connection in _open} - {-1}:
        with open(os.devnull) as null:
            os.dup2(null.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_disconnect_child)
