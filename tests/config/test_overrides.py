import logging

import pytest
import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from omegaconf import OmegaConf

import d2dist
from d2dist.batching.cost import Padding
from d2dist.config import nodes, overrides, unread
from d2dist.config.loading import find_config, load_config, shipped_configs, typed_keys
from d2dist.loader.shapes import padding_of
from d2dist.run.build import build_run
from d2dist.settings import read_settings


def recipe(*overrides):
    return checked(find_config("retinanet_R_50_FPN_1x"), overrides)


def checked(path, overrides):
    cfg = load_config(path, overrides)
    unread.require_effects(cfg, typed_keys(overrides))
    return cfg


def wired(cfg):
    return build_run(cfg, weightless=True).loader_node


@pytest.mark.parametrize("name", [name for name in shipped_configs() if "R_50" in name])
def test_the_shipped_recipes_are_complete(name, caplog):
    cfg = load_config(find_config(name), [])
    nodes.require_keys(cfg, "model", "optimizer", "lr_multiplier", "dataloader.evaluator")
    unread.warn_of_unread_train_keys(cfg)
    edges = wired(cfg).mapper.augmentations[0].short_edge_length
    assert (edges[0], edges[-1], caplog.text) == (480 if "480" in name else 640, 800, "")


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("d2dist.sampler.group_by=stock", "as the config asks"),
        ("dataloader.train._target_=builtins.dict", "d2dist.build_train_loader"),
    ],
)
def test_a_loader_that_is_not_ours_to_change_is_untouched(override, hint, caplog):
    caplog.set_level(logging.INFO)
    assert wired(recipe(override)) == recipe(override).dataloader.train
    (line,) = caplog.messages
    assert hint in line


def test_settings_reach_the_loader_and_a_samplers_own_seed_stands():
    cfg = recipe("train.seed=3")
    cfg.d2dist = OmegaConf.create(
        {"sampler": {"group_by": "length", "length": len}}, flags={"allow_objects": True}
    )
    node = wired(cfg)
    assert nodes.calls(node, d2dist.build_train_loader)
    assert (node.group_by, node.length, node.seed) == ("length", len, 3)
    cfg = recipe()
    cfg.dataloader.train.sampler = L(print)(seed=1)
    assert "seed" not in wired(cfg)


def test_a_files_unread_key_gets_a_warning_unless_it_is_interpolated(caplog):
    cfg = recipe("train.rate=1", "optimizer.lr=${train.rate}")
    cfg.train.amp.on = 1
    unread.warn_of_unread_train_keys(cfg)
    (line,) = caplog.messages
    assert "Nothing reads train.amp.on" in line


@pytest.mark.parametrize(
    "reader",
    [
        "${own.rate}",
        "${own}",
        "${oc.select:own.rate,1}",
        "${oc.env:HOME}/${own.rate}",
        "${own.via}",
    ],
)
def test_a_key_that_reaches_a_users_code_may_be_typed(tmp_path, reader):
    (path := tmp_path / "config.py").write_text(
        f"own = dict(via='${{.rate}}', unused=1)\nmodel = dict(path={reader!r})"
    )
    assert checked(str(path), ["own.rate=2"]).own.rate == 2
    if reader != "${own}":
        with pytest.raises(ValueError, match=r"own\.unused would have no effect"):
            checked(str(path), ["own.unused=2"])


def test_what_needs_a_gpu_is_replaced_on_the_cpu():
    cfg = model_zoo.get_config("new_baselines/mask_rcnn_R_50_FPN_50ep_LSJ.py")
    overrides.move_to_cpu(cfg), overrides.adapt_to_cpu(cfg)
    assert (cfg.train.amp.enabled, cfg.model.backbone.norm) == (False, "naiveSyncBN")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("d2dist.lanch.port=1", r"Did you mean d2dist.launch.port\?"),
        ("d2dist.group_by=shape", r"Did you mean d2dist.sampler.group_by\?"),
        ("d2dist.sampler.group_by=lenght", "Did you mean 'length'"),
        ("d2dist.sampler=shape", "holds keys such as d2dist.sampler.group_by"),
        ("d2dist.sampler.window_steps=0", "at least 1, but it is 0"),
        ("d2dist.launch.timeout_s=soon", "number of seconds"),
        ("d2dist.split_guard=off", "true or false"),
        ("MODEL.WEIGHTS", "Write key=value"),
        ("--resume", "Put all flags first"),
    ],
)
def test_bad_overrides(override, message):
    with pytest.raises(ValueError, match=message):
        read_settings(recipe(override))


@pytest.mark.parametrize("key", ["SOLVER.MAX_ITER", "train.max_iter"])
def test_an_override_in_yacs_style_gets_the_right_spelling(key):
    with pytest.raises(ValueError, match=r"train\.max_iter=100$"):
        recipe(key, "100")


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("SOLVER.BASE_LR=1", "optimizer.lr"),
        ("trian.max_iter=1", "train.max_iter"),
        ("lr=1", "optimizer.lr"),
        ("train.optimizer.lr=1", "optimizer.lr"),
        ("dataloader.total_batch_size=1", "dataloader.train.total_batch_size"),
        ("train.amp={enabld:true}", "train.amp.enabled"),
        ("optimizer.momentun=1", "optimizer.momentum"),
        ("model.backbone.num_classes=1", "model.head.num_classes"),
        (
            "dataloader.train.mapper.augmentations.1.horizontl=true",
            "dataloader.train.mapper.augmentations.1.horizontal",
        ),
        ("train.ddp.find_unused_params=true", "train.ddp.find_unused_parameters"),
        ("train.clip_grad.params.maxnorm=1", "train.clip_grad.params.max_norm"),
        ("train.max_itr=1", "train.max_iter"),
        ("train.max_epoch=1", "train.max_epochs"),
        ("train.fast_dev_run=1", None),
        ("train.save_period=1", None),
        ("train.max_steps=1", None),
        ("experiment=1", None),
        ("train.model_ema.decay=0.9", None),
    ],
)
def test_an_override_with_no_effect_is_refused_with_any_key_that_is_close(override, hint):
    with pytest.raises(ValueError, match="The override of") as refusal:
        recipe(override)
    assert str(refusal.value).partition("Did you mean ")[2].partition("?")[0] == (hint or "")


def test_a_new_target_must_take_the_old_arguments():
    with pytest.raises(ValueError, match="takes no argument 'momentum'"):
        recipe("optimizer._target_=torch.optim.AdamW")


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("None", None),
        ("'None'", "None"),
        ("Nonesuch", "Nonesuch"),
        ("[None, None,'a,None,b',{a:None}]", [None, None, "a,None,b", {"a": None}]),
    ],
)
def test_none_means_null(typed, value):
    assert recipe(f"model.head.norm={typed}").model.head.norm == value


def test_padding_comes_from_the_model():
    model = torch.nn.Module()
    assert padding_of(model) == Padding(1)
    model.backbone = torch.nn.Module()
    model.backbone.size_divisibility, model.backbone.padding_constraints = 64, {"square_size": 512}
    assert padding_of(model) == Padding(64, 512)
