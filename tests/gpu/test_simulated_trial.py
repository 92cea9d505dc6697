"""The trial and a lack of memory, on the simulated GPU."""

import logging
import traceback

import pytest
import torch

from d2dist import Trainer
from tests import simulated_gpu
from tests.simulated_gpu.card import card
from tests.support import SIMULATED_GPUS, on_ranks
from tests.training.micro_models import loader, segmentor

pytestmark = pytest.mark.skipif(
    bool(simulated_gpu.WHY_UNAVAILABLE), reason=str(simulated_gpu.WHY_UNAVAILABLE)
)

MIB = 2**20


@pytest.fixture(autouse=True)
def _only_memory_decides(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "d2dist")
    monkeypatch.setattr("d2dist.speedups.trial._LEAST_GAIN", 99)
    monkeypatch.setattr("d2dist.speedups.trial.TURNS", 1)
    monkeypatch.setattr("d2dist.batching.estimate._DRAWS", 128)


def trainer_on_the_card(on_pass, mib=1024):
    simulated_gpu.install()
    card.capacity = mib * MIB
    model = segmentor(on_pass=on_pass).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0)
    return Trainer(model, loader(4), optimizer, trial=True, speedups=[])


def take(mib):
    torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize(("mib", "size"), [(60, None), (52, 2), (39, 2), (26, 1), (11, 1)])
def test_the_size_has_room_for_a_pass_to_grow(mib, size):
    def check(_):
        trainer = trainer_on_the_card(lambda images: take(10 * len(images)), mib)
        trainer.prepare_model()
        return trainer.data_loader.split.size

    assert on_ranks(1, check) == [size]


def test_memory_that_only_a_shapes_first_run_takes_does_not_count():
    def on_pass(images):
        take(1 if images.shape in seen else 90)
        seen.add(images.shape)

    def check(_):
        (trainer := trainer_on_the_card(on_pass, 100)).prepare_model()
        return trainer.data_loader.split.size

    seen = set()
    assert on_ranks(1, check) == [None]


@pytest.mark.parametrize("passes_before", [0, 5])
def test_an_error_that_spoils_the_card_is_the_one_that_ends_the_run(passes_before):
    def look_up_a_missing_class(images):
        if next(passes) == passes_before:
            images.flatten()[torch.tensor([10**9], device="cuda")]

    def check(_):
        with pytest.raises(RuntimeError, match="device-side assert") as caught:
            trainer_on_the_card(look_up_a_missing_class).train(0, 1)
        return "".join(traceback.format_exception(caught.value))

    passes = iter(range(999))
    (text,) = on_ranks(1, check)
    assert "in look_up_a_missing_class" in text and text.count("Traceback") == 1


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "period"), [(1, 2), (2, 2), (1, 99)])
def test_a_resume_after_a_lack_of_memory_takes_a_smaller_size(run, ranks, period):
    run.use("thin_config.py")
    words = [f"--num-gpus={ranks}", "--resume", f"dataloader.train.total_batch_size={2 * ranks}"]
    words += [
        f"train.checkpointer.period={period}",
        "train.device=cuda",
        "dataloader.evaluator=None",
    ]
    env = SIMULATED_GPUS | {"NORM": "FrozenBN", "SIMULATED_GPU_MIB": 1024}
    faults = {"step 3": (ranks - 1, "take 600 MiB an image")}
    failed = run.start(*words, env=env, faults=faults)
    failed.fails("OutOfMemoryError: Set d2dist.step.micro_batch_size=1 ")
    resumed = run.start(*words, env=env, faults=faults).succeeds()
    assert "of 1 image (auto: a pass of 2 has run out of memory)" in resumed.output
