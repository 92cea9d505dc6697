"""What is typed wins, and a result is that of the config which trained it."""

import math

import pytest
import torch

from d2dist.output_dir.metrics import known_mode, read_curves

long = pytest.mark.long


def with_scores(scalar, scores):
    """Have the evaluations give `scores` in turn, and then the last again."""
    scalar.edit(
        f"nan = float('nan'); scores = {scores}\nScorer.evaluate = lambda _: "
        f"scores[min(get_event_storage().iter // 2, len(scores) - 1)]"
    )


def best_at(scalar, name="model_best"):
    return torch.load(scalar.folder / f"{name}.pth")["iteration"]


def test_a_typed_max_iter_and_no_evaluator(scalar):
    scalar.edit("train['max_epochs'] = 30; model.label = '${train.max_epochs}'")
    scalar.edit("dataloader['test'].collate_fn = lambda _: 1 / 0")
    words = "train.max_iter=3", "dataloader.evaluator=None", "train.best_checkpoint=None"
    output = scalar.start(*words).succeeds().output
    assert (scalar.steps(latest=True), scalar.labels()) == ([0, 1, 2], {30})
    assert "cloudpickle at config.yaml.pkl" in output
    assert (scalar.folder / "config.yaml.pkl").exists()


@long
def test_a_typo_is_refused_before_anything_is_written(scalar):
    scalar.start("dataloader.total_batch_size=4").fails("mean dataloader.train.total_batch_size?")
    assert not scalar.folder.exists()


@long
@pytest.mark.parametrize("is_cut_short", [False, True])
def test_an_early_stop_is_not_the_result_of_another_config(scalar, is_cut_short):
    scalar.edit("train['best_checkpoint']['patience'] = 1; train['hooks'] = []")
    with_scores(scalar, [{"toy": {"score": 2}}, {"toy": {"score": 1}}])
    scalar.edit("Scorer.reset = lambda _: act(f'evaluation {get_event_storage().iter}')")
    faults = {"evaluation 3": "SIGUSR1 and hang"} if is_cut_short else {}
    assert scalar.start(faults=faults).wait().status == 75 * is_cut_short
    before = scalar.files("*.pth") | scalar.files("config.yaml")
    scalar.start("--resume", "optimizer.lr=0.5").fails("used up", "optimizer.lr was 0.01")
    assert scalar.files("*.pth") | scalar.files("config.yaml") == before
    assert "Stopping early, after iteration 3" in scalar.start("--resume").succeeds().output
    assert scalar.recorded("optimizer.lr") == 0.01


@pytest.mark.parametrize(
    ("metric", "mode"),
    [
        *((name, "min") for name in ("val_loss", "val_loss/loss_cls", "day/Loss", "valLoss")),
        *((name, "max") for name in ("bbox/AP", "bbox/AP-blossom", "bbox/AP-hair loss", "a/mIoU")),
        *((name, None) for name in ("caltech/MR", "RMSE", "oLRP", "floss", "score/error")),
    ],
)
def test_which_way_a_metric_improves(metric, mode):
    assert known_mode(metric) == mode


def test_a_loss_is_minimised_by_both_keepers(scalar):
    with_scores(scalar, [{"toy": {"loss": each}} for each in (2, 1, 3)])
    scalar.start(
        "train.best_checkpoint.metric=toy/loss", "train.hooks.0.val_metric=toy/loss"
    ).succeeds()
    assert best_at(scalar) == best_at(scalar, "stock_best") == 3


NOTHING_FOUND = {"bbox": {"AP": math.nan, "AP50": math.nan}}


@pytest.mark.parametrize(
    ("metric", "empty"),
    [
        ("segm/AP", NOTHING_FOUND),
        pytest.param("bbox/AP", NOTHING_FOUND, marks=long),
        pytest.param("bbox/AP-cat", NOTHING_FOUND, marks=long),
        pytest.param("toy/score", {}, marks=long),
    ],
)
def test_an_evaluation_without_a_score_does_not_count(scalar, metric, empty):
    group, name = metric.split("/")
    with_scores(scalar, [empty, empty, {group: {name: 1}}, empty, {group: {name: 2}}])
    best = f"train.best_checkpoint={{metric:{metric},patience:1}}"
    scalar.start(best, "train.max_iter=10").succeeds()
    assert (len(scalar.steps(latest=True)), best_at(scalar)) == (10, 10)


@long
@pytest.mark.parametrize(
    ("scores", "words", "steps"),
    [
        ([NOTHING_FOUND, {"bbox": {"AP": 1}}], ["train.best_checkpoint.metric=segm/AP"], 4),
        ([NOTHING_FOUND], ["train.best_checkpoint.metric=bbox/mAP"], 8),
        ([{}], ["dataloader.evaluator=null"], 2),
    ],
)
def test_a_metric_that_can_never_appear_is_an_error(scalar, scores, words, steps):
    with_scores(scalar, scores)
    scalar.start(*words).fails("is not among the evaluation's metrics")
    assert len(scalar.steps(latest=True)) == steps


@long
def test_an_extension_keeps_the_last_evaluations_weights_if_they_are_the_best(scalar):
    scalar.edit("scores = [1] * 8 + [9] + [2] * 4")
    scalar.edit("Scorer.evaluate = lambda _: {'toy': {'score': scores[get_event_storage().iter]}}")
    scalar.start().succeeds()
    scalar.start("--resume", "train.max_iter=12").succeeds()
    assert read_curves(scalar.folder)["toy/score"][-1] == (12, 2)
    assert best_at(scalar) == best_at(scalar, "stock_best") == 8


@long
def test_other_test_settings_cost_no_best_weights(scalar):
    scalar.edit("Scorer.__init__ = lambda self, folder, bonus=0: setattr(self, 'bonus', bonus)")
    scalar.edit(
        "Scorer.evaluate = lambda s: {'toy': {'score': s.bonus - get_event_storage().iter}}"
    )
    scalar.start().succeeds()
    best = scalar.files("*best.pth")
    scalar.start("--resume", "dataloader.evaluator.bonus=99").succeeds()
    assert scalar.files("**/*best.pth") == best
    scalar.start("--resume", "dataloader.evaluator.bonus=99", "train.max_iter=9").succeeds()
    assert scalar.files("previous-1/*") == {f"previous-1/{name}": best[name] for name in best}


@long
def test_two_keepers_of_one_file_are_refused(scalar):
    scalar.start("train.hooks.0={file_prefix:model_best,mode:min}").fails("Two hooks would write")
