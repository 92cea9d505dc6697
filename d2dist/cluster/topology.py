"""Each rank's node and device, worked out from what the ranks report in the rendezvous."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from d2dist.errors import LaunchError, first_few


@dataclass(frozen=True)
class RankInfo:
    """What a rank tells the others in the rendezvous."""

    rank: int
    world_size: int
    node: str  # the name of its node. Ranks with the same name form a local group.
    backend: str
    # An id for each GPU that it sees; none on the CPU. An index would not do, since under
    # `--gpus-per-task=1` every task calls its own GPU 0.
    gpus: Sequence[str] = ()
    local_ranks: Sequence[int] = ()  # the ranks that the launcher says are on its node
    cpus: Sequence[int] = ()  # the ids of the CPUs that it may run on
    # How many CPUs SLURM gave the step on this node. Tasks may not be bound to any.
    cpus_on_node: int | None = None


@dataclass(frozen=True)
class Topology:
    """Each rank's node and GPU index, in rank order."""

    nodes: Sequence[str]
    gpu_indices: Sequence[int | None]
    warnings: Sequence[str] = ()
    fewest_cpus: int | None = None
    node_with_hidden_gpus: str | None = None  # the first where a rank cannot see another's GPU

    def ranks_by_node(self) -> dict[str, list[int]]:
        """Each node's ranks. The nodes come in the order of their lowest ranks."""
        ranks = defaultdict(list)
        for rank, node in enumerate(self.nodes):
            ranks[node].append(rank)
        return dict(ranks)

    def name(self, rank: int) -> str:
        return f"rank {rank} ({self.nodes[rank]})"

    def table(self) -> str:
        rows = [("node", "ranks", "devices")]
        for node, ranks in self.ranks_by_node().items():
            indices = [index for rank in ranks if (index := self.gpu_indices[rank]) is not None]
            rows.append((node, spans(ranks), f"cuda:{spans(indices)}" if indices else "cpu"))
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"  {a:{first}}  {b:{second}}  {c}" for a, b, c in rows)


def build_topology(infos: Sequence[RankInfo]) -> Topology:
    """Assign the GPUs and check the backends, given every rank's `RankInfo` in rank order."""
    main = infos[0]
    if odd := next((each for each in infos if each.backend != main.backend), None):
        raise LaunchError(
            f"Rank 0 ({main.node}) chose {main.backend}, but rank {odd.rank} ({odd.node}) chose "
            f"{odd.backend}. Give every task a GPU, or set d2dist.launch.backend."
        )
    taken: dict[str, RankInfo] = {}
    indices: dict[int, int] = {}
    for each in sorted(infos, key=lambda each: len(each.gpus)):  # the fewest GPUs choose first
        if not each.gpus:
            continue
        free = [index for index, gpu in enumerate(each.gpus) if gpu not in taken]
        if not free and each.backend == "nccl":
            raise LaunchError(
                f"Ranks {taken[each.gpus[0]].rank} and {each.rank} on {each.node} would share one "
                f"GPU, which NCCL forbids: rank {each.rank} sees {len(each.gpus)}. Lower "
                f"--ntasks-per-node or --num-gpus, or ask for more with --gpus-per-node."
            )
        indices[each.rank] = free[0] if free else each.rank % len(each.gpus)
        taken[each.gpus[indices[each.rank]]] = each
    idle = {gpu: each.node for each in infos for gpu in each.gpus if gpu not in taken}
    warnings = []
    if idle:
        where = first_few(list(dict.fromkeys(idle.values())))
        warnings.append(
            f"{len(idle)} visible GPUs stay idle, on {where}. "
            f"Start one task per GPU (--ntasks-per-node), or one per node with --num-gpus."
        )
    nodes = [each.node for each in infos]
    gpu_indices = [indices.get(each.rank) for each in infos]
    in_use = Counter(each.node for each in taken.values())
    hidden = (each.node for each in infos if len(taken.keys() & each.gpus) < in_use[each.node])
    return Topology(nodes, gpu_indices, warnings, _fewest_cpus(infos), next(hidden, None))


def _fewest_cpus(infos: Sequence[RankInfo]) -> int | None:
    """The fewest CPUs that any rank has. Ranks that may run on the same CPUs divide them."""
    ranks_on = Counter(each.node for each in infos)
    per_mask = Counter((each.node, tuple(each.cpus)) for each in infos)
    counts = [len(cpus) // ranks for (_, cpus), ranks in per_mask.items() if cpus]
    counts += [each.cpus_on_node // ranks_on[each.node] for each in infos if each.cpus_on_node]
    return max(1, min(counts)) if counts else None


def spans(numbers: Iterable[int]) -> str:
    """`0-2,5` for 0, 1, 2 and 5."""
    grouped = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in grouped]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
