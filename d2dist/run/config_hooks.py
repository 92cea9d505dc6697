"""Builds the hooks and writers that a config lists in `train.hooks` and `train.writers`."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from detectron2.config import instantiate
from detectron2.data import build_detection_train_loader
from detectron2.engine import BestCheckpointer
from omegaconf import DictConfig, ListConfig, OmegaConf

from d2dist.config import nodes
from d2dist.errors import ConfigError
from d2dist.loader.build import build_train_loader
from d2dist.output_dir.metrics import mode_for


def calls_in(cfg: DictConfig, name: str) -> list:
    calls = OmegaConf.select(cfg, f"train.{name}")
    if calls is not None and not isinstance(calls, ListConfig):
        raise ConfigError(f"train.{name} must be a list, such as [L(YourClass)(period=10)].")
    return [each for each in calls or () if each is not None]


def build(cfg: DictConfig, name: str, kind: type, offered: Mapping[str, Any]) -> list:
    """Build `train.NAME`. `offered` are the run's model and the like, for calls that take them."""
    built = [_instantiate(cfg, node, offered) for node in calls_in(cfg, name)]
    for number, each in enumerate(built):
        if not isinstance(each, kind):
            raise ConfigError(
                f"train.{name}[{number}] gives {each!r}, which is no {kind.__name__} of "
                f"detectron2's. Write it as L(YourClass)(...)."
            )
    return built


def check_writers(cfg: DictConfig, offered: Mapping[str, Any]) -> None:
    """Check the writers' arguments. Building a writer would open its file or its connection."""
    for node in calls_in(cfg, "writers"):
        if target := nodes.target_of(node):
            names = {*node, *(offered.keys() & nodes.parameters_of(target))} - {"_target_"}
            inspect.signature(target).bind(**dict.fromkeys(names))


def _instantiate(cfg: DictConfig, node: Any, offered: Mapping[str, Any]) -> Any:
    """The run's own model stands for `${model}` and for a missing argument `model`, and so on."""
    for name, value in offered.items():
        if node is not None and node is cfg.get(name):
            return value
    if isinstance(node, ListConfig):
        return [_instantiate(cfg, each, offered) for each in node]
    if nodes.calls(node, build_detection_train_loader):  # as for PreciseBN
        node = copy.copy(node)
        node._target_, node.seed = build_train_loader, cfg.train.seed
    if (target := nodes.target_of(node)) in (None, build_train_loader):
        return instantiate(node)
    given = {key: _instantiate(cfg, node[key], offered) for key in node if key != "_target_"}
    if target is BestCheckpointer and "val_metric" in given and "mode" not in given:
        given["mode"] = mode_for(given["val_metric"], "the BestCheckpointer")
    missing = [k for k in nodes.parameters_of(target) if k in offered and given.get(k) is None]
    return target(**given | {key: offered[key] for key in missing})
