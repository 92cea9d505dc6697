"""Records this attempt's progress, for `d2dist status`."""

import socket
import sys
import time

from detectron2.engine import HookBase
from detectron2.utils import comm

from d2dist.distributed import identity
from d2dist.errors import Stopped, StoppedEarly
from d2dist.hooks.evaluation import EvalHook
from d2dist.hooks.order import Stage
from d2dist.hooks.preemption import Preemption
from d2dist.launcher import lifecycle
from d2dist.output_dir.attempts import Attempt, AttemptLine
from d2dist.preemption.stopper import reason

_SYNC_EVERY_S = 30  # for other nodes to see


class Progress(HookBase):
    """For the main rank.

    Attributes:
        best: the `metric` and `mode` by which scores are compared, if any is chosen.
    """

    stage = Stage.BEFORE_EVALUATION
    best: dict[str, str] | None = None

    def __init__(self, evaluation: EvalHook, preemption: Preemption) -> None:
        self._evaluation, self._saver = evaluation, preemption.saver
        self._line: AttemptLine | None = None
        preemption.on_stop.append(lambda: self._end("stopped", reason()))

    def before_train(self) -> None:
        folder, step = self._saver.checkpointer.folder, self.trainer.start_iter
        self._attempt = Attempt(step, step, step, self.trainer.max_iter, best=self.best)
        self._attempt.nodes = identity.node_names() or [socket.gethostname()]
        self._attempt.ranks, self._attempt.started = comm.get_world_size(), time.time()
        if folder.job:
            self._attempt.job, self._attempt.restart = folder.job.id, folder.job.restarts
        self._start, self._data_s, self._synced = time.perf_counter(), 0.0, 0.0
        self._line = AttemptLine(folder.path)
        self._write()
        lifecycle.on_failure = lambda text: self._end("failed", text)
        self._saver.once_all_hooks_have_begun(lambda: self.trainer.register_hooks([_Last(self)]))

    def after_step(self) -> None:
        self._attempt.end_step = self.trainer.iter + 1
        self._data_s += self.trainer.storage.latest().get("data_time", [0])[0]
        self._write()

    def after_train(self) -> None:
        if isinstance(error := sys.exc_info()[1], Exception | KeyboardInterrupt):
            self._end("failed", f"{type(error).__name__}: {error}")

    def finish(self) -> None:
        """After the last evaluation."""
        error = sys.exc_info()[1]
        if error is None or isinstance(error, StoppedEarly):
            self._end("finished", f"stopped early: {error}" if error else None)
        elif not isinstance(error, Stopped):
            self._end("failed", repr(error))
        if self._line is not None and self._attempt.state != "failed":  # a diagnosis may follow
            self._line.close()

    def _end(self, state: str, why: str | None) -> None:
        if self._line is not None and self._attempt.state in ("running", state):
            self._attempt.state, self._attempt.reason = state, why and why.splitlines()[0][:400]
            self._synced = 0.0
            self._write()

    def _write(self) -> None:
        attempt, now, checkpointer = self._attempt, time.time(), self._saver.checkpointer
        others = {
            "data": self._data_s,
            "saving": self._saver.seconds,
            "evaluating": self._evaluation.seconds,
        }
        training = max(0.0, time.perf_counter() - self._start - sum(others.values()))
        attempt.seconds = {k: round(v, 3) for k, v in {"training": training, **others}.items()}
        attempt.saved_step, attempt.updated = max(attempt.start_step, checkpointer.saved_steps), now
        attempt.metrics = list(checkpointer.scores.get(checkpointer.evaluated_at, ()))[:64]
        if sync := now > self._synced + _SYNC_EVERY_S:
            self._synced = now
        if self._line is not None:
            self._line.write(attempt, sync=sync)


class _Last(HookBase):
    stage = Stage.ENDING

    def __init__(self, progress: Progress) -> None:
        self.after_train = progress.finish
