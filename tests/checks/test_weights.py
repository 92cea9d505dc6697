"""Initial weights in the forms that other tools write, and an optimizer of other layers."""

from collections import OrderedDict

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from torch import nn

from d2dist.checkpoint.trained_layers import layers_in, require_the_same
from d2dist.checkpoint.weights import load_weights
from d2dist.errors import CheckpointError
from tests.conftest import needs_module


def small_model():
    return nn.Sequential(OrderedDict(body=nn.Linear(2, 3), head=nn.Linear(3, 1)))


def under(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


def loaded(tmp_path, contents, model=None):
    torch.save(contents, path := tmp_path / "start.pth")
    model = model or small_model()
    return model, load_weights(DetectionCheckpointer(model), str(path))


FORMS = {
    "plain": lambda w: w,
    "Lightning": lambda w: {
        "epoch": 3,
        "state_dict": under("model.", w) | {"loss.w": torch.ones(1)},
    },
    "another key": lambda w: {
        "net": w,
        "step": 3,
        "optimizer": {"state": {0: {"m": torch.ones(1)}}},
    },
    "DDP": lambda w: {"model": under("module.", w)},
    "compiled DDP": lambda w: under("module._orig_mod.", w),
    "a compiled part": lambda w: {k.replace("body.", "body._orig_mod."): v for k, v in w.items()},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_saved_weights(tmp_path, form):
    weights = small_model().state_dict()
    model, fit = loaded(tmp_path, FORMS[form](weights))
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (fit.share, fit.unfilled) == (1, [])


def test_safetensors_are_known_by_their_contents(tmp_path):
    needs_module("safetensors")
    from safetensors.torch import save_file

    weights, model = small_model().state_dict(), small_model()
    save_file(under("model.", weights), path := tmp_path / "start.bin")
    load_weights(DetectionCheckpointer(model), str(path))
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_model_inside_a_wrapper_gets_its_weights(tmp_path):
    weights = small_model().state_dict()
    model, fit = loaded(tmp_path, weights, nn.ModuleDict({"detector": small_model()}))
    torch.testing.assert_close(model["detector"].state_dict(), weights, rtol=0, atol=0)
    assert fit.renaming == ", into 'detector.'"


def test_a_new_head_is_left_out_of_the_share(tmp_path):
    _, fit = loaded(tmp_path, small_model().state_dict() | {"head.weight": torch.ones(9, 3)})
    assert (fit.share, fit.unfilled, fit.misshapen) == (10 / 13, ["head.weight"], ["head.weight"])


def test_one_key_of_a_strangers_that_happens_to_fit_is_not_loaded(tmp_path):
    _, fit = loaded(tmp_path, {"bias": torch.ones(3), "a": torch.ones(1), "b": torch.ones(1)})
    assert fit.filled == []


@pytest.mark.parametrize(
    ("contents", "phrase"),
    [
        (lambda w: under("student.", w) | under("teacher.", w), "'student.' and with 'teacher.'"),
        (lambda w: list(w.values()), "start.pth is no file of weights"),
    ],
)
def test_a_file_with_two_readings_or_none_is_named(tmp_path, contents, phrase):
    with pytest.raises(CheckpointError, match=phrase):
        loaded(tmp_path, contents(small_model().state_dict()))


def test_an_optimizers_state_goes_only_to_the_same_layers():
    model = small_model()
    body, head, both = (torch.optim.SGD(m.parameters(), 1) for m in (*model, model))
    saved, before = head.state_dict(), layers_in(head, model)
    require_the_same(head, model, saved, before, "run.pth")
    with pytest.raises(CheckpointError, match=r"thawed: body.bias, body.weight; frozen or gone"):
        require_the_same(body, model, saved, before, "run.pth")  # torch would take this one
    with pytest.raises(CheckpointError, match="trained 2 tensors in 1 groups, and this one has 4"):
        require_the_same(both, model, saved, None, "run.pth")
