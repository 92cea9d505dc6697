"""What a trial chooses, and that it leaves no trace. Its clock is one that the models advance."""

import contextlib
import copy
import itertools
import logging
import random
import re
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from d2dist import Trainer, UsefulShare, create_ddp_model
from d2dist.forking import ForkFailed
from d2dist.loader.typical import TypicalSteps
from d2dist.speedups import registry
from d2dist.speedups.gradients import agreements
from d2dist.speedups.protocol import Speedup
from tests.speedups.detectors import DetectionMapper, detector
from tests.support import on_ranks
from tests.training.micro_models import Mapper, Model, loader, segmentor

MS = 0.001


class Clock:
    now, factor = 0.0, 1.0

    def spend(self, seconds):
        self.now += self.factor * seconds

    def costing(self, fixed_ms, ms_a_pixel, most_images=99, error=torch.cuda.OutOfMemoryError):
        def on_pass(images):
            if len(images) > most_images:
                raise error("too many")
            self.spend(MS * (fixed_ms + ms_a_pixel * images[:, 0].numel()))

        return on_pass


@pytest.fixture
def clock(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "d2dist")
    own = Clock()
    fake = types.SimpleNamespace(monotonic=lambda: own.now, perf_counter=lambda: own.now)
    for name in ("speedups.timings", "training.trial_jobs", "training.stand_in"):
        monkeypatch.setattr(f"d2dist.{name}.time", fake)
    monkeypatch.setattr("d2dist.batching.estimate._DRAWS", 512)
    monkeypatch.setattr("d2dist.batching.auto._PASS_PIXELS", 0)  # its images are tiny
    return own


@pytest.fixture
def offer(monkeypatch, clock):
    """Put a speed-up in the place of the real ones. It makes a pass `factor` times as long."""

    def replace(name, factor, effect=lambda model: contextlib.nullcontext()):
        class Fake(Speedup):
            is_bit_equal = registry.KINDS[name].is_bit_equal

            def suits(self):
                return True

            @contextlib.contextmanager
            def during_pass(self, inputs):
                before, clock.factor = clock.factor, clock.factor * factor
                try:
                    with effect(self.model):
                        yield inputs
                finally:
                    clock.factor = before

        monkeypatch.setitem(registry.KINDS, name, Fake)

    monkeypatch.setattr(registry.KINDS["channels_last"], "suits", lambda _: False)
    return replace


def trainer_of(model, data=None, ddp=None, **step):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    data = data or loader(8)
    return Trainer(create_ddp_model(model, **ddp or {}), data, optimizer, **{"trial": True} | step)


def result(trainer):
    trainer.prepare_model()
    return trainer.data_loader.split.size, list(trainer.active_speedups)


def verdict(caplog, choice):
    return re.search(rf"(?m)^{choice}  +(?:[\d,]+ ms  +)?(.*)", caplog.text)[1]


@pytest.mark.parametrize(("fixed_ms", "sizes"), [(0, {1, 2}), (2, {2, 4}), (100, {None})])
def test_it_splits_as_far_as_the_cost_follows_the_pixels(clock, fixed_ms, sizes):
    model = segmentor(on_pass=clock.costing(fixed_ms, 0.01))
    assert result(trainer_of(model, speedups=[]))[0] in sizes


def test_it_never_splits_what_the_rule_forbids(clock, caplog):
    with_statistics = segmentor(on_pass=clock.costing(0, 0.01), norm=nn.BatchNorm2d(2))
    for model in (with_statistics, Model()):
        assert result(trainer_of(model, speedups=[]))[0] is None
    assert "The trial took" not in caplog.text


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError, ValueError])
def test_it_takes_a_size_that_fits(clock, caplog, error):
    model = segmentor(on_pass=clock.costing(100, 0, most_images=3, error=error))
    assert result(trainer_of(model, speedups=[]))[0] == 2
    assert ("out of memory" in verdict(caplog, "unsplit")) == (error is not ValueError)
    assert "ERROR" not in caplog.text


def test_the_largest_pass_must_fit_too(clock):
    def on_pass(images):
        clock.spend(0.1)
        if images.numel() > 2 * 40 * 60:  # as in one step of ten
            raise torch.cuda.OutOfMemoryError

    data = loader(8, Mapper([8] * 79 + [40]))
    trainer = trainer_of(segmentor(on_pass=on_pass), data, speedups=[])
    assert result(trainer)[0] == 2


def test_if_nothing_runs_the_first_step_shows_why(clock, caplog):
    trainer = trainer_of(segmentor(on_pass=clock.costing(1, 0, most_images=0, error=KeyError)))
    with pytest.raises(KeyError, match="too many"):
        trainer.train(0, 1)
    assert verdict(caplog, "unsplit") == "it fails (KeyError: 'too many')"


def scaling_a_gradient(model):
    return model.backbone.conv.bias.register_hook(lambda gradient: 1.01 * gradient)


def failing(_):
    raise RuntimeError("no kernel image")


def test_it_keeps_only_the_speed_ups_that_are_right_and_faster(clock, offer, caplog):
    offer("fold_norms", 0.9)
    offer("sparse_rpn", 0.5, scaling_a_gradient)
    offer("merge_levels", 1.01)
    offer("prefetch", 0.5, failing)
    offered = "fold_norms", "sparse_rpn", "merge_levels", "prefetch"
    assert result(trainer_of(segmentor(on_pass=clock.costing(20, 0)))) == (None, ["fold_norms"])
    assert [verdict(caplog, name) for name in offered] == [
        "kept",
        "its gradients are not stock's",
        "slower",
        "it fails (RuntimeError: no kernel image)",
    ]
    assert "d2dist.step.micro_batch_size=8 d2dist.step.speedups=[fold_norms]" in caplog.text


@pytest.mark.parametrize(
    ("factors", "kept"),
    [
        ({"fold_norms": 0.97, "sparse_rpn": 0.97, "merge_levels": 0.97}, 3),
        ({"fold_norms": 0.97, "mask_targets": 0.97}, 2),
        ({"mask_targets": 1, "fold_norms": 0.98, "sparse_rpn": 0.99}, 1),
        ({"prefetch": 1.01}, 1),
        ({"mask_targets": 1.05}, 0),
    ],
    ids=str,
)
def test_small_gains_count_together_and_a_bit_equal_one_needs_none(clock, offer, factors, kept):
    for name, factor in factors.items():
        offer(name, factor)
    assert result(trainer_of(segmentor(on_pass=clock.costing(20, 0))))[1] == list(factors)[:kept]


@pytest.mark.parametrize(("factor", "is_right"), [(1, True), (1.1, False), (0.9, False)])
@pytest.mark.parametrize("scaled", [slice(None), slice(7, 8)], ids=["all", "one"])
def test_a_wrong_factor_shows_through_the_noise_of_other_proposals(scaled, factor, is_right):
    """Rounding moves Mask R-CNN R50's gradients by 4%, and the real speed-ups move them by 1%."""
    random = np.random.default_rng(0)
    stock = list(random.normal(size=(40, 4096)))
    nudged, tried = (stock + random.normal(0, share, (40, 4096)) for share in (0.04, 0.01))
    tried[scaled] *= factor
    assert agreements([(stock, list(nudged), list(tried))], in_float32=True) == [is_right]


@pytest.mark.parametrize("cold_s", [16, 100])
def test_a_cold_first_pass_changes_nothing(clock, offer, cold_s):
    def on_pass(images):
        clock.spend(cold.pop() if cold else 0)
        clock.costing(100, 0, most_images=4)(images)

    cold = [cold_s]
    offer("fold_norms", 0.8)
    assert result(trainer_of(segmentor(on_pass=on_pass))) == (4, ["fold_norms"])


@pytest.mark.parametrize("fixed_s", [0.5, 3, 40])
def test_it_always_times_stocks_step_and_checks_the_memory(clock, caplog, fixed_s):
    def size_if_it_fits(most_images):
        model = segmentor(on_pass=clock.costing(fixed_s / MS, 0, most_images))
        return result(trainer_of(model, speedups=[]))[0]

    assert size_if_it_fits(8) is None
    assert re.search(r"\nunsplit +[\d,]+ ms +kept\n", caplog.text)
    assert size_if_it_fits(7) == 4


def test_a_speed_up_whose_largest_pass_does_not_fit_is_dropped_alone(clock, offer, caplog):
    def on_pass(images):
        clock.spend(0.02)
        if is_hungry and images.numel() > 40 * 40:  # as in one step of eighty
            raise torch.cuda.OutOfMemoryError

    @contextlib.contextmanager
    def hungry(_):
        is_hungry.append(True)
        try:
            yield
        finally:
            is_hungry.clear()

    is_hungry = []
    offer("fold_norms", 0.8, hungry)
    offer("sparse_rpn", 0.8)
    trainer = trainer_of(segmentor(on_pass=on_pass), loader(1, Mapper([8] * 79 + [40])))
    assert result(trainer)[1] == ["sparse_rpn"]
    assert verdict(caplog, "fold_norms") == "it runs out of memory"


@pytest.mark.parametrize(("name", "amp"), [("mask_rcnn_fpn", False), ("retinanet", True)])
@pytest.mark.long
def test_the_real_speed_ups_agree_with_stock(clock, caplog, monkeypatch, name, amp):
    monkeypatch.setattr("d2dist.speedups.sparse_rpn._FEWEST_POSITIONS", 1)
    data, step = loader(1, DetectionMapper()), {"amp": amp, "precision": torch.bfloat16}
    (model := detector(name)).register_forward_pre_hook(lambda *_: clock.spend(0.1))
    result(trainer_of(model, data, **step))
    for each in registry.Speedups.suiting(model, registry.KINDS):
        assert verdict(caplog, each) in ("kept", "slower", "not 5% faster, with all the others")


@pytest.mark.parametrize("seconds_an_image", [0.01, 0.1, 0.3, 0.5, 2, 25])
def test_it_takes_at_most_30_s_unless_stocks_step_needs_more(clock, offer, seconds_an_image):
    for name in ("fold_norms", "sparse_rpn", "prefetch"):
        offer(name, 0.8)
    model = segmentor(on_pass=clock.costing(0, seconds_an_image / MS / 400))
    size, speedups = result(trainer_of(model))
    # Two of stock's steps and its largest pass take as long as 54 of these images.
    assert clock.now <= max(30, 54 * seconds_an_image + 12)
    assert size in (1, 2)  # by the trial, or else by its forecast
    assert len(speedups) == 3 or seconds_an_image > 0.5


@pytest.mark.parametrize(("steps", "passes"), [(100, "none"), (10_000, "a few"), (900_000, "many")])
def test_auto_skips_it_in_a_short_run(clock, monkeypatch, steps, passes):
    monkeypatch.setattr("d2dist.training.tuning._is_on_gpu", lambda _: True)
    trainer = trainer_of(segmentor(on_pass=clock.costing(0, 0.01)), trial="auto")
    trainer.max_iter = steps
    assert (result(trainer)[0] is None) == (passes != "many")
    assert ("none" if not clock.now else "a few" if clock.now < 0.3 else "many") == passes
    assert ("speedups" in trainer.state_dict()) == (passes == "many")


def test_a_fixed_cost_does_not_make_a_run_seem_long(clock, monkeypatch):
    monkeypatch.setattr("d2dist.training.tuning._is_on_gpu", lambda _: True)
    trainer = trainer_of(segmentor(on_pass=clock.costing(100, 0)), trial="auto")
    trainer.max_iter = 10_000
    result(trainer)
    assert clock.now < 0.001 * 10_000 * 0.1


def test_a_short_run_is_still_split_if_it_does_not_fit(clock, monkeypatch, caplog):
    monkeypatch.setattr("d2dist.training.tuning._is_on_gpu", lambda _: True)
    trainer = trainer_of(segmentor(on_pass=clock.costing(1, 0, most_images=4)), trial="auto")
    trainer.max_iter = 1000
    assert result(trainer)[0] == 4
    assert "It drops unsplit: it runs out of memory." in caplog.text


@pytest.mark.parametrize("planning_s", [0.3, 1, 3])
@pytest.mark.long
def test_new_shapes_that_are_slow_keep_it_within_30_s(clock, offer, planning_s):
    def on_pass(images):
        clock.now += planning_s * (images.shape not in seen)
        seen.add(images.shape)
        clock.costing(40, 0.1)(images)

    seen = set()
    offer("fold_norms", 0.8)
    result(trainer_of(segmentor(on_pass=on_pass), loader(16, Mapper(range(8, 25)))))
    assert clock.now <= 30


def test_images_that_do_not_load_decide_nothing(clock, monkeypatch, caplog):
    def load(steps, draws, timeout_s, real=TypicalSteps.load):
        if draws.indices.size > 1:
            raise ForkFailed("no result in 20 s")
        return real(steps, draws)

    monkeypatch.setattr(TypicalSteps, "load", load)
    monkeypatch.setattr("d2dist.training.tuning._is_on_gpu", lambda _: True)
    assert result(trainer_of(segmentor(on_pass=clock.costing(0, 0.01)))) == (None, [])
    assert verdict(caplog, "loading images") == "it fails (no result in 20 s)"


def test_a_speed_up_whose_memory_could_not_be_checked_is_not_kept(clock, offer, monkeypatch):
    def load(steps, draws, timeout_s, real=TypicalSteps.load):
        if len(passes) > 1:
            raise ForkFailed("no result in 20 s")
        return real(steps, draws)

    passes = []
    monkeypatch.setattr(TypicalSteps, "load", load)
    offer("fold_norms", 0.5, lambda _: contextlib.nullcontext(passes.append(1)))
    assert result(trainer_of(segmentor(on_pass=clock.costing(20, 0))))[1] == []
    assert passes


def test_under_amp_it_checks_in_float32_too(clock, offer, caplog):
    offer("fold_norms", 0.9)
    offer("sparse_rpn", 0.5, scaling_a_gradient)
    model = segmentor(on_pass=clock.costing(20, 0))
    assert result(trainer_of(model, amp=True, precision=torch.bfloat16))[1] == ["fold_norms"]
    assert verdict(caplog, "sparse_rpn") == "its gradients are not stock's"


def test_it_leaves_no_trace_in_a_trainer_of_ones_own(clock):
    class Distilling(Trainer):
        def compute_losses(self, batch):
            self.teacher(torch.rand(2, 1)), self.teacher.weight.data.add_(1)
            self.queue.append(self.storage.put_scalar("passes", 1))
            return super().compute_losses(batch)

    model = segmentor(on_pass=clock.costing(100, 0))
    trainer = Distilling(model, loader(8), torch.optim.SGD(model.parameters(), 0), trial=True)
    trainer.teacher, trainer.queue = nn.BatchNorm1d(1), []
    trainer.train(0, 1)
    assert clock.now > 1
    assert (trainer.teacher.num_batches_tracked, trainer.teacher.weight) == (1, 2)
    assert len(trainer.queue) == len(trainer.storage.history("passes").values()) == 1


def test_it_takes_nothing_from_a_trainers_second_loader(clock, caplog):
    class SemiSupervised(Trainer):
        def compute_losses(self, batch):
            return super().compute_losses([*batch, next(self.unlabelled)])

    model, samples = segmentor(), next(iter(loader()))
    trainer = SemiSupervised(model, loader(8), torch.optim.SGD(model.parameters(), 0), trial=True)
    trainer.unlabelled = iter(samples)
    result(trainer)
    assert "takes data of its own" in verdict(caplog, "unsplit")
    assert next(trainer.unlabelled) is samples[0]


def test_auto_runs_none_on_the_cpu(clock):
    trainer = trainer_of(segmentor(on_pass=clock.costing(1, 0)), trial="auto")
    trainer.max_iter = 90_000
    result(trainer)
    assert not clock.now


def everything_after_training(clock, planned, ddp, **step):
    """Of a model that draws from every generator, counts its passes, and has statistics."""

    def on_pass(images):
        clock.costing(0, 0.01)(images)
        backbone.passes += 1
        backbone.mean.lerp_(images.mean(), 0.1)
        draws = np.random.rand() + random.random() + backbone.own.random()
        images.mul_(draws + backbone.mean + 1 / backbone.passes)

    backbone = (model := segmentor(on_pass=on_pass)).backbone
    backbone.passes, backbone.own = 0, np.random.default_rng(0)
    backbone.register_buffer("mean", torch.zeros((), dtype=torch.double))
    np.random.seed(0), random.seed(0)
    batches = loader(8) if planned else list(itertools.islice(loader(8), 3))
    trainer = trainer_of(model, batches, ddp, **step)
    trainer.register_hooks([UsefulShare(3)])
    trainer.train(0, 3)
    logged = {k: v.values() for k, v in trainer.storage.histories().items() if "time" not in k}
    tensors = [model.state_dict(), trainer.optimizer.state_dict()["state"], torch.rand(1)]
    plain = logged, backbone.passes, np.random.rand(), planned and batches.state_dict()
    return tensors, plain, list(trainer.active_speedups), planned and batches.split.size


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("ranks", "planned", "ddp"),
    [
        (1, True, {}),
        (1, False, {}),
        (2, True, {}),
        (2, True, {"static_graph": True}),
        (3, True, {"find_unused_parameters": True}),
    ],
    ids=str,
)
@pytest.mark.long
def test_the_run_is_the_one_that_its_result_would_give(clock, offer, ranks, planned, ddp):
    def check(_):
        tensors, plain, speedups, size = everything_after_training(clock, planned, ddp)
        assert speedups == ["fold_norms"]
        assert bool(size) == (planned and "static_graph" not in ddp)
        given = {"speedups": speedups, "micro_batch_size": size or 8 // ranks, "trial": False}
        again = everything_after_training(clock, planned, ddp, **given)
        torch.testing.assert_close(tensors, again[0], rtol=0, atol=0)
        assert plain == again[1]

    offer("fold_norms", 0.5)
    on_ranks(ranks, check)


@pytest.mark.smoke
@pytest.mark.parametrize("own_group", [False, True])
@pytest.mark.long
def test_one_rank_fails_between_collectives_and_all_reach_one_answer(clock, own_group):
    def check(rank):
        group = dist.new_group([0, 1]) if own_group else None
        costing = clock.costing(100 * (1 - rank), 0.01, most_images=2 if rank else 9)

        def on_pass(images):
            costing(images)
            dist.all_reduce(torch.ones(1), group=group)

        trainer = trainer_of(segmentor(on_pass=on_pass), speedups=[])
        trainer.train(0, 2)
        assert (dist.get_rank(), dist.get_world_size()) == (rank, 2)
        return trainer.data_loader.split.size

    # With a group of its own the model cannot run alone, so the CPU's rule decides.
    assert on_ranks(2, check) == [1 if own_group else 2] * 2


def test_a_resume_keeps_the_result_and_tries_nothing(clock, offer):
    offer("fold_norms", 0.5)
    first = trainer_of(segmentor(on_pass=clock.costing(100, 0)))
    first.train(0, 1)
    for step, expected in [({}, ["fold_norms"]), ({"speedups": []}, [])]:
        second, before = trainer_of(segmentor(on_pass=clock.costing(0, 1)), **step), clock.now
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        second.data_loader.load_state_dict(first.data_loader.state_dict())
        assert second.state_dict()["speedups"] == ["fold_norms"]  # for a stop before its first step
        assert (result(second), clock.now) == ((None, expected), before)
