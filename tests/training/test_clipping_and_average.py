import pytest
import torch

from d2dist.training.clipping import clip_gradients
from d2dist.training.moving_average import MovingAverage


def test_clipping_and_the_moving_average():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer, average = torch.optim.SGD(model.parameters(), lr=1), MovingAverage(model, 0.9)
    clip_gradients(optimizer, max_norm=0.5, norm_type=2)
    average.hook.trainer = None
    average.hook.before_train()
    (100 * model.weight).sum().backward()
    optimizer.step()
    average.hook.after_step()
    assert (model.weight.item(), average.model.weight.item()) == pytest.approx((0.5, 0.95))


def test_clipping_unscales_what_amp_hands_to_a_fused_optimizer():
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], 1.0)
    clip_gradients(optimizer, max_norm=10.0)
    for gradient, clipped in [([3.0, 4.0], [3.0, 4.0]), ([30.0, 40.0], [6.0, 8.0])]:
        weight.grad, optimizer.grad_scale = 1024 * torch.tensor(gradient), torch.tensor(1024.0)
        optimizer.step()
        assert (weight.grad.tolist(), optimizer.grad_scale) == (pytest.approx(clipped), None)
