"""What the ranks tell each other of their speed in each step, and the log's lines about it."""

import contextlib
import logging
import socket
import time
from typing import Any

from detectron2.utils import comm
from torch import nn

from d2dist import errors
from d2dist.cluster.stragglers import StepTimes, Stragglers, describe_data_wait, describe_slow_ranks
from d2dist.distributed import identity
from d2dist.distributed.step_message import Messages
from d2dist.loader.mapping import Report
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.unplanned import workers_of
from d2dist.training.pass_timer import PassTimer

logger = logging.getLogger(__name__)

_WORKERS, _PREFETCH = "dataloader.train.num_workers", "dataloader.train.prefetch_factor"
_BUSY = 0.5  # workers that map for a smaller share of the time are not too few


class PaceWatch(contextlib.ExitStack):
    """Times this rank's steps until it is closed. The main rank judges all ranks' times."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self._trainer, self._began = trainer, time.perf_counter()
        self._loaded: Report | None = None  # of the step's batch
        self._agreed = self._began  # when the last message came, which is at once on all ranks
        ranks, model = comm.get_world_size(), getattr(trainer, "model", None)
        is_timed = ranks > 1 and isinstance(model, nn.Module)
        self._timer = self.enter_context(PassTimer(trainer.model)) if is_timed else None
        here = socket.gethostname() if identity.get_nnodes() == 1 else None
        nodes: Any = identity.node_of_each_rank() or [here] * ranks
        self.findings = Stragglers(nodes, trainer.max_iter - trainer.start_iter)

    def begin_step(self) -> None:
        self._began = time.perf_counter()
        self._loaded = self._loader.latest if isinstance(self._loader, PlannedLoader) else None
        if self._timer:
            self._timer.take()  # a hook's own passes are no part of a step

    def report(self, waited_s: float) -> dict[str, float]:
        """This rank's fields for the step's message. The pixels are `UsefulShare`'s."""
        loaded, timer = self._loaded, self._timer
        return {
            "wall": time.perf_counter() - self._began,
            "starting": (timer.first_pass_at or self._agreed) - self._agreed if timer else 0,
            "computing": timer.take() if timer else 0,
            "waiting": waited_s,
            # The time in another loader's workers cannot be seen.
            "mapping": loaded.seconds if loaded else waited_s * (workers_of(self._loader) == 0),
            "planned_size": loaded.size if loaded else 0,
        }

    def judge(self, ranks: Messages) -> None:
        self._agreed = time.perf_counter()
        if not comm.is_main_process():
            return
        found = self.findings
        slow, waited = _names(found.slow_ranks), found.data_wait
        if not found.add(StepTimes(*(ranks[name] for name in StepTimes._fields))):
            return
        if _names(found.slow_ranks) - slow:
            logger.warning(describe_slow_ranks(found.slow_ranks or []))
        elif slow and not found.slow_ranks:
            logger.info("All ranks keep pace again.")
        if found.data_wait:
            found.data_wait["advice"] = self._advice()
            if not waited:
                logger.warning(describe_data_wait(found.data_wait))

    @property
    def _loader(self) -> Any:
        return getattr(self._trainer, "data_loader", None)

    def _advice(self) -> str:
        loader, cpus = self._loader, identity.fewest_cpus()
        is_planned = isinstance(loader, PlannedLoader)
        workers = loader.loader_options["num_workers"] if is_planned else workers_of(loader)
        key = errors.respelt(_WORKERS)
        advice = f"Raise {key}." if workers is None else f"Raise {key}, which is {workers}."
        are_idle = is_planned and self.findings.mapping_share < _BUSY * (workers or 0)
        if are_idle and key == _WORKERS and (needed := loader.prefetch_factor_for_a_step()):
            return f"The workers load less than a step ahead. Raise {_PREFETCH} to {needed}."
        if cpus is not None and cpus <= (workers or 0) + 1:
            return f"{advice} Raise --cpus-per-task too: a rank can use only {cpus}."
        return advice


def _names(slow_ranks: list[dict[str, Any]] | None) -> set[tuple[int, str]]:
    return {(each["rank"], each["cause"]) for each in slow_ranks or ()}
