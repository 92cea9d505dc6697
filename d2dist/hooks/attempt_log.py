"""Records this attempt's progress, for `d2dist status`."""

import contextlib
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any

from detectron2.utils import comm

from d2dist.cluster.stragglers import Stragglers
from d2dist.config.roles import Role
from d2dist.config.secrets import displayable
from d2dist.distributed import identity
from d2dist.errors import CheckpointError, StoppedEarly, too_large_in
from d2dist.hooks.order import HookGroups
from d2dist.hooks.saving import Saver
from d2dist.launcher import lifecycle
from d2dist.loader.planned import PlannedLoader
from d2dist.output_dir.attempts import Attempt, AttemptLine

_SYNC_EVERY_S = 30  # for other nodes to see


class AttemptLog:
    """Keeps this attempt's line in d2dist_attempts.jsonl. Only the main rank's writes anything."""

    def __init__(self, trainer: Any, saver: Saver, hooks: HookGroups, found: Stragglers) -> None:
        self._found = found
        self._trainer, self._saver, self._evaluations = trainer, saver, hooks.evaluations
        folder, step = saver.checkpointer.folder, trainer.start_iter
        self._attempt = attempt = Attempt(step, step, step, trainer.max_iter, started=time.time())
        self._start, self._data_s, self._synced = time.perf_counter(), 0.0, 0.0
        self._line = AttemptLine(folder.path) if comm.is_main_process() else None
        attempt.nodes = list(dict.fromkeys(identity.node_of_each_rank())) or [socket.gethostname()]
        attempt.ranks, attempt.seed = comm.get_world_size(), saver.checkpointer.train_seed
        changes = saver.checkpointer.takeover.plan.changes
        attempt.changes = {
            change.key: [displayable(change.key, value) for value in (change.old, change.new)]
            for change in changes
            if change.role is not Role.LOCATION
        }
        if isinstance(loader := getattr(trainer, "data_loader", None), PlannedLoader):
            attempt.data = f"{loader.description['dataset']}, annotations {loader.annotations}"
        attempt.checks = dict(saver.checkpointer.checked)
        attempt.best = next(({"metric": h.metric, "mode": h.mode} for h in hooks.best), None)
        if self._line and folder.job:
            attempt.job, attempt.restart = folder.job.listed_id(), folder.job.restarts
        self._write()
        lifecycle.on_failure = self._fail

    def step_done(self, images_in_a_pass: int | None) -> None:
        attempt, found = self._attempt, self._found
        attempt.end_step, attempt.micro_batch_size = self._trainer.iter + 1, images_in_a_pass
        attempt.slow_ranks, attempt.data_wait = found.slow_ranks, found.data_wait
        self._data_s += self._trainer.storage.latest().get("data_time", [0])[0]
        self._write()

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """Record how the training ended, once the block has done the last of it."""
        try:
            yield
        finally:
            error = sys.exc_info()[1]
            if error is None or isinstance(error, StoppedEarly):
                self.end("finished", f"stopped early: {error}" if error else None)
                if self._line:
                    with contextlib.suppress(CheckpointError):  # a requeue then evaluates again
                        self._saver.checkpointer.takeover.note_finish()
                    self._saver.checkpointer.folder.release()
            else:
                self._fail(f"{type(error).__name__}: {error}", too_large_in(error))
            if self._line and self._attempt.state != "failed":  # a diagnosis may follow a failure
                self._line.close()

    def end(self, state: str, why: str | None) -> None:
        """The first state stands, but a later call may give it a better reason."""
        if self._attempt.state in ("running", state):
            self._attempt.state, self._attempt.reason = state, why and why.splitlines()[0][:400]
            self._synced = 0.0
            self._write()

    def _fail(self, why: str, too_large: int) -> None:
        self._attempt.too_large = too_large or self._attempt.too_large
        self.end("failed", why)

    def _write(self) -> None:
        if self._line is None or not self._saver.checkpointer.folder.is_owned:
            return
        attempt, now, checkpointer = self._attempt, time.time(), self._saver.checkpointer
        others = {
            "data": self._data_s,
            "saving": self._saver.seconds,
            "evaluating": sum(each.seconds for each in self._evaluations),
        }
        training = max(0.0, time.perf_counter() - self._start - sum(others.values()))
        attempt.seconds = {k: round(v, 3) for k, v in {"training": training, **others}.items()}
        attempt.saved_step, attempt.updated = max(attempt.start_step, checkpointer.saved_steps), now
        if sync := now > self._synced + _SYNC_EVERY_S:
            self._synced = now
        self._line.write(attempt, sync=sync)
