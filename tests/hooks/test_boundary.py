"""The order at the end of a step, and what a checkpoint from inside an evaluation holds."""

import contextlib
import multiprocessing
import os
import signal
import time

import pytest
import torch
from detectron2.engine import CallbackHook, HookBase, PeriodicWriter, SimpleTrainer, hooks
from detectron2.utils.events import EventWriter

import d2dist
from d2dist import processes
from d2dist.config.train_settings import BestSettings
from d2dist.hooks.best import BestCheckpoint
from tests.hooks.descending import Descending, weights
from tests.support import on_ranks


def build(folder, kind=d2dist.Trainer):
    """A model whose weight is -n after n steps."""
    model = Descending()
    trainer = kind(model, range(99), torch.optim.SGD(model.parameters(), 1))
    return trainer, d2dist.Checkpointer(model, str(folder), trainer=trainer)


def usual_hooks(checkpointer, evaluate, **options):
    usual = {"max_iter": 6, "eval_period": 2, "period": 99, "writers": []}
    return d2dist.training_hooks(checkpointer, evaluate, **usual | options)


def exit_status(function, *args):
    """In a process of its own, since a stop in an evaluation ends that process at once."""
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    child.join()
    return child.exitcode


class Noting(HookBase):
    def __init__(self, calls, name, **attributes):
        self.note = lambda: calls.append(name)
        vars(self).update(attributes)

    def before_step(self):
        pass

    def after_step(self):
        self.note()

    def after_train(self):
        self.note()


@pytest.mark.parametrize("base", [d2dist.Trainer, SimpleTrainer])
def test_hooks_run_once_each_in_the_declared_order(tmp_path, base):
    class Overriding(base):
        def after_step(self):
            calls.append("trainer")
            super().after_step()

    class Writer(EventWriter):
        def write(self):
            calls.append("writer")

    def check(_):
        trainer, checkpointer = build(tmp_path, Overriding)
        own = usual_hooks(checkpointer, lambda: calls.append("evaluation"), eval_period=1)
        late = Noting(calls, "added in step 0")
        adding = CallbackHook(after_step=lambda t: t.iter or t.register_hooks([late]))
        first = [PeriodicWriter([Writer()], 1), Noting(calls, "first"), adding]
        last = [Noting(calls, "second"), Noting(calls, "ahead", before_evaluation=True)]
        trainer.register_hooks([*first, *own, *last])
        trainer.train(0, 3)
        return calls

    calls, ahead, users = [], ["trainer", "ahead"], ["first", "second", "added in step 0", "writer"]
    assert on_ranks(1, check)[0] == [
        *[*ahead, "evaluation", "first", "second", "writer"],
        *[*ahead, "evaluation", *users],
        *[*ahead, *users],  # the last step's evaluation comes when training ends
        *["ahead", "evaluation", *users],
    ]


def test_the_best_files_hold_what_was_scored_whatever_a_hook_does_next(tmp_path):
    def prune(trainer):
        trainer.storage.put_scalar("own", -abs(trainer.iter - 3))
        trainer.model.weight.data *= 2

    def check(_):
        trainer, checkpointer = build(tmp_path)
        scored = {}

        def evaluate():
            scored[trainer.iter] = trainer.model.weight.item()
            return {"score": -abs(trainer.iter - 3)}

        own = usual_hooks(checkpointer, evaluate)
        best = BestCheckpoint(
            own.find(d2dist.PeriodicCheckpointer), BestSettings("score", "max", 9)
        )
        stock = [
            hooks.BestCheckpointer(2, checkpointer, m, file_prefix=m) for m in ("score", "own")
        ]
        trainer.register_hooks([CallbackHook(after_step=prune), *own, *stock, best])
        trainer.train(0, 6)
        return scored[3]

    (scored,), found = on_ranks(1, check), weights(tmp_path)
    # A checkpointer of a hook's own metric has to wait for that hook.
    assert (found["model_best"], found["score"], found["own"]) == (scored, scored, 2 * scored)


@pytest.mark.parametrize("ahead", [True, False])
def test_the_best_weights_are_never_chosen_by_an_earlier_steps_value(tmp_path, ahead):
    def check(_):
        trainer, checkpointer = build(tmp_path)
        logs = CallbackHook(after_step=lambda t: t.storage.put_scalar("own", -abs(t.iter - 2.4)))
        logs.before_evaluation, own = ahead, usual_hooks(checkpointer, dict)
        best = BestCheckpoint(own.find(d2dist.PeriodicCheckpointer), BestSettings("own", "max", 9))
        trainer.register_hooks([*own, logs, best])
        refused = pytest.raises(d2dist.D2DistError, match="before_evaluation = True")
        with contextlib.nullcontext() if ahead else refused:
            trainer.train(0, 6)

    on_ranks(1, check)
    saved = {"model_best": -4, "model_final": -6} if ahead else {"model_0000001": -2}
    assert weights(tmp_path) == saved


class Jitter(HookBase):
    """Its `after_step` needs a draw of its `before_step`, which it does not save."""

    def before_step(self):
        self.noise = torch.rand(1)
        self.trainer.model.weight.data += self.noise

    def after_step(self):
        self.trainer.model.weight.data -= self.noise / 2


class Halving(HookBase):
    def after_step(self):
        self.trainer.model.weight.data /= 2


def attempt(folder, hook, fault=None, options=None):
    """`fault` strikes in the evaluation after iteration 3."""

    def evaluate():
        if trainer.iter == 3 and fault == "error":
            raise OSError("the test set is gone")
        if trainer.iter == 3 and fault:
            for thread in list(processes.finish_before_exit):
                thread.join()
            os.kill(os.getpid(), fault)
            time.sleep(60)

    torch.manual_seed(0)
    trainer, checkpointer = build(folder)
    trainer.register_hooks([*usual_hooks(checkpointer, evaluate, **options or {}), hook()])
    checkpointer.resume_or_load("")
    trainer.train(checkpointer.start_iter, 6)


@pytest.mark.parametrize(("hook", "saved"), [(Jitter, "model_0000002"), (Halving, "model_0000003")])
@pytest.mark.parametrize(
    ("fault", "status", "period"),
    [(signal.SIGUSR1, 75, 99), ("error", 1, 99), (signal.SIGUSR1, 75, 4), (signal.SIGKILL, -9, 4)],
)
def test_an_evaluation_that_ends_early_costs_no_hook_its_step(
    tmp_path, hook, saved, fault, status, period
):
    calm, troubled, options = tmp_path / "calm", tmp_path / "troubled", {"period": period}
    assert exit_status(attempt, calm, hook, None, options) == 0
    assert weights(calm).keys() == {"model_final", *["model_0000003"] * (period == 4)}
    assert exit_status(attempt, troubled, hook, fault, options) == status
    assert list(weights(troubled)) == [saved]
    assert exit_status(attempt, troubled, hook, None, options) == 0
    assert weights(troubled)["model_final"] == weights(calm)["model_final"]


def test_the_checkpoint_of_an_evaluated_step_holds_its_hooks_work_once(tmp_path):
    assert exit_status(attempt, tmp_path, Halving, None, {"period": 4}) == 0
    calm = weights(tmp_path)
    assert calm == {"model_0000003": -15 / 16, "model_final": -63 / 64}
    (tmp_path / "last_checkpoint").write_text("model_0000003.pth")
    (tmp_path / "model_final.pth").unlink()
    assert exit_status(attempt, tmp_path, Halving, None, {"period": 4}) == 0
    assert weights(tmp_path) == calm


def test_a_resume_with_another_period_neither_skips_nor_repeats_a_hook(tmp_path):
    assert exit_status(attempt, tmp_path / "calm", Halving) == 0
    expected = weights(tmp_path / "calm")["model_final"]

    exit_status(attempt, tmp_path / "skips", Halving, signal.SIGUSR1)
    exit_status(attempt, tmp_path / "skips", Halving, None, {"eval_period": 0})
    assert weights(tmp_path / "skips")["model_final"] == expected

    exit_status(attempt, tmp_path / "repeats", Halving, None, {"eval_period": 0, "period": 4})
    (tmp_path / "repeats" / "last_checkpoint").write_text("model_0000003.pth")
    exit_status(attempt, tmp_path / "repeats", Halving)
    assert weights(tmp_path / "repeats")["model_final"] == expected


def test_the_exported_hooks_work_one_by_one_and_several_of_a_kind(tmp_path):
    def check(_):
        trainer, checkpointer = build(tmp_path, SimpleTrainer)
        savers = [
            d2dist.PeriodicCheckpointer(checkpointer, period, file_prefix=prefix)
            for period, prefix in [(2, "model"), (3, "milestone")]
        ]
        seen, preemption = [], d2dist.Preemption(savers[0])
        evaluations = [
            d2dist.EvalHook(n, lambda n=n: seen.append((n, trainer.iter)), preemption)
            for n in (2, 4)
        ]
        stop = CallbackHook(
            before_step=lambda t: t.iter == 4 and signal.raise_signal(signal.SIGUSR1)
        )
        registered = [preemption, *evaluations, *savers, stop]
        trainer.register_hooks(registered)
        with pytest.raises(SystemExit) as stopped, preemption:
            trainer.train(0, 6)
        assert trainer._hooks == registered
        return stopped.value.code, seen

    assert on_ranks(1, check) == [(75, [(2, 1), (2, 3), (4, 3)])]
    ends = {"model_0000001": -2, "milestone_0000002": -3, "model_0000003": -4, "model_0000004": -5}
    assert weights(tmp_path) == ends


def test_a_hook_that_fails_to_begin_still_lets_every_hook_end_once(tmp_path):
    def check(_):
        trainer, checkpointer = build(tmp_path)
        calls, failing = [], CallbackHook(before_train=lambda _: 1 / 0)
        trainer.register_hooks([*usual_hooks(checkpointer, dict), failing, Noting(calls, "end")])
        with pytest.raises(ZeroDivisionError):
            trainer.train(0, 6)
        return calls

    assert on_ranks(1, check) == [["end"]]


@pytest.mark.long
def test_an_early_stop_in_the_first_step_after_a_resume_is_a_finish(run):
    words = (
        "--resume",
        "train.best_checkpoint={metric: lr, mode: max, patience: 1}",
        "train.eval_period=4",
    )
    run.start(*words, faults={"step 6": (0, "SIGUSR1")}).fails("Stopping after iteration 6")
    assert "Stopping early, after iteration 7" in run.start(*words).succeeds().output


def test_a_longer_run_does_not_replace_stocks_best_file_with_a_worse_one(tmp_path):
    def train(max_iter):
        trainer, checkpointer = build(tmp_path)
        scores = {1: 1, 3: 5, 4: 5, 5: 3, 8: 2, 7: 2}
        own = usual_hooks(checkpointer, lambda: {"score": scores[trainer.iter]})
        trainer.register_hooks([*own, hooks.BestCheckpointer(2, checkpointer, "score")])
        checkpointer.resume_or_load("")
        trainer.train(checkpointer.start_iter, max_iter)

    assert [exit_status(train, 4), exit_status(train, 8)] == [0, 0]
    assert weights(tmp_path)["model_best"] == -4


def test_a_hooks_error_in_the_resumed_step_ends_the_run_until_it_is_mended(tmp_path):
    class Norms(HookBase):
        def after_step(self):
            self.trainer.model.weight.grad.norm()

    assert [exit_status(attempt, tmp_path, Norms, f) for f in (signal.SIGUSR1, None)] == [75, 1]
    Norms.before_evaluation = True
    assert exit_status(attempt, tmp_path, Norms) == 0
    assert weights(tmp_path)["model_final"] == -6


@pytest.mark.parametrize(
    ("state", "phrase", "steps"),
    [
        (lambda _: {"a": [lambda: 0]}, "Keeping holds a builtins.function", 0),
        (lambda hook: {"a": hook.late}, "Keeping holds a builtins.function", 1),
        (lambda _: {"a": 1}, "Give it a load_state_dict", 0),
    ],
)
def test_a_hook_whose_state_cannot_be_loaded_is_refused_at_the_start(
    tmp_path, state, phrase, steps
):
    class Keeping(HookBase):
        state_dict = state

        def after_step(self):
            self.late = lambda: 0

    def check(_):
        trainer, checkpointer = build(tmp_path)
        trainer.register_hooks([*usual_hooks(checkpointer, dict), Keeping()])
        with pytest.raises(d2dist.D2DistError, match=phrase):
            trainer.train(0, 6)
        return trainer.model.weight.item()

    assert on_ranks(2, check) == [-steps] * 2


def test_a_hooks_own_stop_iteration_is_not_the_end_of_the_data(tmp_path):
    def check(_):
        trainer, checkpointer = build(tmp_path)
        buggy = CallbackHook(after_step=lambda _: next(iter([])))
        trainer.register_hooks([*usual_hooks(checkpointer, dict), buggy])
        with pytest.raises(StopIteration) as raised:
            trainer.train(0, 6)
        return isinstance(raised.value, d2dist.D2DistError)

    assert on_ranks(1, check) == [False]


def test_a_subclass_of_an_exported_hook_gets_its_after_step(tmp_path):
    def check(_):
        def noting(kind):
            class Own(kind):
                def after_step(self):
                    super().after_step()
                    calls.append(kind.__name__)

            return Own

        calls, (trainer, checkpointer) = [], build(tmp_path)
        saver = noting(d2dist.PeriodicCheckpointer)(checkpointer, 9)
        preemption = noting(d2dist.Preemption)(saver)
        others = [noting(d2dist.EvalHook)(1, dict, preemption), noting(d2dist.UsefulShare)()]
        trainer.register_hooks([preemption, saver, *others])
        trainer.train(0, 1)
        return calls

    assert on_ranks(1, check) == [["UsefulShare", "EvalHook", "PeriodicCheckpointer", "Preemption"]]


def test_what_would_run_hooks_twice_or_never_is_refused(tmp_path):
    class OwnLoop(d2dist.Trainer):
        def after_step(self):
            for hook in list(self._hooks):
                hook.after_step()

    def check(_):
        trainer, checkpointer = build(tmp_path, OwnLoop)
        trainer.register_hooks(usual_hooks(checkpointer, dict))
        with pytest.raises(d2dist.D2DistError, match="Hooks run twice"):
            trainer.train(0, 6)
        trainer, checkpointer = build(tmp_path)
        trainer.register_hooks([d2dist.Preemption(d2dist.PeriodicCheckpointer(checkpointer, 9))])
        with pytest.raises(d2dist.D2DistError, match="is not registered"):
            trainer.train(0, 6)

    on_ranks(1, check)
