"""`config_values`: a config as flat values that can be stored and compared."""

import copy
import functools
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from d2dist import d2compat
from d2dist.config.changes import A_FILE, IN_THE_OUTPUT_DIR, Values, differences
from d2dist.config.contents import contents_at, source_of
from d2dist.config.roles import OUTPUT_DIRS, Role, role_of
from d2dist.config.secrets import concealed
from d2dist.distributed.identity import get_rank
from d2dist.user_code import digest

_LAZY_ROOTS = ("model", "optimizer", "lr_multiplier", "dataloader", "train", "d2dist")
_MOST_PATHS = 64  # a longer list counts by its text
# What differs from one process to the next: an object's address, and the random name under which
# detectron2 loads a config file. An object that JSON cannot hold has only its `repr` to go by.
_VARIES = re.compile(r" at 0x[0-9a-f]+|detectron2\._cfg_loader\w*\.(\w[\w-]*\.py\.)?")


class _Leaf(NamedTuple):
    key: str
    value: Any
    variables: frozenset[str]  # those of the environment that went into it
    is_interpolated: bool = False


def config_values(cfg: Any) -> Values:
    """Each leaf of a LazyConfig or a yacs config by its key, in JSON's types.

    A path that leads to data, an object and a value from `${oc.env:...}` each become a dict, which
    holds a digest. A list of objects becomes {"items": its length}, and each item has a key.
    """
    leaves = list(_all_leaves(cfg))
    folder = next((str(leaf.value) for leaf in leaves if leaf.key in OUTPUT_DIRS), "")
    return {leaf.key: _stored(leaf, folder) for leaf in leaves}


def keys_following(cfg: DictConfig, key: str, *, exactly: bool = False) -> list[str]:
    """The numeric `key`, and the keys that refer to it, or `exactly` those that equal it."""
    other, probe = copy.deepcopy(cfg), 2**31 - 99
    OmegaConf.update(other, key, probe)
    changes = differences(config_values(cfg), config_values(other))
    return [change.key for change in changes if change.new == probe or not exactly]


def unhidden_values(cfg: Any) -> Values:
    """`config_values` with the environment's values as they are. Never store or log these."""
    return {leaf.key: leaf.value for leaf in _all_leaves(cfg)}


def _stored(leaf: _Leaf, folder: str) -> Any:
    key, value = leaf.key, leaf.value
    if key not in OUTPUT_DIRS and (contents := _place_in(folder, leaf) or _contents_of(leaf)):
        value = {"path": value, "contents": contents}
    if leaf.variables:
        names = ", ".join(f"${{oc.env:{name}}}" for name in sorted(leaf.variables))
        return {"object": names, **concealed(key, value)}
    return value


def _place_in(folder: str, leaf: _Leaf) -> str | None:
    """Where a path lies in the run's folder. A bare word that equals its name need be no path."""
    if not (folder and isinstance(leaf.value, str)):
        return None
    is_a_path = "/" in leaf.value or leaf.is_interpolated or role_of(leaf.key) is Role.LOCATION
    path, folder = os.path.abspath(leaf.value), os.path.abspath(folder)
    holds_the_project = Path.cwd().is_relative_to(folder)  # and so every relative path
    if is_a_path and Path(path).is_relative_to(folder) and not holds_the_project:
        return IN_THE_OUTPUT_DIR + path.removeprefix(folder)
    return None


def _contents_of(leaf: _Leaf) -> str | None:
    """Only the main rank reads them, since only its values are compared."""
    if get_rank() > 0 or not role_of(leaf.key).decides_a_result:
        return None
    if not isinstance(leaf.value, list):
        found_at = contents_at(leaf.value) if isinstance(leaf.value, str) else None
        # A hook may write to its file, which then counts as a directory does.
        return (
            found_at.removeprefix(A_FILE) if found_at and "train.hooks." in leaf.key else found_at
        )
    items = leaf.value if len(leaf.value) <= _MOST_PATHS else []
    found = [isinstance(item, str) and contents_at(item) for item in items]
    if not (found and all(found)):
        return None
    return A_FILE * all(A_FILE in str(each) for each in found) + digest(str(found).encode())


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
        is_lazy = OmegaConf.is_config(parents[-1])
        yield _Leaf(key, node, variables, is_lazy and OmegaConf.is_interpolation(parents[-1], name))
    else:
        source = {"source": found} if (found := source_of(node)) else {}
        yield _Leaf(key, {"object": _VARIES.sub("", _describe(node)), **source}, variables)


def _child(node: Any, key: Any) -> Any:
    try:
        return node[key]
    except OmegaConfBaseException:  # a value that a script fills in later, or that nothing uses
        return OmegaConf.to_container(node, resolve=False)[key]  # type: ignore[index]


def _describe(value: Any) -> str:
    if isinstance(value, functools.partial):
        return f"partial({_describe(value.func)}, {value.args}, {value.keywords})"
    if hasattr(value, "__qualname__"):
        module = getattr(value, "__module__", "")  # a spawned rank's script has another name
        return f"{'__main__' if module == '__mp_main__' else module}.{value.__qualname__}"
    if isinstance(value, set | frozenset):
        return str(sorted(map(repr, value)))
    text = repr(value.tolist() if isinstance(value, np.ndarray) else value)
    if len(text := _VARIES.sub("", text)) > 200:
        return f"{type(value).__name__} {hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"
    return text
