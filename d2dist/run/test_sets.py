"""Builds a config's test loaders, evaluators and validation-loss loader."""

import copy
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from detectron2 import evaluation as stock
from detectron2.config import instantiate
from detectron2.data import (
    MetadataCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
)
from omegaconf import DictConfig, OmegaConf

from d2dist import d2compat
from d2dist.config import nodes
from d2dist.config.values import config_values
from d2dist.distributed.shared_errors import on_all_ranks, on_main_rank
from d2dist.errors import ConfigError
from d2dist.evaluation.classes import Classes, ClassMatch
from d2dist.evaluation.evaluators import COCOEvaluator, LVISEvaluator
from d2dist.evaluation.ground_truth import convert
from d2dist.evaluation.scoring import Evaluation, TestData, TestSet
from d2dist.loader import coco_files
from d2dist.loader.build import build_train_loader
from d2dist.loader.catalog import dataset_errors_explained
from d2dist.loader.unplanned import NamingMapper
from d2dist.run.listed_sets import one_set_for_each
from d2dist.settings import EvalSettings

logger = logging.getLogger(__name__)

_FASTER = {each.stocks: each for each in (COCOEvaluator, LVISEvaluator)}


@dataclass(frozen=True)
class Options:
    keys: EvalSettings
    device: str
    inference_folder: str  # within the output folder, for an evaluator that names none
    journals: Path | None
    trained_classes: Callable[[], Classes | None]


def build_evaluation(cfg: DictConfig, options: Options) -> Evaluation:
    sets = []
    for name, (node, evaluator) in _nodes_by_name(cfg).items():
        datasets = nodes.dataset_names(node)
        scored = [
            c.dataset_name
            for _, c in nodes.walk(evaluator, "_")
            if nodes.target_of(c) and "dataset_name" in c
        ]
        _log_the_faster(evaluator, ".".join(filter(None, ["dataloader.evaluator", name])), options)
        builders = partial(_load, node), partial(_build_evaluator, cfg, name, options)
        match = partial(_match_classes, [*datasets, *scored], options)
        sets.append(TestSet(name, datasets, *builders, match, partial(_settings_of, cfg)))
    node = OmegaConf.select(cfg, "dataloader.val_loss")
    val_loss = None if node is None else partial(_build_val_loss_loader, node, options)
    return Evaluation(sets, val_loss, options.device, options.journals)


def build_test_mapper(cfg: DictConfig) -> tuple[Any, int]:
    """The first test loader's mapper, and its number of workers."""
    node = cfg.dataloader.get("test")
    node = next(iter(node.values()), None) if _is_named(node) else node
    if node is None or node.get("mapper") is None:
        raise ConfigError("The config has no dataloader.test.mapper to prepare the images with.")
    return instantiate(node.mapper), node.get("num_workers", 0)


def _settings_of(cfg: DictConfig) -> dict[str, Any]:
    starts = "model.", "dataloader.test.", "d2dist.eval."
    values = config_values(cfg).items()
    return {k: v for k, v in values if k.startswith(starts) and not k.endswith("workers")}


def _match_classes(datasets: list[str], options: Options) -> ClassMatch | None:
    if datasets and options.keys.match_classes and (trained := options.trained_classes()):
        return ClassMatch(trained, datasets[0])
    return None


def _nodes_by_name(cfg: DictConfig) -> dict[str, tuple[Any, Any]]:
    """The loader's and the evaluator's node of each test set. A lone set has the empty name."""
    if _is_absent(cfg.dataloader.get("evaluator")) or cfg.dataloader.get("test", ...) is None:
        return {}
    nodes.require_keys(cfg, "dataloader.test")
    loaders, evaluators = both = cfg.dataloader.test, cfg.dataloader.evaluator
    names = [[*map(str, each)] if _is_named(each) else None for each in both]
    if names == [None, None]:
        return one_set_for_each("", *both)
    if None in names or set(names[0] or ()) != set(names[1] or ()):
        raise ConfigError(
            f"dataloader.test and dataloader.evaluator need the same keys, but they have "
            f"{names[0] or 'none'} and {names[1] or 'none'}."
        )
    named = {str(name): (loaders[name], evaluators[name]) for name in loaders}
    present = [(name, *both) for name, both in named.items() if not any(map(_is_absent, both))]
    return {name: both for each in present for name, both in one_set_for_each(*each).items()}


def _is_absent(node: Any) -> bool:
    return node is None or (OmegaConf.is_config(node) and not len(node))


def _is_named(node: Any) -> bool:
    return isinstance(node, DictConfig) and "_target_" not in node


def _load(node: Any) -> TestData:
    """Its loader names bad samples. A train loader's node gives one pass."""
    with dataset_errors_explained():
        if nodes.calls(node, build_detection_train_loader, build_train_loader):
            keys = [k for k in node if k in ("dataset", "mapper", "num_workers", "collate_fn")]
        elif nodes.calls(node, build_detection_test_loader):
            keys = [key for key in node if key != "_target_"]
        else:
            own = instantiate(node)
            return TestData(None, None, lambda _: own)
        given = {str(key): instantiate(node[key]) for key in keys}
    if (mapper := given.get("mapper")) is not None:
        given["mapper"] = NamingMapper(mapper)
    records = given.get("dataset")
    if (
        not (isinstance(records, list) and all(isinstance(each, dict) for each in records[:1]))
        or given.get("sampler") is not None
    ):
        return TestData(None, None, lambda _: build_detection_test_loader(**given))
    return TestData(
        records, mapper, lambda some: build_detection_test_loader(**given | {"dataset": some})
    )


def _faster_for(call: Any, options: Options) -> type | None:
    target = nodes.target_of(call)
    is_wanted = options.keys.evaluator == "auto" and find_spec("hotcoco")
    return _FASTER.get(target) if is_wanted and isinstance(target, type) else None


def _log_the_faster(evaluator: Any, key: str, options: Options) -> None:
    for path, call in nodes.walk(evaluator, key):
        if faster := _faster_for(call, options):
            logger.info(
                f"Config: {path}._target_=d2dist.{faster.__name__} (the same scores, faster)"
            )
        elif options.keys.evaluator == "auto" and nodes.calls(call, *_FASTER):
            logger.info(f"{path} would be several times faster after `pip install hotcoco`.")


def _build_evaluator(cfg: DictConfig, name: str, options: Options, subfolder: str) -> Any:
    """Each test set's evaluator gets a folder of its own, unless the config gives it one."""
    sets = _nodes_by_name(cfg)
    others = [each for key in sets.keys() - {name} for each in _calls_with_a_folder(sets[key][1])]
    node = copy.deepcopy(sets[name][1])
    for call in _calls_with_a_folder(node):
        folder = call.get("output_dir")
        module = getattr(nodes.target_of(call), "__module__", "")
        is_ours = options.keys.evaluator == "auto" and module.startswith(("detectron2.", "d2dist."))
        if not folder and (name or is_ours):
            folder = os.path.join(cfg.train.output_dir, options.inference_folder, name).rstrip("/")
        elif folder and any(each.get("output_dir") == folder for each in others):
            folder = os.path.join(folder, name)
        if folder:
            call.output_dir = os.path.join(folder, subfolder) if subfolder else folder
        if faster := _faster_for(call, options):
            call._target_ = faster
        _renew_stocks_conversion(call)
    built = []
    with (
        dataset_errors_explained(),
        coco_files.tidied(for_scoring=True),
        d2compat.what_evaluators_need(),
    ):
        on_all_ranks(lambda: built.append(instantiate(node)))  # only the main rank reads the labels
    return built[0]


def _renew_stocks_conversion(call: DictConfig) -> None:
    """Stock converts a dataset without a COCO file once, and trusts that file ever after."""
    target = nodes.target_of(call)
    dataset, folder = call.get("dataset_name"), call.get("output_dir")
    converts = isinstance(target, type) and issubclass(target, stock.COCOEvaluator)
    if converts and dataset and folder and not MetadataCatalog.get(dataset).get("json_file"):
        on_main_rank(lambda: bool(convert(dataset, folder)))


def _calls_with_a_folder(node: Any) -> list[DictConfig]:
    return [
        each
        for _, each in nodes.walk(node, "evaluator")
        if (target := nodes.target_of(each))
        and "output_dir" in (*each, *nodes.parameters_of(target))
    ]


def _build_val_loss_loader(node: Any, options: Options) -> Any:
    if isinstance(node, DictConfig) and OmegaConf.select(node, "mapper.is_train") is False:
        raise ConfigError(
            "dataloader.val_loss.mapper drops the annotations, which a loss needs. Set its "
            "is_train=True."
        )
    data, match = _load(node), _match_classes(nodes.dataset_names(node), options)
    loader: Any = data.loader_of(match.labels(data.records) if match else data.records)
    try:
        len(loader)
    except TypeError:
        raise ConfigError(
            "dataloader.val_loss must have an end. Build it with build_detection_test_loader, "
            "and a mapper that keeps the annotations."
        ) from None
    return loader
