"""What a launcher tells a process about its place in the run."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from d2dist.errors import LaunchError

Environment = Mapping[str, str]

LOOPBACK = "127.0.0.1"
_PORTS = range(20_000, 30_000)  # below the range that Linux gives to outgoing connections
_PORTS_TRIED = 8


@dataclass(frozen=True)
class Venue:
    """Where the ranks meet. The host listens on the first free port, and the others try them all.

    Attributes:
        addresses: where the host may be.
        first_ports: to try before those that are derived from the run's id.
        fixed: try no port but `first_ports`.
        file: where the host writes its address, for a `file://` URL.
    """

    addresses: tuple[str, ...] = (LOOPBACK,)
    first_ports: tuple[int, ...] = ()
    fixed: bool = False
    file: str | None = None


@dataclass(frozen=True)
class Placement:
    """One process's place. Who shares its node is settled when the ranks meet, by `node`.

    Attributes:
        run_id: the same for all ranks of this run, and for no other job, step or restart.
        hosts_meeting: true for exactly one rank.
        rank_0_hosts: whether that is known to be rank 0.
        node: this node's name, if the launcher knows it better than `gethostname`.
        local_rank, local_size, node_rank, nnodes: the launcher's word, for a process group that
            d2dist did not start.
        spawn: how many ranks this process must spawn. They are `rank` and those after it.
        tasks_on: each node's name and number of ranks, if known, to say where a missing rank is.
        in_order: whether the ranks fill those nodes one after the other.
        node_mates: the ranks on this node, if known.
    """

    launcher: str
    run_id: str
    rank: int = 0
    world_size: int = 1
    hosts_meeting: bool = True
    rank_0_hosts: bool = True
    venue: Venue = Venue()
    node: str | None = None
    local_rank: int = 0
    local_size: int = 1
    node_rank: int = 0
    nnodes: int = 1
    spawn: int = 1
    tasks_on: tuple[tuple[str, int], ...] = ()
    in_order: bool = True
    node_mates: tuple[int, ...] = ()
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise LaunchError(
                f"The {self.launcher} variables give rank {self.rank} in a world of "
                f"{self.world_size}. Unset stale ones, or set d2dist.launch.launcher."
            )

    @property
    def ports(self) -> tuple[int, ...]:
        digest = hashlib.blake2b(self.run_id.encode()).digest()
        numbers = (int.from_bytes(digest[4 * n : 4 * n + 4], "big") for n in range(_PORTS_TRIED))
        derived = () if self.venue.fixed else (_PORTS[n % len(_PORTS)] for n in numbers)
        return tuple(dict.fromkeys([*self.venue.first_ports, *derived]))

    def locate(self, missing: list[int], known: Mapping[int, str]) -> list[str]:
        """The node that each missing rank should be on, given the nodes of other ranks."""
        if self.in_order and self.tasks_on:
            nodes = [name for name, count in self.tasks_on for _ in range(count)]
            if len(nodes) == self.world_size and all(nodes[r] == n for r, n in known.items()):
                return [nodes[rank] for rank in missing]
        heard_from = set(known.values())
        silent = [name for name, _ in self.tasks_on if name not in heard_from]
        guess = " or ".join(silent[:4]) + (" or others" if len(silent) > 4 else "")
        return [known.get(rank) or guess or "host unknown" for rank in missing]


def read_int(env: Environment, name: str, default: int | None = None) -> int:
    if name not in env and default is not None:
        return default
    try:
        return int(env[name])
    except (KeyError, ValueError):
        found = repr(env[name]) if name in env else "not set"
        raise LaunchError(
            f"The launcher's variable {name} should be an integer, but it is {found}. Correct or "
            f"unset the launcher's variables, or set d2dist.launch.launcher."
        ) from None


def venue_from(env: Environment, *addresses: str, ports: tuple[int, ...] = ()) -> Venue:
    """`addresses`, after MASTER_ADDR and MASTER_PORT. Those may be stale, so they don't bind."""
    if env.get("MASTER_ADDR"):
        addresses = (env["MASTER_ADDR"], *addresses)
    if env.get("MASTER_PORT", "").isdecimal() and 0 < int(env["MASTER_PORT"]) < 2**16:
        ports = (int(env["MASTER_PORT"]), *ports)
    return Venue(tuple(dict.fromkeys(addresses)), ports)
