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
class Endpoint:
    """Where the coordinator listens. It takes the first free port, and other ranks try them all."""

    addresses: tuple[str, ...] = (LOOPBACK,)  # the hosts on which the coordinator may be
    # Ports to try before those that are derived from the run's id.
    first_ports: tuple[int, ...] = ()
    fixed: bool = False  # try no port but `first_ports`
    # For a `file://` URL, the file into which the coordinator writes its address.
    file: str | None = None

    @classmethod
    def from_env(cls, env: Environment, *addresses: str, ports: tuple[int, ...] = ()) -> "Endpoint":
        """Try MASTER_ADDR and MASTER_PORT first. They may be stale, so try the arguments too."""
        if env.get("MASTER_ADDR"):
            addresses = (env["MASTER_ADDR"], *addresses)
        if 0 < (port := optional_int(env, "MASTER_PORT") or 0) < 2**16:
            ports = (port, *ports)
        return cls(tuple(dict.fromkeys(addresses)), ports)


@dataclass(frozen=True)
class Placement:
    """One process's place in the run. The rendezvous settles the local ranks, by `node`."""

    launcher: str
    run_id: str  # the same for all ranks of this run, and for no other job, step or restart
    rank: int = 0
    world_size: int = 1
    # Whether this process hosts the rendezvous, as exactly one rank does.
    is_coordinator: bool = True
    rank_0_coordinates: bool = True  # whether the coordinator is known to be rank 0
    endpoint: Endpoint = Endpoint()
    node: str | None = None  # this node's name, if the launcher knows it better than `gethostname`
    # local_rank, local_size, node_rank and nnodes: as the launcher says, for a process group that
    # d2dist did not start.
    local_rank: int = 0
    local_size: int = 1
    node_rank: int = 0
    nnodes: int = 1
    spawn: int = 1  # how many ranks this process must spawn. They are `rank` and those after it.
    # Each node's name and number of ranks, if known, to say where a missing rank is.
    tasks_on: tuple[tuple[str, int], ...] = ()
    in_order: bool = True  # whether the ranks fill those nodes one after the other
    local_ranks: tuple[int, ...] = ()  # the global ranks of this node's processes, if known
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
        derived = () if self.endpoint.fixed else (_PORTS[n % len(_PORTS)] for n in numbers)
        return tuple(dict.fromkeys([*self.endpoint.first_ports, *derived]))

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


def optional_int(fields: Mapping[str, str], name: str) -> int | None:
    return int(fields[name]) if fields.get(name, "").isdecimal() else None
