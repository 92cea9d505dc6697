"""torchrun, or any launcher that sets RANK and WORLD_SIZE as it does."""

from d2dist.cluster.launchers import Launcher
from d2dist.cluster.placement import LOOPBACK, Endpoint, Environment, Placement, read_int


class Torchrun(Launcher):
    name = command = "torchrun"
    variables = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "TORCHELASTIC_RUN_ID", "MASTER_PORT")
    priority = 0

    def is_present(self, env: Environment) -> bool:
        return "RANK" in env and "WORLD_SIZE" in env

    def may_be_imitated(self, env: Environment) -> bool:
        return "TORCHELASTIC_RUN_ID" not in env

    def place(self, env: Environment) -> Placement:
        rank, world_size = read_int(env, "RANK"), read_int(env, "WORLD_SIZE")
        local_size = max(1, read_int(env, "LOCAL_WORLD_SIZE", world_size))
        endpoint = Endpoint.from_env(env, env.get("MASTER_ADDR") or LOOPBACK)
        if not self.may_be_imitated(env):  # its agent may have a store of its own on MASTER_PORT
            endpoint = Endpoint((LOOPBACK,) if local_size == world_size else endpoint.addresses)
        names = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
        return Placement(
            launcher=self.name,
            # MASTER_ADDR is left out of the id, because nodes may spell it differently.
            run_id=" ".join([self.name, *(env.get(name, "") for name in names)]),
            rank=rank,
            world_size=world_size,
            is_coordinator=rank == 0,
            endpoint=endpoint,
            local_rank=read_int(env, "LOCAL_RANK", rank % local_size),
            local_size=local_size,
            node_rank=read_int(env, "GROUP_RANK", rank // local_size),
            nnodes=read_int(env, "GROUP_WORLD_SIZE", -(-world_size // local_size)),
        )


LAUNCHER = Torchrun()
