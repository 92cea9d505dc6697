"""Tells gloo which network interface to use, on a node whose host name would mislead it."""

import contextlib
import fcntl
import ipaddress
import os
import socket
from collections.abc import Iterator

_VARIABLE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915  # netdevice(7): takes a 40-byte ifreq, and puts the address at bytes 20-23


def routable_ipv4(address: str) -> str | None:
    """`address` if other nodes can use it, without the `::ffff:` that a dual-stack socket adds."""
    try:
        parsed = ipaddress.IPv4Address(address.removeprefix("::ffff:"))
    except ipaddress.AddressValueError:
        return None
    return None if parsed.is_loopback else str(parsed)


@contextlib.contextmanager
def gloo_reaching(peer: str | None) -> Iterator[None]:
    """Have gloo listen on the interface that leads to `peer`, unless it can choose for itself.

    gloo uses the host name's address. If there is none, or only loopback, no node can reach it.
    """
    needed = peer and _VARIABLE not in os.environ and not _host_name_is_routable()
    with contextlib.ExitStack() as undo:
        if peer and needed and (interface := _interface_towards(peer)):
            os.environ[_VARIABLE] = interface
            undo.callback(os.environ.pop, _VARIABLE, None)
        yield


def _host_name_is_routable() -> bool:
    try:
        first, *_ = socket.getaddrinfo(socket.gethostname(), None)
    except socket.gaierror:
        return False
    return not ipaddress.ip_address(first[4][0]).is_loopback


def _interface_towards(peer: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # no route, or an interface without an address
                probe.connect((peer, 1))  # sends nothing, but has the kernel choose a route
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(answer[20:24]) == probe.getsockname()[0]:
                    return name
    return None
