"""Builds a config's test loaders, evaluators and validation-loss loader."""

import copy
import os
from functools import partial
from typing import Any

from detectron2.config import instantiate
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from omegaconf import DictConfig, OmegaConf

from d2dist.config import nodes
from d2dist.errors import ConfigError
from d2dist.evaluation.scoring import Evaluation, TestSet
from d2dist.loader.build import build_train_loader
from d2dist.loader.catalog import dataset_errors_explained
from d2dist.loader.unplanned import NamingMapper


def build_evaluation(cfg: DictConfig, device: str) -> Evaluation:
    sets = []
    for name, (node, _) in _nodes_by_name(cfg).items():
        builders = partial(_build_loader, node), partial(_build_evaluator, cfg, name)
        sets.append(TestSet(name, nodes.dataset_names(node), *builders))
    node = OmegaConf.select(cfg, "dataloader.val_loss")
    return Evaluation(sets, None if node is None else partial(_build_val_loss_loader, node), device)


def _nodes_by_name(cfg: DictConfig) -> dict[str, tuple[Any, Any]]:
    """The loader's and the evaluator's node of each test set. A lone set has the empty name."""
    if _is_absent(cfg.dataloader.get("evaluator")) or cfg.dataloader.get("test", ...) is None:
        return {}
    nodes.require_keys(cfg, "dataloader.test")
    loaders, evaluators = both = cfg.dataloader.test, cfg.dataloader.evaluator
    names = [[*map(str, each)] if _is_named(each) else None for each in both]
    if names == [None, None]:
        return {"": both}
    if None in names or set(names[0] or ()) != set(names[1] or ()):
        raise ConfigError(
            f"dataloader.test and dataloader.evaluator need the same keys, but they have "
            f"{names[0] or 'none'} and {names[1] or 'none'}."
        )
    named = {str(name): (loaders[name], evaluators[name]) for name in loaders}
    return {name: both for name, both in named.items() if not any(map(_is_absent, both))}


def _is_absent(node: Any) -> bool:
    return node is None or (OmegaConf.is_config(node) and not len(node))


def _is_named(node: Any) -> bool:
    return isinstance(node, DictConfig) and "_target_" not in node


def _build_loader(node: Any) -> Any:
    """A test loader that names its bad samples. A train loader's node gives one pass."""
    with dataset_errors_explained():
        if nodes.calls(node, build_detection_train_loader, build_train_loader):
            keys = [k for k in node if k in ("dataset", "mapper", "num_workers", "collate_fn")]
        elif nodes.calls(node, build_detection_test_loader):
            keys = [key for key in node if key != "_target_"]
        else:
            return instantiate(node)
        given = {str(key): instantiate(node[key]) for key in keys}
    if given.get("mapper") is not None:
        given["mapper"] = NamingMapper(given["mapper"])
    return build_detection_test_loader(**given)


def _build_evaluator(cfg: DictConfig, name: str, subfolder: str) -> Any:
    """A named test set's evaluator gets a folder of its own, unless the config gives it one."""
    sets = _nodes_by_name(cfg)
    others = [each for key in sets.keys() - {name} for each in _calls_with_a_folder(sets[key][1])]
    node = copy.deepcopy(sets[name][1])
    for call in _calls_with_a_folder(node):
        folder = call.get("output_dir")
        if name and not folder:
            folder = os.path.join(cfg.train.output_dir, "inference", name)
        elif folder and any(each.get("output_dir") == folder for each in others):
            folder = os.path.join(folder, name)
        if folder:
            call.output_dir = os.path.join(folder, subfolder) if subfolder else folder
    with dataset_errors_explained():
        return instantiate(node)


def _calls_with_a_folder(node: Any) -> list[DictConfig]:
    return [
        each
        for _, each in nodes.walk(node, "evaluator")
        if (target := nodes.target_of(each))
        and "output_dir" in (*each, *nodes.parameters_of(target))
    ]


def _build_val_loss_loader(node: Any) -> Any:
    if isinstance(node, DictConfig) and OmegaConf.select(node, "mapper.is_train") is False:
        raise ConfigError(
            "dataloader.val_loss.mapper drops the annotations, which a loss needs. Set its "
            "is_train=True."
        )
    loader = _build_loader(node)
    try:
        len(loader)
    except TypeError:
        raise ConfigError(
            "dataloader.val_loss must have an end. Build it with build_detection_test_loader, "
            "and a mapper that keeps the annotations."
        ) from None
    return loader
