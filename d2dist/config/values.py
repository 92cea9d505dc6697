"""`config_values`: a config as flat values that can be stored and compared."""

import functools
import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from d2dist.config.changes import Values

_LAZY_ROOTS = ("model", "optimizer", "lr_multiplier", "dataloader", "train", "d2dist")
# What differs from one process to the next: an object's address, and the random name under which
# detectron2 loads a config file. An object that JSON cannot hold has only its `repr` to go by.
_VARIES = re.compile(r" at 0x[0-9a-f]+|detectron2\._cfg_loader\w*\.(\w[\w-]*\.py\.)?")


def config_values(cfg: Any) -> Values:
    """Each leaf of a LazyConfig or a yacs config by its key, in JSON's types.

    A value that JSON cannot hold becomes {"object": a description}. A list of such values
    becomes {"items": its length}, and each item has a key of its own.
    """
    roots = [key for key in _LAZY_ROOTS if key in cfg] if isinstance(cfg, DictConfig) else cfg
    return {key: value for root in roots for key, value in _leaves(_child(cfg, root), root)}


def _leaves(node: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, Mapping):
        for name in node:
            yield from _leaves(_child(node, name), f"{key}.{name}")
    elif isinstance(node, list | tuple | ListConfig):
        items = [list(_leaves(_child(node, n), f"{key}.{n}")) for n in range(len(node))]
        if all(_is_plain(leaves, f"{key}.{n}") for n, leaves in enumerate(items)):
            yield key, [leaves[0][1] for leaves in items]
        else:
            yield key, {"items": len(node)}
            yield from (leaf for leaves in items for leaf in leaves)
    elif key.endswith("._target_") and isinstance(node, str):
        yield key, {"object": _VARIES.sub("", node)}
    elif node is None or type(node) in (bool, int, float, str):
        yield key, node
    else:
        yield key, {"object": _VARIES.sub("", _describe(node))}


def _is_plain(leaves: list[tuple[str, Any]], key: str) -> bool:
    return [name for name, value in leaves if not isinstance(value, dict)] == [key]


def _child(node: Any, key: Any) -> Any:
    try:
        return node[key]
    except OmegaConfBaseException:  # a value that a script fills in later, or that nothing uses
        return OmegaConf.to_container(node, resolve=False)[key]  # type: ignore[index]


def _describe(value: Any) -> str:
    if isinstance(value, functools.partial):
        return f"partial({_describe(value.func)}, {value.args}, {value.keywords})"
    if hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    if isinstance(value, set | frozenset):
        return str(sorted(map(repr, value)))
    text = repr(value.tolist() if isinstance(value, np.ndarray) else value)
    if len(text := _VARIES.sub("", text)) > 200:
        return f"{type(value).__name__} {hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"
    return text
