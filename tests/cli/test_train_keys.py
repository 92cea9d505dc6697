"""What a config can ask for around the training: hooks, the best weights, epochs and test sets."""

import signal

import pytest
import torch

from d2dist.hooks.wandb_files import records_in
from tests.conftest import needs_module

BEST = "train.best_checkpoint={metric: toy/scripted, mode: max}"
VAL_LOSS = "dataloader.val_loss=${optional.val_loss}"


@pytest.fixture
def run(run):
    return run.use("hooks_config.py")


def start(run, *words, faults=None):
    return run.start("--resume", *words, faults=faults)


def stop_in_evaluation(run, iteration, *words):
    command = start(run, *words, faults={f"evaluation {iteration}": (0, 200)})
    command.until(lambda: run.trace(f"evaluation {iteration}"))
    command.kill(signal.SIGTERM)
    assert command.wait(40).status == 75, command.output
    return command


def assert_same_weights(run, name, other, other_name=None):
    ours, theirs = run.checkpoint(name)["model"], other.checkpoint(other_name or name)["model"]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def column(run, name):
    return {line["iteration"]: line[name] for line in run.metrics() if name in line}


@pytest.mark.long
def test_all_of_it_ends_the_same_however_it_is_stopped(run):
    words = ("--num-gpus=2", BEST, VAL_LOSS, "train.hooks=${optional.hooks}", "train.max_epochs=3")
    words += ("train.writers=${optional.writers}", "train.model_ema.enabled=true")
    start(calm := run.beside("calm"), *words).succeeds()
    start(run, *words, faults={"step 5": (1, "SIGUSR1")}).fails("Stopping after iteration 5")
    stop_in_evaluation(run, 7, *words)
    start(run, *words, faults={"step 10": (0, "SIGKILL")}).wait()
    stop_in_evaluation(run, 15, *words)
    stop_in_evaluation(run, 18, *words)
    start(run, *words).succeeds()
    run.assert_ends_like(calm)
    for name in ("model_best", "stock_best"):
        assert_same_weights(run, name, calm)
        assert run.checkpoint(name)["iteration"] == 15
    for name in ("val_loss", "no_ema/toy/score"):
        assert list(column(run, name)) == [3, 7, 11, 15, 18]
        assert column(run, name) == column(calm, name)
    assert column(run, "no_ema/toy/score") != column(run, "toy/score")
    written = [each["iteration"] for each in run.trace("written")]
    assert (written, set(written)) == (sorted(written), {3, 7, 11, 15, 18})


@pytest.mark.long
def test_an_early_stop_is_a_finish_and_a_wrong_metric_loses_nothing(run):
    words = "train.best_checkpoint.patience=1", "train.checkpointer.period=4"
    wrong = start(run, BEST.replace("scripted", "scriptd"), "train.checkpointer.period=99")
    wrong.fails("toy/score, toy/scripted. Did you mean 'toy/scripted'?")
    assert run.checkpoints() == ["model_0000003"]
    for _ in range(2):
        assert "Stopping early, after iteration 11" in start(run, BEST, *words).succeeds().output
    assert (run.steps(), list(run.scores())) == (list(range(12)), [3, 7, 11])
    assert_same_weights(run, "model_best", run, "model_0000007")
    assert_same_weights(run, "model_final", run, "model_0000011")


@pytest.mark.long
def test_a_validation_loss_and_epochs_change_no_weight(run, uninterrupted):
    output = start(run, VAL_LOSS, "train.max_epochs=3.34", "train.max_iter=5").succeeds().output
    assert_same_weights(run, "model_final", uninterrupted)
    assert column(run, "val_loss") == column(run, "val_loss/loss")
    assert column(run, "epoch")[11] == 2
    assert "epoch: 2.00" in output
    assert "max_iter: 20\n" in (run.folder / "config.yaml").read_text()


@pytest.mark.long
def test_a_hook_on_the_main_rank_alone_gets_the_real_model(run):
    start(run, "--num-gpus=2", "train.hooks=${optional.on_main_rank}").succeeds()
    assert_same_weights(run, "model_best", run, "model_0000015")


@pytest.mark.long
def test_a_longer_run_keeps_the_best_weights_and_its_model_follows_the_epochs(run):
    start(run, BEST, "train.max_epochs=1").succeeds()
    start(run, BEST, "train.max_epochs=3").succeeds()
    assert run.checkpoint("model_best")["iteration"] == 6
    other = run.beside("other").use("tiny_config.py")
    other.start("train.max_epochs=1", "model.total=${train.max_iter}").succeeds()
    assert other.trace("built")[-1]["total"] == 6


@pytest.mark.long
def test_named_test_sets(run):
    run.edit("dataloader.test = dict(day=dataloader.test, night=dataloader.test)")
    run.edit("dataloader.evaluator = dict(day=L(Scripted)(), night=L(Scripted)())")
    run.start("train.max_iter=2", "d2dist.sampler.group_by=stock").succeeds()
    assert {"day/toy/score", "night/toy/score"} <= run.metrics()[-1].keys()
    folders = [each["folder"].rstrip("/") for each in run.trace("folder")]
    assert folders == [f"{run.folder}/inference/{name}" for name in ("day", "night")]
    run.start("dataloader.evaluator.dusk=1").is_refused("need the same keys")


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("train.best_checkpoint.metrik=x", "Did you mean 'metric'"),
        ("train.checkpointer.max_to_kep=1", "Did you mean 'max_to_keep'"),
        ("train.max_epochs=0", "a number above 0"),
        ("train.hooks=${optional.writers}", "is no HookBase"),
        ("dataloader.val_loss=${dataloader.test}", "Set its is_train=True"),
    ],
)
def test_bad_keys_are_refused_before_the_first_step(run, override, phrase):
    start(run, override).is_refused(phrase)
    assert not run.steps()


def wandb_records(folder, kind):
    paths = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    return [getattr(each, kind) for p in paths for each in records_in(p) if each.HasField(kind)]


@pytest.mark.long
def test_wandb_gets_each_step_once_and_how_each_attempt_ended(run):
    needs_module("wandb")
    words = (
        "train.wandb.enabled=true",
        "train.wandb.params.project=seed${train.seed}",
        "train.seed=-1",
    )
    start(run, *words, faults={"step 4": (0, "SIGUSR1")}).fails("Stopping after iteration 4")
    assert "Traceback" not in stop_in_evaluation(run, 7, *words).output  # TERM reaches wandb too
    start(run, *words, faults={"step 12": (0, "SIGKILL")}).wait().kill()
    start(run, *words, faults={"step 14": (0, "raise")}).fails("Connection reset")
    assert "wandb has failed" not in start(run, *words).succeeds().output
    (opened,) = {(each.run_id, each.project) for each in wandb_records(run.folder, "run")}
    assert opened[1] == f"seed{run.checkpoint()['d2dist']['train_seed']}"
    rows = wandb_records(run.folder, "history")
    steps = [each.step.num for each in rows]
    assert steps == sorted(set(steps))
    assert [each.step.num for each in rows if "toy/score" in str(each)] == list(run.scores())
    codes = [each.exit_code for each in wandb_records(run.folder, "exit")]
    assert (codes[-2:], codes.count(75), codes.count(0)) == ([1, 0], 2, 1)
    assert len(wandb_records(run.folder, "preempting")) == 2


@pytest.mark.long
def test_tensorboards_curves_do_not_fold_back_on_the_first_resume(run):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    start(run, faults={"step 14": (0, "raise")}).fails("Connection reset")
    start(run).succeeds()
    (events := EventAccumulator(str(run.folder))).Reload()
    assert [each.step for each in events.Tensors("total_loss")] == list(column(run, "total_loss"))
