"""One rank's life: join the rendezvous, make the process groups, run, and leave or fail."""

import contextlib
import logging
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace

from d2dist import compat, processes
from d2dist.cluster import allocation
from d2dist.cluster.placement import Placement, optional_int
from d2dist.cluster.topology import RankInfo, Topology, build_topology
from d2dist.distributed import identity, world
from d2dist.errors import LaunchError, Stopped, mark_announced
from d2dist.launcher import devices, interfaces, process_groups
from d2dist.launcher.diagnosis import Diagnosis, report_of
from d2dist.launcher.process_groups import Options
from d2dist.launcher.watchdog import Watchdog

logger = logging.getLogger(__name__)

watchdog: Watchdog | None = None  # this rank's, inside a launch of several ranks


@contextlib.contextmanager
def joined(placement: Placement, options: Options, show: Callable[[str], None]) -> Iterator[None]:
    """Be a rank of `placement`'s world. A lone rank gets no process group, as in detectron2.

    Args:
        show: tells the user why the run failed, where there is no exception to carry that.
    """
    compat.keep_forking_workers()
    backend, gpus = devices.survey(options.device, options.backend)
    node = placement.node or socket.gethostname()
    info = RankInfo(
        *(placement.rank, placement.world_size, node, backend, gpus, placement.local_ranks),
        cpus=sorted(os.sched_getaffinity(0)),
        cpus_on_node=optional_int(os.environ, "SLURM_CPUS_ON_NODE"),
    )
    if placement.world_size > 1:
        with connected(placement, info, options, show):
            yield
        return
    topology = build_topology([info])
    if gpus and (index := options.device.partition(":")[2]).isdecimal():
        topology = replace(topology, gpu_indices=[int(index)])
    with _take_device(placement, topology, "none"):
        yield


@contextlib.contextmanager
def connected(
    placement: Placement, info: RankInfo, options: Options, show: Callable[[str], None]
) -> Iterator[None]:
    """Find the other ranks, make the groups, and end with all of them if one fails."""
    global watchdog

    def announce(diagnosis: Diagnosis) -> None:
        show(diagnosis.text)
        # srun would wait for a frozen task until the job's time limit. Other launchers end it.
        if diagnosis.frozen and placement.launcher == "slurm":
            time.sleep(1)  # lets the other ranks' output reach srun
            allocation.kill_step(os.environ)

    timeout_s = options.timeout.total_seconds()
    with processes.guarding_children(), Watchdog(placement, timeout_s, announce) as own:
        topology = own.rendezvous(info, options.startup_timeout.total_seconds())
        gpu_index = topology.gpu_indices[placement.rank]
        try:
            with (
                _take_device(placement, topology, info.backend),
                interfaces.gloo_reaching(own.routable_address),
            ):
                world.current = _make_world(placement, options, topology, own, info.backend)
                watchdog = own
                yield
        except BaseException as error:
            if isinstance(error, Stopped) or (isinstance(error, SystemExit) and not error.code):
                _leave(own, options, gpu_index)
            else:
                _fail(own, error, topology.name(placement.rank))
            raise
        else:
            _leave(own, options, gpu_index)
        finally:
            world.current = watchdog = None


def _take_device(
    placement: Placement, topology: Topology, backend: str
) -> contextlib.AbstractContextManager:
    """Take this rank's device, log the topology, and have the rank getters answer from it."""
    nodes, node = topology.ranks_by_node(), topology.nodes[placement.rank]
    device = devices.take(topology.gpu_indices[placement.rank], len(nodes[node]))
    if placement.rank == 0:
        logger.info(
            f"launcher: {placement.launcher}, nodes: {len(nodes)}, ranks: {placement.world_size}, "
            f"backend: {backend}\n{topology.table()}"
        )
        for warning in (*placement.warnings, *topology.warnings):
            logger.warning(warning)
    place = nodes[node].index(placement.rank), len(nodes[node]), list(nodes).index(node), len(nodes)
    return identity.placed(identity.LocalPlace(*place, device, topology.fewest_cpus))


def _make_world(
    placement: Placement, options: Options, topology: Topology, watchdog: Watchdog, backend: str
) -> world.World:
    address, patience = watchdog.coordinator_address, max(options.timeout, options.startup_timeout)
    return process_groups.create(
        lambda: compat.tcp_store(address, placement.world_size, watchdog.listener, patience),
        placement.rank,
        list(topology.ranks_by_node().values()),
        backend,
        options,
        give_up=lambda advice: watchdog.tell("report", state="cut off", text=advice),
    )


def _leave(watchdog: Watchdog, options: Options, gpu_index: int | None) -> None:
    if world.current is not None:
        world.current.release_groups()
    process_groups.destroy(gpu_index)
    limits = options.timeout.total_seconds(), options.eval_timeout.total_seconds()
    if diagnosis := watchdog.leave(*limits):
        if diagnosis.frozen:
            watchdog.announce(diagnosis)
        raise LaunchError(diagnosis.text)


def _fail(watchdog: Watchdog, error: BaseException, name: str) -> None:
    report = report_of(error)
    if report.state == "raised" and isinstance(error, Exception):
        trace = "".join(traceback.format_exception(error))
        # In one write, and marked on each line, since all ranks may write to this stream.
        sys.stderr.write("".join(f"[{name}] {line}\n" for line in trace.splitlines()))
        sys.stderr.flush()
    watchdog.announce(watchdog.fail(report))
    mark_announced(error)
    processes.bound_exit(1)
