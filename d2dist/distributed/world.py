"""One rank's life: meet, make the process groups, run, and leave or fail in good order."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from d2dist.cluster import slurm
from d2dist.cluster.placement import Placement
from d2dist.cluster.roster import Arrival, Roster, seat
from d2dist.distributed import devices, identity, processes
from d2dist.distributed.faults import GroupError, report_of
from d2dist.distributed.watchdog import Verdict, Watchdog
from d2dist.errors import LaunchError, mark_announced

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    device: str
    backend: str
    startup_timeout: timedelta
    timeout: timedelta
    eval_timeout: timedelta


class Stopped(SystemExit):
    """All ranks agreed to end the run early. It is no fault, but the exit status is not 0."""

    STATUS = os.EX_TEMPFAIL  # SLURM would take 0 to mean that the job is complete

    def __init__(self) -> None:
        super().__init__(self.STATUS)


@dataclass
class World:
    """The groups of a launch with several ranks."""

    options: Options
    roster: Roster
    watchdog: Watchdog
    store: Any  # held, since the hub's rank serves it until all have left
    cpu_group: Any
    local_group: Any


current: World | None = None


@contextlib.contextmanager
def evaluating() -> Iterator[None]:
    """Collectives inside wait for `eval_timeout`, since the main rank may score for hours.

    That includes those between one evaluator and the next, and a barrier at the end.
    """
    set_timeout = getattr(dist.distributed_c10d, "_set_pg_timeout", None)  # from torch 2.2

    def wait_for(limit: str) -> None:
        if current is not None and set_timeout is not None:
            for group in (dist.group.WORLD, current.cpu_group):
                set_timeout(getattr(current.options, limit), group)

    wait_for("eval_timeout")
    try:
        yield
        if identity.is_distributed():
            dist.barrier(current.cpu_group if current else None)
    finally:
        wait_for("timeout")


@contextlib.contextmanager
def joined(
    placement: Placement, options: Options, announce: Callable[[str], None]
) -> Iterator[World | None]:
    """Be a rank of `placement`'s world. A lone rank gets no process group, as in detectron2.

    Args:
        announce: shows why the run failed, where there is no exception to carry that.
    """
    global current
    backend, gpus = devices.survey(options.device, options.backend)
    node = placement.node or socket.gethostname()
    arrival = Arrival(
        placement.rank, placement.world_size, node, backend, gpus, placement.node_mates
    )
    if placement.world_size == 1:
        roster = seat([arrival])
        if gpus and (index := options.device.partition(":")[2]).isdecimal():
            roster = replace(roster, gpu_indices=[int(index)])
        with _seated(placement, roster, "none"):
            yield None
        return

    def pronounce(verdict: Verdict) -> None:
        announce(verdict.text)
        if verdict.frozen:
            _end_step(placement)

    processes.guard_children()
    watchdog = Watchdog(placement, options.timeout.total_seconds(), pronounce)
    with contextlib.closing(watchdog):
        roster = watchdog.meet(arrival, options.startup_timeout.total_seconds())
        try:
            with _seated(placement, roster, backend):
                current = _make_groups(placement, options, roster, watchdog, backend)
                yield current
        except BaseException as error:
            if isinstance(error, Stopped) or (isinstance(error, SystemExit) and not error.code):
                _leave(watchdog, options, pronounce)
            else:
                _fail(watchdog, error, roster.name(placement.rank), pronounce)
            raise
        else:
            _leave(watchdog, options, pronounce)
        finally:
            current = None


@contextlib.contextmanager
def _seated(placement: Placement, roster: Roster, backend: str) -> Iterator[None]:
    nodes = roster.ranks_by_node()
    node = roster.nodes[placement.rank]
    mates = nodes[node]
    device = devices.take(roster.gpu_indices[placement.rank], len(mates))
    if placement.rank == 0:
        logger.info(
            f"launcher: {placement.launcher}, nodes: {len(nodes)}, ranks: {placement.world_size}, "
            f"backend: {backend}\n{roster.table()}"
        )
        for warning in (*placement.warnings, *roster.warnings):
            logger.warning(warning)
    place = (mates.index(placement.rank), len(mates), list(nodes).index(node), len(nodes))
    with identity.seated(identity.Seat(*place, device)):
        yield


def _make_groups(
    placement: Placement, options: Options, roster: Roster, watchdog: Watchdog, backend: str
) -> World:
    rank, size, timeout = placement.rank, placement.world_size, options.timeout
    advice = (
        "The ranks met, but could not form their process groups. If a node has several network "
        "interfaces, or its name resolves to loopback, set GLOO_SOCKET_IFNAME (and "
        "NCCL_SOCKET_IFNAME) to one that reaches the other nodes."
    )
    # Towards an address that drops packets, gloo would wait for the whole of `timeout`.
    overdue = threading.Timer(
        options.startup_timeout.total_seconds(),
        lambda: watchdog.tell("report", state="cut off", text=advice),
    )
    overdue.daemon = True
    overdue.start()
    try:
        listener = watchdog.listener
        store = dist.TCPStore(
            *watchdog.hub_address,
            is_master=listener is not None,
            timeout=max(timeout, options.startup_timeout),
            wait_for_workers=False,
            master_listen_fd=None if listener is None else listener.detach(),
        )
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        cpu_group = dist.group.WORLD
        if backend != "gloo":
            cpu_group = dist.new_group(backend="gloo", timeout=timeout)
        nodes = list(roster.ranks_by_node().values())
        local_group, _ = dist.new_subgroups_by_enumeration(nodes, timeout=timeout)
        dist.barrier(cpu_group)
    except (RuntimeError, ValueError) as error:
        raise GroupError(f"{advice} The error was: {error}") from error
    finally:
        overdue.cancel()
    return World(options, roster, watchdog, store, cpu_group, local_group)


def _leave(watchdog: Watchdog, options: Options, pronounce: Callable[[Verdict], None]) -> None:
    if current is not None:  # nothing may keep gloo's sockets open, or peers would wait in vain
        current.cpu_group = current.local_group = None
    if dist.is_initialized():
        dist.destroy_process_group()
    limits = options.timeout.total_seconds(), options.eval_timeout.total_seconds()
    if verdict := watchdog.leave(*limits):
        if verdict.frozen:
            pronounce(verdict)
        raise LaunchError(verdict.text)


def _fail(
    watchdog: Watchdog, error: BaseException, name: str, pronounce: Callable[[Verdict], None]
) -> None:
    report = report_of(error)
    if report.state == "raised" and isinstance(error, Exception):
        trace = "".join(traceback.format_exception(error))
        # In one write, and marked on each line, since all ranks may share this stream.
        sys.stderr.write("".join(f"[{name}] {line}\n" for line in trace.splitlines()))
        sys.stderr.flush()
    pronounce(watchdog.fail(report))
    mark_announced(error)
    processes.bound_exit(1)


def _end_step(placement: Placement) -> None:
    """srun would wait for a frozen task until the job's time limit. Other launchers end it."""
    if placement.launcher == "slurm" and (step := slurm.step_id(os.environ)):
        time.sleep(1)  # lets the other ranks' last words reach srun
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(["scancel", "--signal=KILL", step], timeout=5, capture_output=True)
