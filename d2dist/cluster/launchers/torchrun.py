"""Placement under torchrun, or any launcher that sets RANK and WORLD_SIZE as it does."""

from d2dist.cluster.placement import (
    LOOPBACK,
    Environment,
    Placement,
    Venue,
    read_int,
    venue_from,
)

MARKERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "TORCHELASTIC_RUN_ID", "MASTER_PORT")


def is_present(env: Environment) -> bool:
    return "RANK" in env and "WORLD_SIZE" in env


def is_torchrun_itself(env: Environment) -> bool:
    return "TORCHELASTIC_RUN_ID" in env


def place(env: Environment) -> Placement:
    rank, world_size = read_int(env, "RANK"), read_int(env, "WORLD_SIZE")
    local_size = max(1, read_int(env, "LOCAL_WORLD_SIZE", world_size))
    venue = venue_from(env) if env.get("MASTER_ADDR") else venue_from(env, LOOPBACK)
    if is_torchrun_itself(env):  # its agent may have a store of its own on MASTER_PORT
        venue = Venue((LOOPBACK,) if local_size == world_size else venue.addresses)
    names = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
    return Placement(
        launcher="torchrun",
        # Not MASTER_ADDR: nodes may spell it differently.
        run_id=" ".join(["torchrun", *(env.get(name, "") for name in names)]),
        rank=rank,
        world_size=world_size,
        hosts_meeting=rank == 0,
        venue=venue,
        local_rank=read_int(env, "LOCAL_RANK", rank % local_size),
        local_size=local_size,
        node_rank=read_int(env, "GROUP_RANK", rank // local_size),
        nnodes=read_int(env, "GROUP_WORLD_SIZE", -(-world_size // local_size)),
    )
