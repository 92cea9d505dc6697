"""The replacements of detectron2's functions that load datasets and build loaders.

Each takes the script's parts and the function that it replaces, and then that one's arguments.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from detectron2.config import CfgNode, configurable, instantiate

from d2dist.compat import patched
from d2dist.config.train_settings import given_seed
from d2dist.evaluation.scoring import TestData
from d2dist.loader import build
from d2dist.loader.catalog import dataset_errors_explained, require_registered
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.shared_dataset import get_shared_dataset_dicts
from d2dist.loader.unplanned import NamingMapper
from d2dist.run.labelled_sets import LabelledSet, sampling_the_catalog
from d2dist.script.configs import Lazy
from d2dist.script.parts import Parts, TrainData


def get_dataset_dicts(parts: Parts, stocks: Callable, names: Any, *args: Any, **kwargs: Any) -> Any:
    if parts.read_datasets and not args:
        return parts.read_datasets(names, **kwargs)
    require_registered(names)
    with dataset_errors_explained():
        return stocks(names, *args, **kwargs)


def build_train_loader(parts: Parts, stocks: Callable, *args: Any, **kwargs: Any) -> Any:
    if parts.is_only_scored:
        return []
    settings, cfg = parts.settings, kwargs.get("cfg", args[0] if args else None)
    keys = settings.sampler
    share = partial(get_shared_dataset_dicts, read_headers=keys.group_by == "shape")
    with (
        patched(parts, read_datasets=share if keys.load_once_per_node else None),
        sampling_the_catalog() as samples,
    ):
        given = _arguments_for(stocks, *args, **kwargs)
    if not parts.loaders_built and isinstance(parts.config, Lazy) and given.get("sampler") is None:
        given.setdefault("seed", given_seed(parts.config.cfg))  # as under `d2dist train`
    loader = build.build_train_loader(
        **given,
        start_step=parts.steps_done,
        group_by=keys.group_by,
        length=instantiate(keys.length),
        window_steps=keys.window_steps,
        split_guard=settings.split_guard,
        max_bad_samples=settings.data.max_bad_samples,
    )
    dataset = given["dataset"]
    if isinstance(loader, PlannedLoader):
        loader.seed_was_drawn = True  # how the script has come by its seed is not known
        dataset = loader.load_sample.dataset
        saved = parts.saved_loaders.pop(parts.loaders_built, {})  # a hook has built it this late
        if saved.get("dataset") == loader.description["dataset"]:
            loader.load_state_dict(saved, allow_changes=True)
    if isinstance(cfg, CfgNode):
        names = [*cfg.DATASETS.TRAIN] if "dataset" not in kwargs else []
    else:
        names = parts.config.datasets("train") if parts.config else []
    labelled = LabelledSet.of("dataloader.train", names, dataset, given["mapper"], samples)
    parts.loaders[loader] = TrainData(parts.loaders_built, names, labelled)
    parts.loaders_built += 1
    return loader


def build_test_loader(parts: Parts, stocks: Callable, *args: Any, **kwargs: Any) -> Any:
    """detectron2's own loader, which names a bad sample. An evaluation learns of its data."""
    given = _arguments_for(stocks, *args, **kwargs)
    records, mapper = given["dataset"], given.get("mapper")
    loader = stocks(**given | {"mapper": mapper and NamingMapper(mapper)})
    if parts.tested is not None:
        names = kwargs.get("dataset_name", args[1] if args[1:] else None)
        names = names or (parts.config.datasets("test") if parts.config else [])
        is_plain = isinstance(records, list) and all(isinstance(r, dict) for r in records[:1])
        found = TestData(records if is_plain else None, mapper, lambda _: loader)
        parts.tested.append(([names] if isinstance(names, str) else list(names), found))
    return loader


def _arguments_for(stocks: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The explicit arguments of a builder that may have been given a yacs config."""

    @configurable(from_config=stocks.from_config)
    def arguments(dataset: Any, **others: Any) -> dict[str, Any]:
        return {"dataset": dataset, **others}

    with dataset_errors_explained():
        return arguments(*args, **kwargs)
