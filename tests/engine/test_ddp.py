import pytest
import torch
from torch import nn

from d2dist import create_ddp_model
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
