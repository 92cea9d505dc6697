import warnings

import pytest
import torch
from detectron2.engine import CallbackHook, SimpleTrainer
from torch import nn

from d2dist import Checkpointer, create_ddp_model, training_hooks
from tests.support import on_ranks


@pytest.mark.parametrize("fixed", [True, False])
def test_with_fixed_buckets_the_first_step_rounds_like_later_ones(fixed):
    def same_gradients_twice(rank):
        torch.manual_seed(rank)
        model = nn.Sequential(*(nn.Linear(400, 400) for _ in range(4)))
        ddp, batch, found = create_ddp_model(model, fixed_buckets=fixed), torch.rand(2, 400), []
        assert ddp.module is model
        assert all(each.grad is None for each in model.parameters())
        for _ in range(2):
            ddp(batch).square().sum().backward()
            found.append(torch.cat([each.grad.flatten() for each in model.parameters()]))
            model.zero_grad()
        return torch.equal(*found)

    assert on_ranks(3, same_gradients_twice) == [fixed] * 3


def test_one_rank_gets_its_model_back():
    assert create_ddp_model(model := nn.Linear(1, 1)) is model


@pytest.mark.parametrize(
    ("cuda", "deterministic", "asked", "exact"),
    [
        (False, False, None, True),
        (True, False, None, False),
        (True, True, None, True),
        (True, False, True, True),
        (False, False, False, False),
    ],
)
def test_on_cuda_exactness_is_paid_for_only_in_deterministic_mode(
    monkeypatch, tmp_path, cuda, deterministic, asked, exact
):
    def check(_):
        def look(_):
            optimizes.append(torch._C._get_graph_executor_optimize())

        fixed, optimizes = [], []
        monkeypatch.setattr("d2dist.training.ddp.run_dummy_pass", lambda ddp, _: fixed.append(ddp))
        monkeypatch.setattr(nn.Parameter, "is_cuda", cuda, raising=False)
        torch.use_deterministic_algorithms(deterministic)
        trainer = SimpleTrainer(create_ddp_model(nn.Linear(1, 1), fixed_buckets=asked), [], None)
        hooks = training_hooks(
            Checkpointer(trainer.model, str(tmp_path), trainer=trainer),
            dict,
            **{"max_iter": 1, "eval_period": 0, "period": 1, "writers": []},
            optimize_jit=None if asked is None else not asked,
        )
        trainer.register_hooks([*hooks, CallbackHook(before_train=look)])
        trainer.train(0, 0)
        return bool(fixed), not optimizes[0]

    assert on_ranks(3, check) == [(exact, exact)] * 3


def test_stock_arguments_give_no_warning():
    def check(_):
        with warnings.catch_warnings():
            warnings.simplefilter("error", FutureWarning)
            return create_ddp_model(nn.Linear(1, 1), broadcast_buffers=False).broadcast_buffers

    assert on_ranks(2, check) == [False, False]
