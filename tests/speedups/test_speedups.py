"""Each speed-up computes stock's gradients, whatever users do to the model meanwhile."""

import copy
import pickle

import numpy as np
import pytest
import torch
from detectron2.layers import Conv2d, DeformConv, FrozenBatchNorm2d
from detectron2.modeling.proposal_generator.rpn import StandardRPNHead
from detectron2.structures import PolygonMasks
from detectron2.utils.events import EventStorage
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from d2dist import Trainer
from d2dist.compat import TORCH
from d2dist.settings import SPEEDUPS
from d2dist.speedups.mask_targets import SharedPolygons
from d2dist.speedups.registry import KINDS, Speedups
from d2dist.speedups.sparse_rpn import _sparse_gradients
from tests.speedups.detectors import detector, sample
from tests.support import on_ranks

pytestmark = pytest.mark.smoke

ON_THE_CPU = [name for name in SPEEDUPS if name != "prefetch"]


@pytest.fixture(autouse=True)
def _small_maps_count(monkeypatch):
    monkeypatch.setattr("d2dist.speedups.sparse_rpn._FEWEST_POSITIONS", 1)


def trainer_of(model, speedups, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0)
    trainer = Trainer(model, (), optimizer, speedups=speedups, **options)
    trainer.prepare_model()
    return trainer


def gradients(trainer):
    torch.manual_seed(0)
    with EventStorage():
        trainer.backward([sample(96, 128), sample(100, 70, seed=1)])
    return {name: each.grad.clone() for name, each in trainer.model.named_parameters()}


def assert_close(ours, stock, tolerance=1e-4):
    for name in stock:
        assert (ours[name] - stock[name]).norm() <= tolerance * stock[name].norm(), name


def operators(trainer):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.append(function.__name__.partition(".")[0])
            return function(*args, **(kwargs or {}))

    names = []
    with Noting():
        gradients(trainer)
    return names


def test_the_settings_know_every_one():
    assert set(KINDS) == set(SPEEDUPS)


@pytest.mark.parametrize("names", [*([name] for name in ON_THE_CPU), ON_THE_CPU], ids="+".join)
def test_gradients_are_stocks(names):
    ours = trainer_of(detector(), names)
    assert list(ours.active_speedups) == names
    exact = all(KINDS[name].is_bit_equal for name in names)
    assert_close(gradients(ours), gradients(trainer_of(detector(), [])), 0 if exact else 1e-4)


def test_sparse_rpn_gives_the_same_bits_on_several_threads():
    def check(_):
        torch.set_num_threads(4)
        torch.manual_seed(0)
        x, weight, grad = (
            torch.randn(1, 64, 32, 32),
            torch.randn(8, 64, 3, 3),
            torch.randn(1, 8, 32, 32),
        )
        used = torch.ones(1, 32, 32).nonzero()[torch.randperm(1024)]
        first, *others = (_sparse_gradients(x, weight, grad, used)[0] for _ in range(5))
        return all(torch.equal(first, other) for other in others)

    assert on_ranks(1, check) == [True]


def test_sparse_rpn_can_be_differentiated_twice():
    def penalised(names):
        torch.manual_seed(0)
        head, x = StandardRPNHead(in_channels=2, num_anchors=1), torch.randn(1, 2, 8, 8)
        with Speedups.suiting(head, names).during_pass(None):
            logit = head([x.requires_grad_()])[0][0][0, 0, 3, 3]
            torch.autograd.grad(logit, x, create_graph=True)[0].square().sum().backward()
        return head.conv.weight.grad

    torch.testing.assert_close(penalised(["sparse_rpn"]), penalised([]), rtol=1e-5, atol=0)


def test_each_does_its_work():
    stock = operators(trainer_of(detector(), []))
    assert "rsqrt" in stock
    assert "rsqrt" not in operators(trainer_of(detector(), ["fold_norms"]))
    assert (
        operators(trainer_of(detector(), ["merge_levels"])).count("exp") == stock.count("exp") - 8
    )
    sparse = operators(trainer_of(detector(), ["sparse_rpn"]))
    assert sparse.count("convolution_backward") < stock.count("convolution_backward")

    model, seen = detector(), []
    model.backbone.register_forward_hook(lambda *all: seen.append(all[2]["p2"]))
    model.roi_heads.mask_head.register_forward_pre_hook(lambda _, x: seen.append(x[1][0].gt_masks))
    gradients(trainer_of(model, ["channels_last", "mask_targets"]))
    assert seen[0].is_contiguous(memory_format=torch.channels_last)
    assert isinstance(seen[1], SharedPolygons)


def test_without_a_trial_only_those_that_always_pay_on_the_device_are_used(caplog):
    caplog.set_level("INFO", "d2dist")
    assert list(trainer_of(detector(), "auto").active_speedups) == ["sparse_rpn", "mask_targets"]
    assert not trainer_of(detector("retinanet"), ["prefetch", "sparse_rpn"]).active_speedups
    assert "has no use for prefetch, sparse_rpn" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speedups": ["fold_norm"]}, "Did you mean 'fold_norms'"),
        ({"speedups": "fold_norms"}, "must be auto, or a list"),
        ({"speedups": None}, "must be auto, or a list"),
        ({"speedups": [], "trial": "yes"}, "must be auto, true or false"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        trainer_of(nn.Linear(1, 1), **options)


def conv_of(model):
    return model.backbone.bottom_up.res3[0].conv1


CHANGES = {
    "in place": lambda conv: conv.norm.running_mean.add_(1),
    "through .data": lambda conv: conv.norm.weight.data.mul_(2),
    "through NumPy": lambda conv: conv.norm.running_var.numpy().fill(3),
    "a new buffer": lambda conv: setattr(conv.norm, "bias", conv.norm.bias + 1),
    "eps": lambda conv: setattr(conv.norm, "eps", 1.0),
    "a new norm": lambda conv: setattr(conv, "norm", nn.GroupNorm(1, 12)),
    "a new FrozenBN": lambda conv: setattr(conv, "norm", FrozenBatchNorm2d(12)),
    "no norm": lambda conv: setattr(conv, "norm", None),
    "a bias": lambda conv: setattr(conv, "bias", nn.Parameter(torch.ones(12))),
    "the weight": lambda conv: conv.weight.data.neg_(),
    "a hook on the norm": lambda conv: conv.norm.register_forward_hook(lambda *all: 2 * all[2]),
    "a pre-hook": lambda conv: conv.norm.register_forward_pre_hook(lambda _, x: x[0] - 1),
    "a hook on the conv": lambda conv: conv.register_forward_hook(lambda *all: all[2].flip(1)),
    "a change inside the pass": lambda conv: conv.register_forward_pre_hook(
        lambda conv, _: conv.norm.bias.add_(1) is None or None
    ),
    "another forward": lambda conv: setattr(conv.norm, "forward", torch.neg),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.long
def test_a_change_from_outside_counts(change):
    found = []
    for names in (ON_THE_CPU, []):
        before = gradients(trainer := trainer_of(detector(), names))
        CHANGES[change](conv_of(trainer.model))
        found.append(gradients(trainer))
    assert_close(*found)
    with pytest.raises(AssertionError):
        assert_close(found[0], before)


@pytest.mark.parametrize("during_a_pass", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_stocks_model(duplicate, during_a_pass):
    gradients(trainer := trainer_of(model := detector(), ON_THE_CPU))
    with (trainer.active_speedups if during_a_pass else Speedups()).during_pass([]):
        twin = duplicate(model)
        assert b"d2dist" not in pickle.dumps(model)
    stock = detector()
    assert list(map(type, twin.modules())) == list(map(type, stock.modules()))
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), check_stride=True)
    assert_close(gradients(trainer_of(twin, [])), gradients(trainer_of(stock, [])), 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    block = (model := detector()).backbone.bottom_up.res3[0]
    block.forward = lambda x, own=block.forward: checkpoint(own, x, use_reentrant=reentrant)
    assert_close(gradients(trainer_of(model, ON_THE_CPU)), gradients(trainer_of(detector(), [])))


def test_gradients_keep_their_weights_strides():
    gradients(trainer := trainer_of(detector(), ON_THE_CPU))
    assert all(each.grad.stride() == each.stride() for each in trainer.model.parameters())


@pytest.mark.parametrize("build", [lambda: Conv2d(4, 4, 1, stride=2), lambda: DeformConv(8, 8, 3)])
def test_channels_last_keeps_off_convolutions_that_cannot_take_it(build):
    try:
        conv_of(model := detector()).norm = build()
    except ImportError:
        pytest.skip("This detectron2 is not compiled.")
    assert not Speedups.suiting(model, ["channels_last"])


@pytest.mark.parametrize("share", [0, 0.05, 1])
@pytest.mark.parametrize("amp", [False, True])
def test_the_rpns_gradient_may_be_anywhere(share, amp, monkeypatch):
    if amp and TORCH < (2, 3):
        pytest.skip("Its CPU convolutions in bfloat16 are too rough.")
    monkeypatch.setattr("d2dist.speedups.sparse_rpn._FEWEST_POSITIONS", 50)
    torch.manual_seed(0)
    head = StandardRPNHead(in_channels=8, num_anchors=2)
    maps = [torch.randn(2, 8, *shape, requires_grad=True) for shape in [(9, 13), (3, 4)]]
    wanted = [torch.randn_like(x[:, :2]) * (torch.rand_like(x[:, :1]) < share) for x in maps]
    found = []
    for names in (["sparse_rpn"], []):
        with Speedups.suiting(head, names).during_pass([]):
            with torch.autocast("cpu", torch.bfloat16, enabled=amp):
                loss = sum((a * b).sum() for a, b in zip(head(maps)[0], wanted, strict=True))
            found.append(
                dict(enumerate(torch.autograd.grad(loss, [*maps, *head.conv.parameters()])))
            )
    assert_close(*found, 2e-2 if amp else 1e-5)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 20))]
)
def test_mask_targets_are_bit_equal(seed):
    rng = np.random.default_rng(seed)
    polygons = [
        [rng.uniform(-20, 300, 2 * rng.integers(3, 30)).round(seed % 3) for _ in range(parts)]
        for parts in rng.integers(1, 4, 6)
    ]
    rows = torch.from_numpy(rng.integers(6, size=seed * 2))
    corners = rng.uniform(0, 200, (len(rows), 2))
    edges = rng.uniform(0, 150, corners.shape) * rng.choice([0, 1e-3, 1, 1, 1], corners.shape)
    boxes = torch.tensor(np.hstack([corners, corners + edges]).round(seed % 4)).float()
    ours, stock = (kind(polygons)[rows] for kind in (SharedPolygons, PolygonMasks))
    torch.testing.assert_close(*(each.crop_and_resize(boxes, 28) for each in (ours, stock)))


def test_selected_polygons_can_be_changed_as_stocks_can():
    masks = SharedPolygons([[np.array([0.0, 0, 8, 0, 8, 8])]])
    both = masks[torch.tensor([0, 0])]
    both.polygons[0][0] *= 0
    drawn = both.crop_and_resize(torch.tensor([[0.0, 0, 8, 8]] * 2), 4)
    assert drawn.flatten(1).any(1).tolist() == [False, True]
    assert masks.area().item() == 32
