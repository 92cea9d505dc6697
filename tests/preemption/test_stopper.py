"""Stops in a user's own script. Each test is forked, since it signals its own process."""

import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch
from detectron2.config import get_cfg

import d2dist
from d2dist import signals
from d2dist.preemption.stopper import Stopper
from d2dist.settings import PreemptionSettings
from tests.support import on_ranks, wait_until

RECORDS = [{"height": 10 + n, "width": 40 - n} for n in range(12)]


class Model(torch.nn.Linear):
    def __init__(self, signal_at=None):
        super().__init__(1, 1)
        self.steps, self._signal_at = 0, [signal_at]

    def forward(self, _):
        if [self.steps] == self._signal_at:
            os.kill(os.getpid(), signal.SIGUSR1)
        self.steps += 1
        return self.weight.sum()


def build(folder, model, evaluate=dict, **options):
    trainer = d2dist.Trainer(model, range(99), torch.optim.SGD(model.parameters(), 0.1))
    checkpointer = d2dist.Checkpointer(model, str(folder), trainer=trainer)
    hooks = d2dist.training_hooks(
        checkpointer, evaluate, max_iter=4, eval_period=0, period=9, **{"writers": [], **options}
    )
    trainer.register_hooks(hooks)
    checkpointer.resume_or_load("")
    return trainer, hooks


def process_state():
    handlers = [signal.getsignal(number) for number in signals.STOP_SIGNALS]
    threads = {each for each in threading.enumerate() if "ThreadPool" not in each.name}
    return handlers, threads, signals.received(), multiprocessing.active_children()


def term_ends_a_child():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(9,))
    child.start()
    time.sleep(0.2)
    os.system(f"kill {child.pid}")  # from another process than its parent
    child.join(1)
    ended = not child.is_alive()
    child.kill()
    child.join()
    return ended


@pytest.mark.parametrize("ending", ["unused", "trained", "stopped", "failed"])
def test_with_leaves_the_process_as_it_was(tmp_path, ending):
    def check(_):
        signal.signal(signal.SIGUSR2, lambda *_: None)
        before = process_state()
        model = Model(signal_at=1 if ending == "stopped" else None)
        trainer, hooks = build(tmp_path, model, writers=None)
        try:
            with hooks:
                assert process_state() != before
                if ending == "failed":
                    trainer.model.eval()
                if ending != "unused":
                    trainer.train(0, 4)
        except (SystemExit, RuntimeError) as error:
            assert getattr(error, "code", 1) == {"stopped": 75, "failed": 1}[ending]
        assert process_state() == before
        return model.steps

    assert on_ranks(1, check) == [{"trained": 4, "stopped": 2}.get(ending, 0)]


def test_children_are_guarded_only_inside(tmp_path):
    def check(_):
        with Stopper(PreemptionSettings()):
            inside = term_ends_a_child()
        return inside, term_ends_a_child()

    assert on_ranks(1, check) == [(False, True)]


def test_without_with_each_training_listens_until_it_ends(tmp_path):
    def check(_):
        before = process_state()
        trainer, _ = build(tmp_path, Model(signal_at=5))
        trainer.train(0, 4)
        assert process_state() == before
        with pytest.raises(SystemExit):
            trainer.train(4, 9)
        assert signals.is_listening()  # SLURM's next TERM must not cut the exit short

    on_ranks(1, check)
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000005.pth"


def test_a_training_that_ends_well_cleans_up_after_one_that_failed(tmp_path):
    def check(_):
        before = process_state()
        failing, _ = build(tmp_path, Model())
        failing.model.eval()
        with pytest.raises(RuntimeError):
            failing.train(0, 4)
        build(tmp_path, Model())[0].train(0, 4)
        assert process_state() == before

    on_ranks(1, check)


def test_a_slow_scontrol_does_not_hold_up_the_end(scontrol, monkeypatch, tmp_path):
    scontrol(": >asked; while [ ! -e closed ]; do /bin/sleep 0.1; done")
    monkeypatch.setenv("SLURM_JOB_ID", "7")

    def check(_):
        with Stopper(PreemptionSettings()):
            wait_until((tmp_path / "asked").exists)
        (tmp_path / "closed").touch()
        return len(threading.enumerate())

    assert on_ranks(1, check) == [2]  # the block ended while its thread was still asking


def test_a_given_stopper_outlives_the_training(tmp_path):
    def check(_):
        with Stopper(PreemptionSettings()) as stopper:
            trainer, hooks = build(tmp_path, Model(), stopper=stopper)
            with hooks:
                trainer.train(0, 4)
            return signals.is_listening()

    assert on_ranks(1, check) == [True]


def test_the_default_trainer_takes_a_step_and_a_with(tmp_path):
    class Twice(d2dist.Trainer):
        def update(self):
            super().update(), super().update()

    class Trainer(d2dist.DefaultTrainer):
        trainer_class = Twice

        @classmethod
        def build_model(cls, cfg):
            return Model()

        @classmethod
        def build_optimizer(cls, cfg, model):
            torch.nn.init.zeros_(model.weight)
            return torch.optim.SGD(model.parameters(), 1)

        @classmethod
        def build_train_loader(cls, cfg):
            return d2dist.build_train_loader(
                RECORDS, mapper=None, total_batch_size=2, num_workers=1
            )

    def check(_):
        cfg, before = get_cfg(), process_state()
        solver = ["SOLVER.MAX_ITER", 3, "SOLVER.WARMUP_ITERS", 0, "SOLVER.STEPS", ()]
        cfg.merge_from_list(["OUTPUT_DIR", str(tmp_path), *solver])
        with Trainer(cfg) as trainer:
            trainer.resume_or_load()
            trainer.train()
        wait_until(lambda: process_state() == before, 5, lambda: process_state())
        return trainer.model.weight.item()

    assert on_ranks(1, check) == [-6]


@pytest.mark.parametrize(("end", "stops"), [(100, True), (9000, False)])
def test_the_time_limit_counts_as_a_stop_signal(scontrol, monkeypatch, end, stops):
    now = int(time.time())
    scontrol(f"echo JobState=RUNNING StartTime={now - 9000} EndTime={now + end}; : >asked")
    monkeypatch.setenv("SLURM_JOB_ID", "7")

    def check(_):
        with Stopper(PreemptionSettings()):
            wait_until(lambda: os.path.exists(os.environ["PATH"] + "/asked"))
            wait_until(signals.received) if stops else time.sleep(0.3)
            return bool(signals.received())

    assert on_ranks(1, check) == [stops]
