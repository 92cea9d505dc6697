"""mpirun, horovodrun and submitit's local executor, which name no main host."""

import re
from typing import NamedTuple

from d2dist.cluster.hostlist import expand_hosts
from d2dist.cluster.launchers import Launcher
from d2dist.cluster.placement import LOOPBACK, Endpoint, Environment, Placement, read_int


class _Dialect(NamedTuple):
    rank: str
    size: str
    local_rank: str
    local_size: str


_DIALECTS = (
    _Dialect("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    _Dialect(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    _Dialect("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH, Intel MPI
    _Dialect(*(f"SUBMITIT_LOCAL_{name}" for name in ("GLOBALRANK", "NTASKS", "LOCALID", "NTASKS"))),
)
# These name the run on every node. SLURM's step id does not: mpirun starts a step per node.
_RUN_NAMES = ("PMIX_NAMESPACE", "HOROVOD_GLOO_RENDEZVOUS_PORT", "SUBMITIT_LOCAL_JOB_ID")


class Mpi(Launcher):
    name, command = "mpi", "mpirun"
    variables = (*(name for dialect in _DIALECTS for name in dialect[:2]), "PMIX_NAMESPACE")

    def is_present(self, env: Environment) -> bool:
        return _dialect(env) is not None

    def place(self, env: Environment) -> Placement:
        names = _dialect(env)
        assert names is not None
        rank, world_size = read_int(env, names.rank), read_int(env, names.size)
        local_size = max(1, read_int(env, names.local_size, world_size))
        addresses = [LOOPBACK] if local_size == world_size else _likely_main_hosts(env)
        run = (*_RUN_NAMES, "MASTER_PORT", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
        return Placement(
            launcher=self.name,
            run_id=" ".join([self.name, *(env.get(name, "") for name in run)]),
            rank=rank,
            world_size=world_size,
            is_coordinator=rank == 0,
            endpoint=Endpoint.from_env(env, *addresses),
            local_rank=read_int(env, names.local_rank, rank % local_size),
            local_size=local_size,
            # OMPI_COMM_WORLD_NODE_RANK is not the node's index, so for Open MPI these are guesses.
            node_rank=read_int(env, "HOROVOD_CROSS_RANK", rank // local_size),
            nnodes=read_int(env, "HOROVOD_CROSS_SIZE", -(-world_size // local_size)),
        )


def _dialect(env: Environment) -> _Dialect | None:
    for dialect in _DIALECTS:
        # `srun --mpi=pmi2` sets PMI_RANK too, but not MPICH's own variables.
        needed = dialect[:3] if dialect.rank == "PMI_RANK" else dialect[:2]
        if all(name in env for name in needed):
            return dialect
    return None


def _likely_main_hosts(env: Environment) -> list[str]:
    """Where rank 0 may be: on the job's first node, or on the host where the launcher runs."""
    hosts = expand_hosts(env.get("SLURM_JOB_NODELIST", ""))[:1]
    hosts += re.findall(r"^(?:prterun|mpirun)-(.+)-\d+@", env.get("PMIX_NAMESPACE", ""))
    hosts += re.findall(r"tcp://([\d.]+)", env.get("OMPI_MCA_orte_hnp_uri", ""))
    hosts += filter(None, [env.get("HOROVOD_GLOO_RENDEZVOUS_ADDR")])
    return [*hosts, LOOPBACK]


LAUNCHER = Mpi()
