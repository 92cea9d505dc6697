"""`config_values`: a config as flat values that can be stored and compared."""

import functools
import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from d2dist import d2compat
from d2dist.config.changes import Values, hidden

_LAZY_ROOTS = ("model", "optimizer", "lr_multiplier", "dataloader", "train", "d2dist")
# What differs from one process to the next: an object's address, and the random name under which
# detectron2 loads a config file. An object that JSON cannot hold has only its `repr` to go by.
_VARIES = re.compile(r" at 0x[0-9a-f]+|detectron2\._cfg_loader\w*\.(\w[\w-]*\.py\.)?")


class _Leaf(NamedTuple):
    key: str
    value: Any
    variables: frozenset[str]  # those of the environment that went into it


def config_values(cfg: Any) -> Values:
    """Each leaf of a LazyConfig or a yacs config by its key, in JSON's types.

    A value that JSON cannot hold becomes {"object": a description}, and so does one that comes
    from `${oc.env:...}`. A list of objects becomes {"items": its length}, and each item has a key.
    """
    return {k: hidden(k, value, names) if names else value for k, value, names in _all_leaves(cfg)}


def unhidden_values(cfg: Any) -> Values:
    """`config_values` with the environment's values as they are. Never store or log these."""
    return {leaf.key: leaf.value for leaf in _all_leaves(cfg)}


def _all_leaves(cfg: Any) -> Iterator[_Leaf]:
    for root in [key for key in _LAZY_ROOTS if key in cfg] if isinstance(cfg, DictConfig) else cfg:
        yield from _leaves([cfg], root, root, frozenset())


def _leaves(parents: list, name: Any, key: str, variables: frozenset[str]) -> Iterator[_Leaf]:
    with d2compat.noting_variables() as read:
        node = _child(parents[-1], name)
    variables, path = variables | read, [*parents, node]
    if any(node is each for each in parents):  # two nodes refer to each other
        return
    if isinstance(node, Mapping):
        for each in node:
            yield from _leaves(path, each, f"{key}.{each}", variables)
    elif isinstance(node, list | tuple | ListConfig):
        items = [list(_leaves(path, n, f"{key}.{n}", variables)) for n in range(len(node))]
        leaves = [leaf for item in items for leaf in item]
        plain = [leaf.key for leaf in leaves if not isinstance(leaf.value, dict)]
        if len(leaves) == len(node) and plain == [f"{key}.{n}" for n in range(len(node))]:
            variables = variables.union(*(leaf.variables for leaf in leaves))
            yield _Leaf(key, [leaf.value for leaf in leaves], variables)
        else:
            yield _Leaf(key, {"items": len(node)}, frozenset())
            yield from leaves
    elif key.endswith("._target_") and isinstance(node, str):
        yield _Leaf(key, {"object": _VARIES.sub("", node)}, variables)
    elif node is None or type(node) in (bool, int, float, str):
        yield _Leaf(key, node, variables)
    else:
        yield _Leaf(key, {"object": _VARIES.sub("", _describe(node))}, variables)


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
