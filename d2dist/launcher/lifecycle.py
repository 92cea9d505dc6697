"""One rank's life: join the rendezvous, make the process groups, run, and leave or fail."""

import contextlib
import logging
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import timedelta

from d2dist import compat, processes
from d2dist.cluster import allocation
from d2dist.cluster.placement import Placement, optional_int
from d2dist.cluster.topology import RankInfo, Topology, build_topology
from d2dist.distributed import identity, world
from d2dist.distributed.identity import LocalPlace
from d2dist.errors import LaunchError, Stopped, mark_announced, too_large_in
from d2dist.launcher import devices, interfaces, process_groups
from d2dist.launcher.diagnosis import Diagnosis, report_of
from d2dist.launcher.watchdog import Watchdog
from d2dist.settings import LaunchSettings

logger = logging.getLogger(__name__)

Show = Callable[[str], None]  # says why the run failed, where no exception can carry that
watchdog: Watchdog | None = None  # set only inside a launch of several ranks
limits = LaunchSettings()  # the current launch's settings, or the defaults outside a launch
advice = ""  # how to continue the run, once it has a checkpoint
on_failure: Callable[[str, int], None] | None = None  # is told a diagnosis's text and `too_large`


def with_advice(failure: str) -> str:
    return f"{failure}\n{advice}" if advice and "--resume" not in failure else failure


@contextlib.contextmanager
def joined(place: Placement, settings: LaunchSettings, device: str, show: Show) -> Iterator[None]:
    """Be a rank of `place`'s world. A lone rank gets no process group, as in detectron2."""
    compat.prepare_for_workers()
    backend, gpus = devices.survey(device, settings.backend)
    node = place.node or socket.gethostname()
    info = RankInfo(
        *(place.rank, place.world_size, node, backend, gpus, place.local_ranks),
        cpus=sorted(os.sched_getaffinity(0)),
        cpus_on_node=optional_int(os.environ, "SLURM_CPUS_ON_NODE"),
    )
    with compat.patched(sys.modules[__name__], limits=settings, advice="", on_failure=None):
        if place.world_size > 1:
            with connected(place, info, settings, show):
                yield
            return
        topology = build_topology([info])
        if gpus and (index := device.partition(":")[2]).isdecimal():
            topology = replace(topology, gpu_indices=[int(index)])
        try:
            with _take_device(place, topology, "none"):
                yield
        except Exception as error:
            if on_failure is not None:
                on_failure(f"{type(error).__name__}: {error}", too_large_in(error))
            if with_advice(str(error)) != str(error):
                logger.warning(f"The run has failed. {advice}")
            raise


@contextlib.contextmanager
def connected(place: Placement, info: RankInfo, settings: LaunchSettings, show: Show) -> Iterator:
    """Find the other ranks, make the groups, and end with all of them if one fails."""
    global watchdog

    def announce(diagnosis: Diagnosis) -> None:
        show(with_advice(diagnosis.text))
        if on_failure is not None:
            on_failure(diagnosis.text, diagnosis.too_large)
        # srun would wait for a frozen task until the job's time limit. Other launchers end it.
        if diagnosis.frozen and place.launcher == "slurm":
            time.sleep(1)  # lets the other ranks' output reach srun
            allocation.kill_step(os.environ)

    with processes.guarding_children(), Watchdog(place, settings.timeout_s, announce) as own:
        topology = own.rendezvous(info, settings.startup_timeout_s)
        gpu_index = topology.gpu_indices[place.rank]
        try:
            with (
                _take_device(place, topology, info.backend),
                interfaces.gloo_reaching(own.routable_address),
            ):
                world.current = _make_world(place, settings, topology, own, info.backend)
                watchdog = own
                yield
        except BaseException as error:
            if isinstance(error, Stopped) or (isinstance(error, SystemExit) and not error.code):
                _leave(own, settings, gpu_index)
            else:
                _fail(own, error, topology.name(place.rank))
            raise
        else:
            _leave(own, settings, gpu_index)
        finally:
            world.current = watchdog = None


def _take_device(place: Placement, topology: Topology, backend: str) -> AbstractContextManager:
    """Take this rank's device, log the topology, and have the rank getters answer from it."""
    nodes, node = topology.ranks_by_node(), topology.nodes[place.rank]
    device = devices.take(topology.gpu_indices[place.rank], len(nodes[node]))
    if place.rank == 0:
        logger.info(
            f"launcher: {place.launcher}, nodes: {len(nodes)}, ranks: {place.world_size}, "
            f"backend: {backend}\n{topology.table()}"
        )
        for warning in (*place.warnings, *topology.warnings):
            logger.warning(warning)
    local = nodes[node].index(place.rank), len(nodes[node]), list(nodes).index(node), len(nodes)
    return compat.patched(
        identity, launched=LocalPlace(*local, device, topology.fewest_cpus, topology.nodes)
    )


def _make_world(
    place: Placement, settings: LaunchSettings, topology: Topology, watchdog: Watchdog, backend: str
) -> world.World:
    address = watchdog.coordinator_address
    patience = timedelta(seconds=max(settings.timeout_s, settings.startup_timeout_s))
    return process_groups.create(
        lambda: compat.tcp_store(address, place.world_size, watchdog.listener, patience),
        place.rank,
        topology,
        backend,
        settings,
        give_up=lambda advice: watchdog.tell("report", state="cut off", text=advice),
    )


def _leave(watchdog: Watchdog, settings: LaunchSettings, gpu_index: int | None) -> None:
    if world.current is not None:
        world.current.release_groups()
    process_groups.destroy(gpu_index)
    if diagnosis := watchdog.leave(settings.timeout_s, settings.eval_timeout_s):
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
