"""When the data or a step fails or hangs, the run says where, and keeps what it can."""

import signal
import time

import pytest
import torch
from detectron2.engine import CallbackHook, IterationTimer, SimpleTrainer

import d2dist
from d2dist import d2compat
from tests.hooks.descending import Descending, weights
from tests.runs import Run
from tests.support import on_ranks

PLAIN = ("train.eval_period=0", "train.checkpointer.period=99", "train.max_iter=16")
TWO = ("--num-gpus=2", *PLAIN)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory, datasets):
    run = Run(tmp_path_factory.mktemp("two"), datasets=datasets)
    run.start(*TWO).succeeds()
    return run


def steps_of_rank_1(run):
    return [each["iteration"] for each in run.trace() if each["rank"] == 1]


def assert_no_step_is_lost(run, reference):
    """A rank whose data is sound begins one step more."""
    last = steps_of_rank_1(run)[-1]
    assert run.checkpoints() == [f"model_{last:07d}"]
    run.start("--resume", *TWO).succeeds()
    assert steps_of_rank_1(run) == list(range(16))
    run.assert_ends_like(reference)


@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.long), 2])
@pytest.mark.long
def test_a_mappers_error_on_one_rank(run, on_two_ranks, workers):
    command = run.start(
        *TWO, f"dataloader.train.num_workers={workers}", faults={"sample 20": (1, "raise")}
    )
    command.fails("error: rank 1 (", "raised RuntimeError", "in act", "with --resume")
    assert "could not reach" not in command.output
    assert_no_step_is_lost(run, on_two_ranks)


@pytest.mark.long
def test_a_worker_that_is_killed_in_the_middle_of_a_step(run, on_two_ranks):
    run.start(*TWO, faults={"step 5": (1, "kill a worker")}).fails("error: rank 1 (", "is killed")
    assert steps_of_rank_1(run)[-1] == 5
    assert_no_step_is_lost(run, on_two_ranks)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "workers"), [(999, 2), ((1, 999), 0)], ids=["all ranks", "one rank"]
)
def test_data_that_hangs_times_out(run, on_two_ranks, fault, workers):
    words = (*TWO, f"dataloader.train.num_workers={workers}", "d2dist.launch.timeout_s=8")
    command = run.start(*words, faults={"sample 20": fault})
    assert command.fails("The loader is stuck", "in act").status == 1
    command.leaves_nothing()
    assert_no_step_is_lost(run, on_two_ranks)


@pytest.mark.long
def test_a_stop_signal_while_the_data_hangs(run, on_two_ranks):
    command = run.start(*TWO, faults={"sample 20": 999})
    command.until(lambda: 11 in steps_of_rank_1(run))  # each of two workers maps six steps
    command.kill(signal.SIGTERM)
    assert command.wait(25).status == 75, command.output
    assert_no_step_is_lost(run, on_two_ranks)


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_that_hangs_on_all_ranks_keeps_the_last_checkpoint(run, ranks):
    words = (f"--num-gpus={ranks}", "d2dist.launch.timeout_s=5")
    command = run.start(*words, faults={"step 8": 999})
    assert command.fails("is stuck", "in act", "with --resume").status == 1
    assert run.checkpoints() == ["model_0000007"]


@pytest.mark.long
def test_a_stop_signal_while_the_first_batch_hangs(run):
    command = run.start(*TWO, faults={"sample 2": 999})
    command.until(lambda: run.trace("sample 2"))
    command.kill(signal.SIGTERM)
    assert command.wait(30).status == 75, command.output


def stock_trainer(folder, loader, evaluate=dict, *hooks):
    model = Descending()
    trainer = SimpleTrainer(model, loader, torch.optim.SGD(model.parameters(), 1))
    checkpointer = d2dist.Checkpointer(model, str(folder), trainer=trainer)
    own = d2dist.training_hooks(
        checkpointer, evaluate, max_iter=6, eval_period=2, period=9, writers=[]
    )
    trainer.register_hooks([*hooks, *own])
    return trainer


def test_a_stock_trainer_saves_too_and_logs_its_wait(tmp_path):
    def check(_):
        trainer = stock_trainer(tmp_path, (time.sleep(0.1) or 1 / n for n in (3, 2, 1, 0)))
        with pytest.raises(ZeroDivisionError):
            trainer.train(0, 6)
        assert "run_step" not in vars(trainer)
        return [seconds >= 0.1 for seconds, _ in trainer.storage.history("data_time").values()]

    assert on_ranks(1, check) == [[True] * 3]
    assert weights(tmp_path) == {"model_0000002": -3}


def test_the_logged_time_holds_the_wait_for_another_ranks_data(tmp_path):
    def check(rank):
        batches = (time.sleep(0.1 * rank) or [0] for _ in range(6))
        trainer = SimpleTrainer(
            model := Descending(), batches, torch.optim.SGD(model.parameters(), 0)
        )
        trainer.data_loader = torch.utils.data.DataLoader([])  # a kind that is loaded ahead
        d2compat.replace_batches(trainer, batches)
        checkpointer = d2dist.Checkpointer(model, str(tmp_path), trainer=trainer)
        own = d2dist.training_hooks(
            checkpointer, dict, max_iter=6, eval_period=0, period=9, writers=[]
        )
        trainer.register_hooks([IterationTimer(), *own])
        trainer.train(0, 6)
        return trainer.storage.history("time").median(4)

    assert min(on_ranks(2, check)) > 0.05


def test_data_that_a_hook_renews_has_not_failed(tmp_path):
    def renew(trainer):
        if trainer.iter % 2:
            d2compat.replace_batches(trainer, iter(range(2)))

    def check(_):
        evaluated, hook = [], CallbackHook(after_step=renew)
        trainer = stock_trainer(tmp_path, range(2), lambda: evaluated.append(trainer.iter), hook)
        trainer.train(0, 6)
        return evaluated

    assert on_ranks(1, check) == [[1, 3, 6]]
    assert weights(tmp_path) == {"model_final": -6}


def test_a_loss_that_is_not_finite_names_its_rank_and_images(run):
    command = run.start(*TWO, faults={"step 2": (1, "NaN loss")}).fails(
        "error: rank 1 (", "loss is nan"
    )
    step = next(each for each in run.trace() if (each["rank"], each["iteration"]) == (1, 2))
    message = command.output.rpartition("d2dist: error")[2]
    assert message.count(".jpg") == len(step["samples"])
    assert all(f"{number:06d}.jpg" in message for number, _ in step["samples"])


def test_weights_that_are_not_finite_evict_nothing(run):
    words = ("train.checkpointer.max_to_keep=1", "train.max_iter=16")
    run.start(*words, faults={"step 15": (0, "NaN gradient")}).fails(
        "is not saved", "head.0.weight"
    )
    assert run.checkpoints() == ["model_0000007"]
