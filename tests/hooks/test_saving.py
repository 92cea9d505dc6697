"""Periodic checkpoints are written from a snapshot, while training goes on."""

import os
import signal
import threading
import time

import pytest
import torch
from detectron2.engine import CallbackHook, PeriodicWriter
from detectron2.utils.events import EventWriter

import d2dist
from d2dist.checkpoint.snapshot import Snapshots
from d2dist.preemption.stopper import Stopper
from tests.hooks.descending import Descending, weights
from tests.support import on_ranks, wait_until


def train(folder, write, *first_hooks, evaluate=dict, eval_period=0, period=2, **saving):
    """Six steps. `write(name)` is called before each file is written."""

    class Watched(d2dist.Checkpointer):
        def write(self, name, contents, **options):
            write(name)
            super().write(name, contents, **options)

    model = Descending()
    trainer = d2dist.Trainer(model, range(99), torch.optim.SGD(model.parameters(), 1))
    checkpointer = Watched(model, str(folder), trainer=trainer)
    hooks = d2dist.training_hooks(
        checkpointer,
        evaluate,
        max_iter=6,
        eval_period=eval_period,
        period=period,
        writers=[],
        **saving,
    )
    trainer.register_hooks([*first_hooks, *hooks])
    checkpointer.resume_or_load("")
    with hooks:
        trainer.train(0, 6)


def at(iteration, act):
    return CallbackHook(after_step=lambda trainer: trainer.iter == iteration and act())


def test_a_snapshot_keeps_views_and_metadata_and_reuses_its_memory():
    model, snapshots = torch.nn.BatchNorm2d(4), Snapshots()
    base = torch.arange(12.0).view(3, 4)
    contents = {"model": model.state_dict(), "views": [base.t(), base[1]], "other": [{"a": 1}]}
    first = snapshots.take(contents)
    torch.testing.assert_close(first, contents, rtol=0, atol=0)
    assert first["model"]._metadata == contents["model"]._metadata
    assert first["views"][1].data_ptr() == first["views"][0].data_ptr() + 16
    base += 1
    contents["other"][0]["a"] = 2
    assert (first["views"][1].tolist(), first["other"]) == ([4, 5, 6, 7], [{"a": 1}])
    assert snapshots.take(contents)["views"][0].data_ptr() == first["views"][0].data_ptr()


def test_steps_go_on_during_a_write_and_do_not_reach_its_file(tmp_path):
    def check(_):
        stepped = threading.Event()

        def write(_):
            assert stepped.wait(20)

        train(tmp_path, write, at(2, stepped.set))

    on_ranks(1, check)
    ends = {"model_0000001": -2, "model_0000003": -4, "model_0000005": -6, "model_final": -6}
    assert weights(tmp_path) == ends


def test_a_failed_write_ends_the_next_step_on_every_rank(tmp_path):
    def check(_):
        steps = []
        pause = CallbackHook(before_step=lambda t: (steps.append(t.iter), time.sleep(0.3)))
        with pytest.raises(d2dist.D2DistError, match=r"Cannot write .*model_0000001"):
            train(tmp_path, lambda name: (tmp_path / f".d2dist.{name}.pth.partial").mkdir(), pause)
        return steps

    assert on_ranks(2, check) == [[0, 1, 2]] * 2


@pytest.mark.parametrize("eval_period", [0, 2])
def test_a_stop_waits_for_the_write_and_repeats_it_only_with_news(
    tmp_path, monkeypatch, eval_period
):
    events = []

    class Writer(EventWriter):
        def write(self):
            assert "closed" not in events

        def close(self):
            events.append("closed")

    def write(name):
        time.sleep(0.3)
        events.append(name)

    def check(_):
        monkeypatch.setattr(Stopper, "settle_job", lambda _: events.append(weights(tmp_path)))
        monkeypatch.setattr(Stopper, "_stop_when_idle", lambda _: None)
        stop = CallbackHook(before_step=lambda t: t.iter and os.kill(os.getpid(), signal.SIGUSR1))
        with pytest.raises(SystemExit):
            train(tmp_path, write, stop, PeriodicWriter([Writer()]), eval_period=eval_period)
        return events

    writes = ["model_0000001"] * (2 if eval_period else 1)  # the second says that it is evaluated
    assert on_ranks(1, check) == [[*writes, "closed", {"model_0000001": -2}]]


def test_another_error_waits_for_the_write(tmp_path):
    def check(_):
        with pytest.raises(ZeroDivisionError):
            train(tmp_path, lambda _: time.sleep(0.3), at(2, lambda: 1 / 0))
        found = weights(tmp_path)
        wait_until(lambda: threading.active_count() == 1, 5)
        return found

    assert on_ranks(1, check) == [{"model_0000001": -2}]


def test_a_subclass_that_uploads_still_sees_each_file(tmp_path):
    uploaded = []

    class Uploading(d2dist.PeriodicCheckpointer):
        def save(self):
            super().save()
            uploaded.append(weights(tmp_path)[self.name])

    model = Descending()
    trainer = d2dist.Trainer(model, range(99), torch.optim.SGD(model.parameters(), 1))
    trainer.register_hooks(
        [Uploading(d2dist.Checkpointer(model, str(tmp_path), trainer=trainer), 2)]
    )
    trainer.train(0, 6)
    assert uploaded == [-2, -4, -6]


@pytest.mark.parametrize("eval_period", [0, 2])
def test_each_save_by_the_clock_replaces_the_one_before(tmp_path, eval_period):
    def check(rank):
        def note(name):
            found.append((name, sorted(weights(tmp_path))))

        found, options = [], {"period": 3, "max_to_keep": 1, "eval_period": eval_period}
        train(tmp_path, note, save_every_s=1e-9, **options)
        return [(name[-1], "".join(file[-1] for file in files)) for name, files in found[:5]]

    written = [("0", ""), ("1", "0"), ("2", "1"), ("3", "2"), ("4", "23")]
    assert on_ranks(2, check) == [written, []]
    assert weights(tmp_path) == {"model_0000005": -6, "model_final": -6}


def test_max_to_keep_spares_a_hooks_file_and_no_resume_takes_it(tmp_path):
    def milestone(trainer):
        if trainer.iter == 2:
            trainer._hooks[-1]._checkpointer.save("model_0000002")
            assert (tmp_path / "last_checkpoint").read_text() == "model_0000001.pth"

    on_ranks(1, lambda _: train(tmp_path, str, CallbackHook(after_step=milestone), max_to_keep=1))
    assert weights(tmp_path) == {"model_0000002": -3, "model_0000005": -6, "model_final": -6}
