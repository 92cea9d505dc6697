"""detectron2's launch flags, alone or together with a launcher's variables."""

import contextlib
import os
import secrets
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from d2dist.cluster.launchers import Launcher
from d2dist.cluster.placement import Endpoint, Environment, Placement
from d2dist.errors import ConfigError, LaunchError, require_int


@dataclass
class Flags:
    """The launch flags as detectron2's `launch` takes them, and `d2dist.launch.port`."""

    num_gpus: int = 1
    num_machines: int = 1
    machine_rank: int = 0
    dist_url: str | None = None
    port: int | None = None

    def __post_init__(self) -> None:
        self.num_gpus = max(1, require_int("--num-gpus", self.num_gpus, 0))  # 0 means the CPU
        last = require_int("--num-machines", self.num_machines, 1) - 1
        require_int("--machine-rank", self.machine_rank, 0, last or None)

    def place(self, launcher: Launcher | None, env: Environment) -> Placement:
        endpoint = _endpoint_of(self.dist_url, env)
        if launcher is None or self._decide_alone(launcher, env, endpoint):
            placement = self._alone(endpoint)
        else:
            placement = self._under(launcher, launcher.place(env))
            if endpoint is not None:  # by torch's convention, an explicit address is rank 0's
                placement = replace(placement, endpoint=endpoint, is_coordinator=not placement.rank)
        if self.port is None:
            return placement
        ports = (require_int("d2dist.launch.port", self.port, 1, 65535),)
        if endpoint is not None and endpoint.fixed and endpoint.first_ports != ports:
            raise ConfigError(f"d2dist.launch.port={self.port} contradicts --dist-url. Give one.")
        endpoint = replace(placement.endpoint, first_ports=ports, fixed=True)
        return replace(placement, endpoint=endpoint)

    def _decide_alone(self, launcher: Launcher, env: Environment, url: Endpoint | None) -> bool:
        """Whether the launcher only started one copy of the stock command on each machine."""
        copies = launcher.place(env).world_size
        one_each = not launcher.is_scheduler and copies == self.num_machines and url is not None
        return self.num_machines > 1 and (copies == 1 or (one_each and self.num_gpus > 1))

    def _under(self, launcher: Launcher, found: Placement) -> Placement:
        gpus, machines, machine = self.num_gpus, self.num_machines, self.machine_rank
        agree = machines in (1, found.nnodes) and machine in (0, found.node_rank)
        if launcher.is_scheduler and not agree:
            raise LaunchError(
                f"--num-machines {machines} --machine-rank {machine} contradict {launcher.command}"
                f", which made this node {found.node_rank} of {found.nnodes}. Drop both flags."
            )
        if gpus == 1:
            return found
        if found.world_size != (found.nnodes if launcher.is_scheduler else 1):
            note = f"--num-gpus {gpus} is ignored: {launcher.name} started one process per rank."
            return replace(found, warnings=(note,))
        first = found.rank * gpus
        return replace(
            found,
            # A lone task, such as a notebook, may start several runs at once.
            run_id=found.run_id if found.world_size > 1 else secrets.token_hex(16),
            rank=first,
            world_size=found.world_size * gpus,
            spawn=gpus,
            local_size=gpus,
            tasks_on=tuple((name, gpus) for name, _ in found.tasks_on),
            local_ranks=tuple(range(first, first + gpus)),
        )

    def _alone(self, endpoint: Endpoint | None) -> Placement:
        gpus, machines, machine = self.num_gpus, self.num_machines, self.machine_rank
        if machines == 1 and machine:
            raise ConfigError(f"--machine-rank {machine} needs a --num-machines above it.")
        # The default URL works for "machines" that share a host.
        if machines > 1 and endpoint is None and self.dist_url != stock_default_url():
            raise ConfigError(
                f"--num-machines {machines} needs --dist-url tcp://HOST:PORT, with machine 0's "
                f"address. Under srun, neither flag is needed."
            )
        endpoint = endpoint or Endpoint()
        return Placement(
            launcher="local",
            run_id=f"machines {endpoint.first_ports}" if machines > 1 else secrets.token_hex(16),
            rank=machine * gpus,
            world_size=machines * gpus,
            is_coordinator=machine == 0,
            endpoint=endpoint,
            node=f"machine {machine}" if machines > 1 else None,
            local_size=gpus,
            node_rank=machine,
            nnodes=machines,
            spawn=gpus,
            tasks_on=tuple((f"machine {n}", gpus) for n in range(machines) if machines > 1),
        )


def stock_default_url() -> str:
    return f"tcp://127.0.0.1:{2**15 + 2**14 + hash(os.getuid()) % 2**14}"


def _endpoint_of(url: str | None, env: Environment) -> Endpoint | None:
    # Stock scripts always pass their default URL on, so it cannot mean that the user chose it.
    if url is None or url in ("", "auto", stock_default_url()):
        return None
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            return Endpoint((parts.hostname,), (parts.port,), fixed=True)
        if parts.scheme == "file" and parts.path:
            return Endpoint((), file=parts.path)
        if parts.scheme == "env" and env.get("MASTER_ADDR"):
            return Endpoint.from_env(env)
    raise ConfigError(
        f"--dist-url {url!r} cannot be used. Give tcp://HOST:PORT, file:///SHARED/PATH, auto, or "
        f"env:// with MASTER_ADDR set."
    )
