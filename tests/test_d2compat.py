"""If one of these fails, detectron2 has changed something that d2compat.py relies on."""

import inspect
import re

import pytest
import torch
from detectron2 import engine
from detectron2.data import ToIterableDataset, samplers
from detectron2.utils import comm

from d2dist import compat, d2compat
from tests.support import ROOT, on_ranks


def test_comm_uses_the_groups_that_it_is_given():
    def check(rank):
        own, _ = torch.distributed.new_subgroups(1)
        with d2compat.groups_in_comm(own, lambda: own):
            assert (comm.get_local_size(), comm.all_gather(rank)) == (1, [rank])
        assert comm.all_gather(rank) == [0, 1]

    on_ranks(2, check)


@pytest.mark.parametrize(
    ("sampler", "extra"),
    [
        (lambda: samplers.TrainingSampler(4, seed=3), set()),
        (lambda: samplers.RandomSubsetTrainingSampler(4, 0.5, seed_shuffle=3), {"subset"}),
        (lambda: samplers.RepeatFactorTrainingSampler(torch.ones(4), seed=3), {"repeat_factors"}),
    ],
)
def test_samplers_show_their_arguments(sampler, extra):
    found = d2compat.stock_sampler_arguments(sampler())
    assert extra <= found.keys()
    assert {k: found[k] for k in found.keys() - extra} == {"size": 4, "shuffle": True, "seed": 3}


def test_samplers_show_the_length_of_their_pass():
    class Own(samplers.RepeatFactorTrainingSampler):
        pass

    subset = samplers.RandomSubsetTrainingSampler(4, 0.5, seed_shuffle=3)
    found = [samplers.TrainingSampler(4), subset, Own(torch.tensor([1.5, 4])), iter([0])]
    assert list(map(d2compat.draws_in_a_pass, found)) == [4, 2, 5.5, None]


def test_the_stock_loader_shows_how_it_deals():
    assert d2compat.indices_dealt_at_once(ToIterableDataset([0], samplers.TrainingSampler(1))) == 1


def test_hooks_show_their_parts():
    trainer, hook = engine.TrainerBase(), engine.EvalHook(1, print)
    trainer.register_hooks([hook])
    assert (d2compat.hooks_of(trainer), d2compat.evaluation_of(hook)) == (
        [hook],
        print,
    )
    assert d2compat.writers_of(engine.PeriodicWriter([])) == []
    assert d2compat.metric_of(engine.BestCheckpointer(1, None, "AP")) == "AP"


def test_a_hook_can_take_over_the_trainers_loop():
    def take_over(_):
        calls.append(d2compat.take_over_loop(trainer, hooks[1]))

    trainer, calls = engine.TrainerBase(), []
    acts = lambda _: calls.append("first"), take_over, lambda _: calls.append("last")
    trainer.register_hooks(hooks := [engine.CallbackHook(after_step=each) for each in acts])
    trainer.after_step(), trainer.after_step()
    assert (calls, d2compat.hooks_of(trainer)) == (["first", hooks[2:]] * 2, hooks)


def test_the_keys_of_default_setup_are_all_known():
    read = re.findall(r'"train\.(\w+)"', inspect.getsource(engine.default_setup))
    assert set(read) == d2compat.train_keys_of_default_setup()


@pytest.mark.smoke
def test_tf32_can_be_turned_off_for_a_while():
    with compat.without_tf32():
        assert not compat.uses_tf32()
    assert compat.uses_tf32() == torch.backends.cudnn.allow_tf32 is True


def test_no_other_file_uses_a_private_name_of_another_object():
    public = {"_replace", "_fields", "_exit", "_current_frames", "_version", "_target_"}
    for path in (ROOT / "d2dist").rglob("*.py"):
        if not path.name.endswith("compat.py"):
            used = re.findall(r"\b(?!self\b)\w+\.(_[a-z]\w*)", path.read_text())
            assert {each for each in used if not each.startswith("_foreach_")} <= public, path
