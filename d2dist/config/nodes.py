"""Small questions about a LazyConfig's nodes."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from detectron2.data import get_detection_dataset_dicts
from detectron2.utils.registry import locate
from omegaconf import DictConfig, ListConfig, OmegaConf

from d2dist.errors import ConfigError
from d2dist.loader.shared_dataset import get_shared_dataset_dicts


def target_of(node: Any) -> Any:
    """What a LazyCall calls, whether it is named or given."""
    target = node.get("_target_") if isinstance(node, DictConfig) else None
    try:
        return locate(target) if isinstance(target, str) else target
    except (ImportError, ValueError):  # `instantiate` reports it, if the node is ever used
        return None


def parameters_of(target: Any) -> list[str]:
    try:
        return list(inspect.signature(target).parameters)
    except (TypeError, ValueError):  # a builtin
        return []


def calls(node: Any, *functions: Callable) -> bool:
    return target_of(node) in functions


def require_keys(cfg: DictConfig, *keys: str) -> None:
    for key in keys:
        if OmegaConf.select(cfg, key, default=...) is ...:
            raise ConfigError(
                f"The config has no {key}. It needs what detectron2's lazyconfig_train_net.py "
                f"needs; configs/demo.py is a small example."
            )


def walk(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Every key at or below `node`, with its value. Interpolations are not followed."""
    if path:
        yield path, node
    if isinstance(node, DictConfig | ListConfig):
        keys: Any = list(node) if isinstance(node, DictConfig) else range(len(node))
        for key in keys:
            plain = not (OmegaConf.is_interpolation(node, key) or OmegaConf.is_missing(node, key))
            yield from walk(node[key] if plain else None, f"{path}.{key}" if path else str(key))


def reads_datasets(node: Any) -> bool:
    return calls(node, get_detection_dataset_dicts, get_shared_dataset_dicts)


def dataset_names(loader: Any) -> list[str]:
    """The registered datasets that a loader's node reads."""
    given = [node.names for _, node in walk(loader, "dataloader") if reads_datasets(node)]
    if not all(given):
        raise ConfigError("The list of dataset names is empty. Name at least one dataset.")
    return [name for names in given for name in ([names] if isinstance(names, str) else names)]
