"""Builds a config's train loader, for a run or for a forecast of one."""

import contextlib
import logging
from typing import Any

from detectron2.config import instantiate
from detectron2.data import build_detection_train_loader
from detectron2.utils import comm
from omegaconf import DictConfig
from torch.utils.data import IterableDataset

from d2dist.batching.micro_batches import require_workable
from d2dist.config import nodes
from d2dist.errors import require_even_split, require_int
from d2dist.loader.build import build_train_loader, warn_of_few_cpus
from d2dist.loader.catalog import dataset_errors_explained
from d2dist.loader.inspection import Unplannable, warn_of_missing_paths
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.unplanned import NamingMapper
from d2dist.run.labelled_sets import LabelledSet, sampling_the_catalog
from d2dist.settings import Settings

logger = logging.getLogger(__name__)


def check_batch_size(node: DictConfig, micro_batch_size: int | None) -> None:
    """Refuse a batch that the ranks cannot share. Only d2dist's loader deals one unevenly."""
    if total := node.get("total_batch_size"):
        batch_size, ranks = require_int("total_batch_size", total, 1), comm.get_world_size()
        if not nodes.calls(node, build_train_loader):
            batch_size, ranks = require_even_split(batch_size, ranks), 1
        require_workable(micro_batch_size, batch_size, ranks)


def build_loader(node: DictConfig, settings: Settings) -> tuple[Any, LabelledSet]:
    if isinstance(workers := node.get("num_workers"), int):  # whichever loader it is
        warn_of_few_cpus(workers)
    if settings.data.max_bad_samples and not nodes.calls(node, build_train_loader):
        logger.warning("d2dist.data.max_bad_samples has no effect, since batches are not planned.")
    names = nodes.dataset_names(node)
    with dataset_errors_explained(), sampling_the_catalog() as samples:
        if not callable(target := nodes.target_of(node)):
            return instantiate(node), LabelledSet.of("dataloader.train", names, None, None, samples)
        given = {str(key): instantiate(value) for key, value in node.items() if key != "_target_"}
        is_stocks = target is build_detection_train_loader
        loader = _stock_loader(given, settings) if is_stocks else target(**given)
    is_planned = isinstance(loader, PlannedLoader)
    source = (loader.load_sample.dataset, loader.load_sample.mapper) if is_planned else None
    dataset, mapper = source or (given.get("dataset"), given.get("mapper"))
    return loader, LabelledSet.of("dataloader.train", names, dataset, mapper, samples)


def _stock_loader(given: dict[str, Any], settings: Settings) -> Any:
    if isinstance(given.get("dataset"), IterableDataset):  # still stock's, behind the guard
        return build_train_loader(**given, split_guard=settings.split_guard)
    if given.get("mapper") is not None:
        given = given | {"mapper": NamingMapper(given["mapper"])}
    with contextlib.suppress(Unplannable):
        warn_of_missing_paths(given["dataset"])
    return build_detection_train_loader(**given)


def arguments_for_a_forecast(node: DictConfig) -> dict[str, Any]:
    """`build_train_loader`'s arguments in `node`."""
    keys = [key for key in node if key in nodes.parameters_of(build_train_loader)]
    with dataset_errors_explained():
        return {"mapper": None} | {str(key): instantiate(node[key]) for key in keys}
