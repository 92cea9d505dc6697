"""Turns a test loader that lists several datasets into a test set for each."""

import copy
from typing import Any

from detectron2.evaluation import DatasetEvaluator
from omegaconf import DictConfig, ListConfig

from d2dist.config import nodes


def one_set_for_each(name: str, loader: Any, evaluator: Any) -> dict[str, tuple[Any, Any]]:
    """The nodes by the sets' names. An evaluator of the user's own keeps its list."""
    readers = [node for _, node in nodes.walk(loader, "_") if nodes.reads_datasets(node)]
    if len(readers) != 1 or not _calls_given_a_list(evaluator):
        return {name: (loader, evaluator)}
    datasets, sets = nodes.dataset_names(loader), {}
    for number, dataset in enumerate(datasets):
        own_loader, own_evaluator = copy.deepcopy(loader), copy.deepcopy(evaluator)
        for call in _calls_given_a_list(own_evaluator):
            call.dataset_name = dataset
        reader = next(node for _, node in nodes.walk(own_loader, "_") if nodes.reads_datasets(node))
        reader.names = dataset
        if reader.get("proposal_files"):
            reader.proposal_files = [reader.proposal_files[number]]
        key = "/".join(filter(None, [name, dataset])) if len(datasets) > 1 else name
        sets[key] = own_loader, own_evaluator
    return sets


def _calls_given_a_list(evaluator: Any) -> list[DictConfig]:
    return [
        call
        for _, call in nodes.walk(evaluator, "_")
        if _takes_one_dataset(nodes.target_of(call))
        if isinstance(call.get("dataset_name"), ListConfig | tuple)
    ]


def _takes_one_dataset(target: Any) -> bool:
    bases = set(getattr(target, "__mro__", ())) - {DatasetEvaluator}
    return any(base.__module__.startswith(("detectron2.", "d2dist.")) for base in bases)
