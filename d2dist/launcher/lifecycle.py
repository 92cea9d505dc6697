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
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from d2dist import compat, processes
from d2dist.cluster.launchers import slurm
from d2dist.cluster.placement import Placement
from d2dist.cluster.topology import Arrival, Roster, seat
from d2dist.distributed import identity
from d2dist.errors import LaunchError, mark_announced
from d2dist.launcher import devices, interfaces, process_groups
from d2dist.launcher.diagnosis import report_of
from d2dist.launcher.process_groups import Groups, Options
from d2dist.launcher.watchdog import Verdict, Watchdog

logger = logging.getLogger(__name__)


class Stopped(SystemExit):
    """All ranks agreed to end the run early. It is no fault, but the exit status is not 0."""

    STATUS = os.EX_TEMPFAIL  # SLURM would take 0 to mean that the job is complete

    def __init__(self) -> None:
        super().__init__(self.STATUS)


@dataclass
class World:
    """A launch with several ranks.

    Attributes:
        evaluator: the thread that is inside `evaluating`, if any.
    """

    options: Options
    roster: Roster
    watchdog: Watchdog
    groups: Groups
    evaluator: threading.Thread | None = None

    def cpu_group(self) -> Any:
        """The gloo group for detectron2's `comm`."""
        return self.groups.evaluation if self._is_evaluating() else self.groups.cpu

    def own_group(self) -> Any:
        return self.groups.evaluation if self._is_evaluating() else self.groups.own

    def _is_evaluating(self) -> bool:
        # Another thread's collective may have begun before the evaluation on some ranks only.
        return self.evaluator is threading.current_thread()


current: World | None = None

# Under another launcher, by its default group.
_own_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def own_group() -> Any:
    """The gloo group that only d2dist uses, or None for a lone rank. Every rank must call this."""
    if current is not None:
        return current.own_group()
    if not identity.is_distributed():
        return None
    if dist.group.WORLD not in _own_groups:
        _own_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _own_groups[dist.group.WORLD]


@contextlib.contextmanager
def evaluating() -> Iterator[None]:
    """Collectives inside wait for `eval_timeout`, since the main rank may evaluate for hours.

    That includes those between one evaluator and the next, and a barrier at the end.
    """
    with contextlib.ExitStack() as stack:
        if current is not None and current.evaluator is None:
            limits = current.options.eval_timeout, current.options.timeout
            stack.enter_context(compat.default_group_timeout(*limits, current.groups.evaluation))
            stack.callback(setattr, current, "evaluator", None)
            current.evaluator = threading.current_thread()
        yield
        if identity.is_distributed():
            dist.barrier(own_group())


@contextlib.contextmanager
def joined(
    placement: Placement, options: Options, announce: Callable[[str], None]
) -> Iterator[World | None]:
    """Be a rank of `placement`'s world. A lone rank gets no process group, as in detectron2.

    Args:
        announce: shows why the run failed, where there is no exception to carry that.
    """
    compat.keep_forking_workers()
    backend, gpus = devices.survey(options.device, options.backend)
    node = placement.node or socket.gethostname()
    arrival = Arrival(
        *(placement.rank, placement.world_size, node, backend, gpus, placement.node_mates),
        cpus=sorted(os.sched_getaffinity(0)),
        cpus_on_node=slurm.cpus_on_node(os.environ),
    )
    if placement.world_size > 1:
        with connected(placement, arrival, options, announce) as world:
            yield world
        return
    roster = seat([arrival])
    if gpus and (index := options.device.partition(":")[2]).isdecimal():
        roster = replace(roster, gpu_indices=[int(index)])
    with _seated(placement, roster, "none"):
        yield None


@contextlib.contextmanager
def connected(
    placement: Placement, arrival: Arrival, options: Options, announce: Callable[[str], None]
) -> Iterator[World]:
    """Find the other ranks, make the groups, and end with all of them if one fails."""
    global current

    def pronounce(verdict: Verdict) -> None:
        announce(verdict.text)
        if verdict.frozen:
            _end_step(placement)

    processes.guard_children()
    watchdog = Watchdog(placement, options.timeout.total_seconds(), pronounce)
    with contextlib.closing(watchdog):
        roster = watchdog.meet(arrival, options.startup_timeout.total_seconds())
        index = roster.gpu_indices[placement.rank]
        try:
            with (
                _seated(placement, roster, arrival.backend),
                interfaces.gloo_reaching(watchdog.routable_address),
            ):
                current = _make_world(placement, options, roster, watchdog, arrival.backend)
                yield current
        except BaseException as error:
            if isinstance(error, Stopped) or (isinstance(error, SystemExit) and not error.code):
                _leave(watchdog, options, index, pronounce)
            else:
                _fail(watchdog, error, roster.name(placement.rank), pronounce)
            raise
        else:
            _leave(watchdog, options, index, pronounce)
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
    with identity.seated(identity.Seat(*place, device, roster.fewest_cpus)):
        yield


def _make_world(
    placement: Placement, options: Options, roster: Roster, watchdog: Watchdog, backend: str
) -> World:
    patience = max(options.timeout, options.startup_timeout)
    groups = process_groups.create(
        lambda: compat.tcp_store(
            watchdog.hub_address, placement.world_size, watchdog.listener, patience
        ),
        placement.rank,
        list(roster.ranks_by_node().values()),
        backend,
        options,
        give_up=lambda advice: watchdog.tell("report", state="cut off", text=advice),
    )
    return World(options, roster, watchdog, groups)


def _leave(
    watchdog: Watchdog,
    options: Options,
    gpu_index: int | None,
    pronounce: Callable[[Verdict], None],
) -> None:
    if current is not None:  # nothing may keep gloo's sockets open, or peers would wait in vain
        current.groups = Groups(None, None, None, None, current.groups.store)
    process_groups.destroy(gpu_index)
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
