"""Builds a config's test loaders, evaluators and validation-loss loader."""

import copy
import logging
import os
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from detectron2 import evaluation as stock
from detectron2.config import LazyCall as L
from detectron2.config import instantiate
from detectron2.data import (
    DatasetCatalog,
    MetadataCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from detectron2.data.datasets import register_coco_instances
from omegaconf import DictConfig, OmegaConf

from d2dist.config import nodes
from d2dist.config.changes import Values
from d2dist.config.roles import IGNORE, Role, role_of
from d2dist.distributed.shared_errors import on_each_rank, on_main_rank
from d2dist.errors import ConfigError
from d2dist.evaluation.classes import Classes, ClassMatch
from d2dist.evaluation.evaluators import COCOEvaluator, LVISEvaluator
from d2dist.evaluation.ground_truth import convert
from d2dist.evaluation.identity import digest_of, held_by, identify
from d2dist.evaluation.old_libraries import what_evaluators_need
from d2dist.evaluation.scoring import Evaluation, TestData, TestSet
from d2dist.loader import coco_files
from d2dist.loader.build import build_train_loader
from d2dist.loader.catalog import dataset_errors_explained
from d2dist.loader.unplanned import NamingMapper
from d2dist.output_dir.scores import Test
from d2dist.run.listed_sets import one_set_for_each
from d2dist.settings import EvalSettings
from d2dist.user_code import Code, digest

logger = logging.getLogger(__name__)

UNCHOSEN = "${train.output_dir}/inference"  # an evaluator's folder that `eval` may replace
_FASTER = {each.stocks: each for each in (COCOEvaluator, LVISEvaluator)}


@dataclass(frozen=True)
class Options:
    keys: EvalSettings
    device: str
    values: Values  # the config's, before any part is built
    changed: Container[str]  # the keys of the model that differ from its training
    code: Code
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
        builders = (
            partial(on_each_rank, partial(_load, node)),
            partial(_build_evaluator, cfg, name, options),
        )
        match = partial(_match_classes, [*datasets, *scored], options)
        word = _key_of(name, cfg.dataloader.test)
        test = partial(_identify, word, [*datasets, *scored], (node, evaluator), options)
        sets.append(TestSet(name, datasets, *builders, match, test))
    node = OmegaConf.select(cfg, "dataloader.val_loss")
    val_loss = None if node is None else partial(_load_for_the_loss, node, options)
    code = {name: digest(source.text) for name, source in options.code.sources().items()}
    model = {key: held_by(key, value) for key, value in _values_under("model.", options).items()}
    model_id = digest_of(model, code)
    return Evaluation(sets, val_loss, options.device, options.journals, model_id)


def register_a_coco_file(annotations: str, images: str) -> tuple[str, list[str] | None]:
    """Returns the dataset's name, and the `tasks` for its evaluator."""
    if (name := Path(annotations).name.replace("$", "_")) not in DatasetCatalog:
        register_coco_instances(name, {}, annotations, images)
    with dataset_errors_explained():
        objects = [one for record in DatasetCatalog.get(name) for one in record["annotations"]]
    has_more = all("segmentation" in one or "keypoints" in one for one in objects)
    return name, None if has_more else ["bbox"]


def use_a_coco_file(cfg: DictConfig, annotations: str, images: str) -> None:
    """Make the file the config's only test set, with the first test loader's mapper and workers."""
    loader, (name, tasks) = _first_test_loader(cfg), register_a_coco_file(annotations, images)
    calls = [call for _, call in nodes.walk(cfg.dataloader.get("evaluator"), "_")]
    own: Any = next(
        (call for call in calls if nodes.calls(call, stock.COCOEvaluator, COCOEvaluator)), {}
    )
    kept = {key: own[key] for key in ("max_dets_per_image", "kpt_oks_sigmas") if key in own}
    cfg.dataloader.evaluator = L(stock.COCOEvaluator)(dataset_name=name, tasks=tasks, **kept)
    cfg.dataloader.test = L(build_detection_test_loader)(
        dataset=L(get_detection_dataset_dicts)(names=name, filter_empty=False),
        mapper=OmegaConf.to_container(loader.mapper, resolve=True),
        num_workers=loader.get("num_workers", 0),
    )


def build_test_mapper(cfg: DictConfig) -> tuple[Any, int]:
    """The first test loader's mapper, and its number of workers."""
    node = _first_test_loader(cfg)
    return instantiate(node.mapper), node.get("num_workers", 0)


def _first_test_loader(cfg: DictConfig) -> DictConfig:
    node = cfg.dataloader.get("test")
    node = next(iter(node.values()), None) if _is_named(node) else node
    if node is None or node.get("mapper") is None:
        raise ConfigError("The config has no dataloader.test.mapper to prepare the images with.")
    return node


def _key_of(name: str, loaders: Any) -> str:
    """The key below `dataloader.test` that has the set, which may be one of a list there."""
    keys = map(str, loaders) if _is_named(loaders) else ()
    return max((key for key in keys if f"{name}/".startswith(f"{key}/")), key=len, default="")


def _identify(word: str, datasets: list[str], own: tuple, options: Options, records: Any) -> Test:
    """A set's test. `word` is its key in the config, and `own` its loader and evaluator."""
    settings = {}
    for key, value in options.values.items():
        is_of_a_set = key.startswith("dataloader.")
        start = ".".join(filter(None, [*key.split(".")[:2], word])) + "."
        if is_of_a_set and (key.startswith("dataloader.val_loss.") or not key.startswith(start)):
            continue
        if isinstance(value, list) and len(set(datasets)) == 1 and datasets[0] in value:
            value = datasets[0]  # a set is the same test in any list
        if key in options.changed or role_of(key, options.values.get(IGNORE) or ()) is Role.SCORING:
            settings[key.replace(f".{word}.", ".", 1) if is_of_a_set and word else key] = value
    targets = [nodes.target_of(call) for node in own for _, call in nodes.walk(node, "_")]
    modules = {getattr(target, "__module__", None) for target in filter(None, targets)}
    sources = options.code.sources().values()
    settings["code"] = sorted(digest(s.text) for s in sources if s.module and s.module in modules)
    name = "+".join(dict.fromkeys(map(str, datasets))) or word or "test"
    return Test(name=name, id=identify(records, datasets, settings))


def _values_under(start: str, options: Options) -> Values:
    ignored = options.values.get(IGNORE) or ()
    return {
        key: value
        for key, value in options.values.items()
        if key.startswith(start) and role_of(key, ignored).decides_a_result
    }


def _match_classes(datasets: list[str], options: Options) -> ClassMatch | None:
    def match() -> ClassMatch | None:
        if datasets and options.keys.match_classes and (trained := options.trained_classes()):
            return ClassMatch(trained, datasets[0])
        return None

    return on_each_rank(match)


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


def _build_evaluator(
    cfg: DictConfig, name: str, options: Options, subfolder: str, instead: str = ""
) -> Any:
    """An evaluator gets its test set's folder, or `instead`, unless the config gives it one."""
    sets = _nodes_by_name(cfg)
    others = [each for key in sets.keys() - {name} for each in _calls_with_a_folder(sets[key][1])]
    node = copy.deepcopy(sets[name][1])
    for call in _calls_with_a_folder(node):
        folder = call.get("output_dir")
        module = getattr(nodes.target_of(call), "__module__", "")
        is_ours = options.keys.evaluator == "auto" and module.startswith(("detectron2.", "d2dist."))
        is_chosen = folder and folder != f"{cfg.train.output_dir}/inference"
        if not folder and (name or is_ours):
            folder = os.path.join(cfg.train.output_dir, "inference", name).rstrip("/")
        elif folder and any(each.get("output_dir") == folder for each in others):
            folder = os.path.join(folder, name)
        if folder and (subfolder or not is_chosen):
            folder = os.path.join(folder, subfolder or instead).rstrip("/")
        if folder:
            call.output_dir = folder
        if faster := _faster_for(call, options):
            call._target_ = faster
        _renew_stocks_conversion(call)
    with (
        dataset_errors_explained(),
        coco_files.tidied(for_scoring=True),
        what_evaluators_need(),
    ):
        return on_each_rank(lambda: instantiate(node))  # only the main rank reads the labels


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


def _load_for_the_loss(node: Any, options: Options) -> tuple[Any, Test]:
    if isinstance(node, DictConfig) and OmegaConf.select(node, "mapper.is_train") is False:
        raise ConfigError(
            "dataloader.val_loss.mapper drops the annotations, which a loss needs. Set its "
            "is_train=True."
        )
    datasets = nodes.dataset_names(node)
    data, match = on_each_rank(partial(_load, node)), _match_classes(datasets, options)
    loader: Any = data.loader_of(match.labels(data.records) if match else data.records)
    try:
        len(loader)
    except TypeError:
        raise ConfigError(
            "dataloader.val_loss must have an end. Build it with build_detection_test_loader, "
            "and a mapper that keeps the annotations."
        ) from None
    settings = _values_under("dataloader.val_loss.", options)
    return loader, Test(
        name="val_loss", id=on_main_rank(lambda: identify(data.records, datasets, settings))
    )
