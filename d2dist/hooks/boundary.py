"""The one owner of everything that happens between two steps."""

import contextlib
import logging
import sys
from collections.abc import Iterable
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils import comm

from d2dist import d2compat, signals
from d2dist.checkpoint import hook_state
from d2dist.checkpoint.progress import Phase
from d2dist.distributed.shared_errors import on_all_ranks, on_main_rank
from d2dist.distributed.step_message import Messages, exchange
from d2dist.errors import D2DistError, Stopped, StoppedEarly
from d2dist.hooks import data_checks
from d2dist.hooks.attempt_log import AttemptLog
from d2dist.hooks.best import forget_the_best, protect_best_files, with_another_test
from d2dist.hooks.evaluation import EvalHook
from d2dist.hooks.losses import LossLog
from d2dist.hooks.order import HookGroups, owed_hooks, spans_the_step
from d2dist.hooks.pace import PaceWatch
from d2dist.hooks.stalls import StallWatch
from d2dist.hooks.useful_share import NO_PIXELS
from d2dist.hooks.writers import Writers
from d2dist.output_dir.scores import Scored, add_scores, without_nan
from d2dist.preemption.stopper import reason

logger = logging.getLogger(__name__)


class StepBoundary(HookBase):
    """Runs the `after_step` and `after_train` of all of a trainer's hooks, in a declared order.

    The trainer's first `PeriodicCheckpointer` registers it when training begins. It then stands
    first among the hooks, and takes the trainer's loop over them into its own hands.
    """

    _has_begun = _writers_are_closed = False

    def before_train(self) -> None:
        _call("before_train", d2compat.take_over_loop(self.trainer, self))  # any that came later
        others = [hook for hook in d2compat.hooks_of(self.trainer) if hook is not self]
        d2compat.hooks_of(self.trainer)[:] = [self, *others]
        self._hooks = hooks = HookGroups.of(others)
        self._saver = next((each.saver for each in hooks.preemptions), hooks.savers[0])
        self._stopper: Any = next((each.stopper for each in hooks.preemptions), None)
        self._checkpointer = self._saver.checkpointer
        self._progress, self._takeover = self._checkpointer.progress, self._checkpointer.takeover
        on_all_ranks(self._require_loadable_hooks_if_ready)
        on_main_rank(lambda: protect_best_files(others, self._checkpointer))
        self._losses, self._pace = LossLog(self.trainer), PaceWatch(self.trainer)
        self._attempt = AttemptLog(self.trainer, self._saver, hooks, self._pace.findings)
        self._stall_watch = StallWatch(self.trainer, self._stop_without_saving)
        self._has_begun = True
        if self._stopper:
            self._stall_watch.start()
        self._checkpointer.rewind_generators()
        self._finish_the_resumed_step(others)

    def before_step(self) -> None:
        self._progress.phase = Phase.TRAINING
        if self.trainer.iter == self.trainer.start_iter:
            on_main_rank(lambda: self._takeover.adopt(self.trainer.iter))
        self._pace.begin_step()

    def after_step(self) -> None:
        self._hooks = hooks = HookGroups.of(d2compat.take_over_loop(self.trainer, self))
        iteration, saver = self.trainer.iter, self._saver
        ranks = self._agree()
        for hook in hooks.before_evaluation:
            hook_state.batches_of(hook, self.trainer)  # so that a PreciseBN's place can be saved
            hook.after_step()
        _call("after_step", hooks.timers)  # only now has the slowest rank loaded its next batch
        data_failed, stops = ranks["data_failed"].any(), ranks["stop_signal"].any()
        self._attempt.step_done(hooks.shares[0].images_in_a_pass if hooks.shares else None)

        if due := hooks.evaluations_due(iteration):
            self._secure_before_evaluation(ranks)
        if due and data_failed:  # the evaluation's data may hang too, so it waits for the resume
            on_main_rank(saver.write_held)
        else:
            scores = self._evaluate_and_keep_the_best(due)
            _call("after_step", [*hooks.evaluations, *hooks.users_after(scores)])
            _call("after_step", hooks.writers)
            if iteration == self.trainer.start_iter:
                on_all_ranks(lambda: hook_state.require_loadable(self.trainer))
            self._progress.phase = Phase.SAVING
            _call("after_step", [*hooks.savers, *hooks.preemptions])
            self._end_if_out_of_patience()
            if stops or data_failed:
                saver.save_before_leaving()
            elif hooks.evaluations_due(iteration + 1) and ranks["spans_the_step"].any():
                saver.hold()

        self._progress.phase = Phase.DONE
        if stops:
            self._close_writers()
            on_main_rank(self._stopper.settle_job)
            raise Stopped

    def after_train(self) -> None:
        trainer, scores = self.trainer, {}
        rest = d2compat.take_over_loop(trainer, self)
        d2compat.hooks_of(trainer).remove(self)
        if not self._has_begun:  # another hook's `before_train` has failed
            _call("after_train", rest)
            return
        self._hooks = hooks = HookGroups.of(rest)
        for watcher in (self._stall_watch, self._pace, self._losses):
            watcher.close()
        with self._attempt.ending():
            try:
                _call("after_train", hooks.timers + hooks.before_evaluation)
                if sys.exc_info()[0] is None:  # the trainer calls this from a `finally`
                    self._set_iteration(max(trainer.max_iter, trainer.start_iter))
                    scores = self._evaluate_and_keep_the_best(hooks.evaluations)
            finally:
                _call("after_train", hooks.shares + hooks.evaluations + hooks.users_after(scores))
                _call("after_train", [] if self._writers_are_closed else hooks.writers)
                _call("after_train", [*hooks.savers, *hooks.preemptions])

    def _agree(self) -> Messages:
        """Exchange the step's one message, and act on what any rank reports in it."""
        trainer, hooks = self.trainer, self._hooks
        with self._stall_watch.timing():
            losses = self._losses.report()
        can_stop = self._stopper is not None and trainer.iter + 1 < trainer.max_iter
        later = [*hooks.best, *(h for h in hooks.users if d2compat.acts_in(h, "after_step"))]
        ranks = exchange(
            losses | self._pace.report(self._stall_watch.data_s) | self._saver.report(),
            folder_may_be_lost=self._checkpointer.folder.may_be_lost,
            stop_signal=(signals.received() or 0) * can_stop,
            save_failed=any(each.checkpointer.writer.has_failed for each in hooks.savers),
            # A hook may be registered on one rank alone.
            acts_after_evaluation=bool(later),
            spans_the_step=any(map(spans_the_step, [*later, *hooks.writers])),
            **hooks.shares[0].pixels if hooks.shares else NO_PIXELS,
            **data_checks.report(trainer),
        )
        if ranks["folder_may_be_lost"].any():
            on_main_rank(self._checkpointer.folder.require_ownership)
        self._saver.messages = ranks
        self._losses.log(ranks)
        self._pace.judge(ranks)
        data_checks.check(trainer, ranks, self._checkpointer.folder.path)
        if ranks["save_failed"].any():
            for saver in hooks.savers:
                on_main_rank(saver.checkpointer.writer.wait)  # which raises the writer's error
        if ranks["stop_signal"].any():
            self._stopper.accept(int(ranks["stop_signal"].max()))
            logger.info(f"Stopping after iteration {trainer.iter}, on {reason()}.")
        elif ranks["data_failed"].any():
            logger.error(f"A rank's data has failed after iteration {trainer.iter}. Saving now.")
        for each in hooks.shares:
            each.messages = ranks
            each.after_step()
        return ranks

    def _secure_before_evaluation(self, ranks: Messages) -> None:
        """Have a checkpoint ready that the main rank alone can write, should the evaluation end.

        No checkpoint may fall between a hook's `before_step` and its `after_step`. So with such a
        hook, the step before this one is held, and a resume trains this one again.
        """
        for each in self._hooks.writers:
            if isinstance(each, Writers):
                each.write_metrics_file()
        if ranks["spans_the_step"].any():
            self._saver.save_held_if_due()
            return
        storage, progress = self.trainer.storage, self._progress
        progress.phase = Phase.BEFORE_EVALUATION
        progress.scalars = {
            name: [value, iteration, storage.smoothing_hints()[name]]
            for name, (value, iteration) in storage.latest().items()
            if iteration > progress.evaluated_at
        }
        self._saver.save_if_due()
        self._saver.hold()

    def _evaluate_and_keep_the_best(self, evaluations: list[EvalHook]) -> dict[str, float]:
        scores: dict[str, float] = {}
        self._progress.phase, self._progress.scalars = Phase.EVALUATION_AND_HOOKS, {}
        if not evaluations:
            return scores
        try:
            with evaluations[0].preemption.stopper.at_any_moment(self._save_held_and_close):
                for each in evaluations:
                    scores |= each.evaluate()
        except Exception:
            if comm.is_main_process():
                with contextlib.suppress(D2DistError):  # the first error is the one to report
                    self._saver.write_held()
            raise
        iteration, folder = self.trainer.iter, self._checkpointer.folder
        self._progress.scores[iteration], self._progress.evaluated_at = scores, iteration
        tests = {word: test for hook in evaluations for word, test in hook.tests.items()}
        if scores and comm.is_main_process() and folder.is_owned:
            add_scores(
                folder.path, Scored(without_nan(scores), iteration, tests, evaluations[0].weights)
            )
        stale = with_another_test(
            [*self._hooks.best, *self._hooks.users], self._checkpointer, tests
        )
        if self.trainer.start_iter >= self.trainer.max_iter:  # a finished run is only tested anew
            self._hooks.leave_out(stale)
        else:
            forget_the_best(stale, self._checkpointer)
            self._progress.tests = tests
        for best in self._hooks.best:
            best.keep_if_better()
        return scores

    def _end_if_out_of_patience(self) -> None:
        for why in (best.reason_to_stop for best in self._hooks.best if best.is_out_of_patience):
            if self.trainer.iter < self.trainer.start_iter:
                self._checkpointer.refuse_an_early_stop_of_another_config()
            logger.info(f"Stopping early, after iteration {self.trainer.iter}: {why}.")
            self._saver.save_final()
            raise StoppedEarly(why)

    def _finish_the_resumed_step(self, registered: list[HookBase]) -> None:
        """Do what the checkpoint's own step still lacked when it was saved."""
        trainer, hooks, last = self.trainer, self._hooks, self.trainer.start_iter - 1
        self._set_iteration(last)
        due = [each for each in hooks.evaluations if each.is_unfinished(last)]
        owed = owed_hooks(registered, self._progress.phase, evaluates=bool(due))
        if due:
            logger.info(f"The evaluation after iteration {last} is unfinished. It runs now.")
        scores = self._evaluate_and_keep_the_best(due)
        for hook in hooks.users_after(scores):
            if hook in owed or d2compat.metric_of(hook) in scores:
                _make_up_for(hook, last)
        _call("after_step", hooks.writers if due or owed else [])
        self._progress.phase = Phase.DONE
        if trainer.start_iter < trainer.max_iter:
            self._end_if_out_of_patience()
        elif trainer.start_iter == trainer.max_iter > 0:
            _call("save_final", hooks.savers)  # it may have been killed between its last two saves
        self._set_iteration(trainer.start_iter)

    def _require_loadable_hooks_if_ready(self) -> None:
        """A hook may have no state before its first step, after which this is checked again."""
        with contextlib.suppress(AttributeError):
            hook_state.require_loadable(self.trainer)

    def _set_iteration(self, iteration: int) -> None:
        """For work outside the trainer's loop. Hooks have no other way to learn the iteration."""
        self.trainer.iter = self.trainer.storage.iter = iteration

    def _stop_without_saving(self) -> None:
        """For another thread of the main rank, while the attempt's first step hangs."""
        self._stopper.stop_now(lambda: self._attempt.end("stopped", reason()))

    def _save_held_and_close(self) -> None:
        self._saver.write_held()
        self._close_writers()

    def _close_writers(self) -> None:
        """A stop cannot leave this to `after_train`: SLURM may kill a job once it is requeued."""
        self._attempt.end("stopped", reason())
        self._writers_are_closed = True
        for hook in self._hooks.writers:
            try:
                hook.after_train()
            except Exception as error:  # no reason to lose the requeue
                logger.warning(f"A writer could not be closed: {error}")


def _make_up_for(hook: HookBase, iteration: int) -> None:
    try:
        hook.after_step()
    except Exception:
        logger.error(
            f"{type(hook).__name__} fails in iteration {iteration}, which this run resumes. "
            f"If it needs what no checkpoint holds, such as gradients, set its "
            f"before_evaluation = True, and add --resume."
        )
        raise


def _call(method: str, hooks: Iterable[HookBase]) -> None:
    for hook in hooks:
        getattr(hook, method)()
