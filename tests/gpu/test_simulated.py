"""d2dist's CUDA branches, on the simulated GPU. None of this is a run on a GPU."""

import os
import re
from collections import Counter

import pytest
import torch
from detectron2.engine import AMPTrainer, CallbackHook, SimpleTrainer

import d2dist
from d2dist.speedups.registry import KINDS, Speedups
from tests import simulated_gpu
from tests.gpu import checks
from tests.simulated_gpu.card import card
from tests.speedups.detectors import DetectionMapper, detector
from tests.support import PYTHON, ROOT, SIMULATED_GPUS, on_ranks
from tests.training.micro_models import loader

long = pytest.mark.long
pytestmark = pytest.mark.skipif(
    bool(simulated_gpu.WHY_UNAVAILABLE), reason=str(simulated_gpu.WHY_UNAVAILABLE)
)


@long
class TestMakeTestGpu(checks.OnTheSimulatedGpu):
    pass


@long
def test_two_ranks_go_through_a_trial_a_stop_a_resume_and_an_evaluation_under_amp(run):
    words = "--num-gpus=2 --resume train.device=cuda train.amp.enabled=true train.max_iter=6"
    words += " dataloader.train.total_batch_size=4 d2dist.step.trial=true"

    def start(faults=None):
        env = SIMULATED_GPUS | {"NORM": "FrozenBN"}
        return run.start(*words.split(), env=env, faults=faults).wait()

    run.use("thin_config.py")
    first = start({"step 2": (1, "SIGUSR1")})
    assert first.status == os.EX_TEMPFAIL, first.output[-6000:]
    assert re.search(r"backend: nccl\n.*\n.* 0-1 +cuda:0-1", first.output)
    assert re.search(r"\nunsplit .* ms", first.output)
    assert not re.search("it fails|not stock's", first.output), first.output
    saved = run.checkpoint("model_0000002")
    assert {"grad_scaler", "speedups"} <= saved["trainer"].keys()

    assert "The trial took" not in start().succeeds().output
    final = run.checkpoint()
    assert final["trainer"]["speedups"] == saved["trainer"]["speedups"]
    assert final["d2dist"]["loader"]["split"] == saved["d2dist"]["loader"]["split"]
    assert "segm/AP" in run.metrics()[-1]


@long
def test_nccl_gets_each_tasks_card_under_cyclic_on_torch_2_15(cluster):
    code = "import d2dist; d2dist.launch(lambda: print(d2dist.get_rank(), 'on', d2dist.device()))"
    srun = "srun -N2 --ntasks-per-node=2 --gres=gpu:2 -m cyclic"
    env = SIMULATED_GPUS | {"SIMULATED_TORCH": "2.15.0"}
    output = cluster.run(*srun.split(), PYTHON, "-c", code, env=env).succeeds().output
    assert sorted(re.findall(r"(\d) on cuda:(\d)", output)) == list(
        zip("0123", "0011", strict=True)
    )


def train_with_hooks(kind, folder, before_step, model=None, steps=4, **options):
    """On the card, with all of d2dist's hooks unless `kind` is one of stock's trainers."""
    simulated_gpu.install()
    model = (model or detector()).cuda()
    data = loader(2 * d2dist.get_world_size(), DetectionMapper((32,)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    trainer = kind(d2dist.create_ddp_model(model), data, optimizer, **options)
    trainer.register_hooks([CallbackHook(before_step=before_step)])
    if isinstance(trainer, d2dist.Trainer):
        checkpointer = d2dist.Checkpointer(model, str(folder), trainer=trainer)
        periods = {"max_iter": steps, "eval_period": 0, "period": 99}
        trainer.register_hooks(d2dist.training_hooks(checkpointer, dict, writers=[], **periods))
    trainer.train(0, steps)


def of_d2dist(waits):
    return {path: n for path, n in waits.items() if path.startswith(f"{ROOT}/d2dist/")}


def waits_in_a_step(kind, folder, **options):
    """By file, on each of two ranks."""

    def count(_):
        totals = []
        train_with_hooks(kind, folder, lambda _: totals.append(Counter(card.waits)), **options)
        return totals[-1] - totals[-2]

    return on_ranks(2, count)


@pytest.mark.parametrize(
    ("options", "waits"),
    [
        ({}, 1),
        pytest.param({"micro_batch_size": 1}, 1, marks=long),
        pytest.param({"amp": True}, 2, marks=long),  # torch's scaler waits too, as it does in stock
    ],
    ids=str,
)
def test_d2dist_makes_the_host_wait_once_in_a_step(tmp_path, options, waits):
    for by_file in waits_in_a_step(d2dist.Trainer, tmp_path, speedups=[], **options):
        assert of_d2dist(by_file) == {f"{ROOT}/d2dist/training/trainer.py": waits}


@long
@pytest.mark.parametrize("stock", [SimpleTrainer, AMPTrainer])
def test_a_default_step_waits_less_often_than_stocks(tmp_path, stock):
    ours = waits_in_a_step(d2dist.Trainer, tmp_path, amp=stock is AMPTrainer)
    assert ours[0].total() < waits_in_a_step(stock, tmp_path)[0].total()


def test_without_a_trial_a_gpu_uses_only_the_mask_targets():
    def check(_):
        simulated_gpu.install()
        return Speedups.suiting(detector().cuda(), KINDS).needing_no_trial()

    assert on_ranks(1, check) == [["mask_targets"]]


def test_the_update_is_queued_before_d2dist_waits_for_the_card(tmp_path):
    def check(_):
        def before_step(trainer):
            waits[:] = [of_d2dist(card.waits)]
            trainer.optimizer.register_step_post_hook(
                lambda *_: waits.append(of_d2dist(card.waits))
            )

        waits = []
        train_with_hooks(d2dist.Trainer, tmp_path, before_step, detector("retinanet"), steps=2)
        return waits[0], waits[-1], of_d2dist(card.waits)

    for before_the_step, after_the_update, after_the_step in on_ranks(2, check):
        assert before_the_step == after_the_update != after_the_step


def test_a_nan_on_the_card_names_its_rank_and_images_and_is_never_saved(run):
    words = "--num-gpus=2 train.device=cuda train.checkpointer.period=1 train.eval_period=0"
    command = run.start(*words.split(), env=SIMULATED_GPUS, faults={"step 2": (1, "NaN loss")})
    command.fails("error: rank 1 (", "iteration=2 on rank 1: loss is nan", ".jpg")
    assert run.checkpoints() == ["model_0000000", "model_0000001"]
