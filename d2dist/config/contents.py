"""Digests of what a config's values stand for: the data at a path, and a function's source."""

import ast
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import json
import linecache
import math
import os
from pathlib import Path, PurePath
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from d2dist import d2compat
from d2dist.config.changes import A_FILE
from d2dist.user_code import digest, is_the_users

_BLOCK_BYTES, _BLOCKS = 2**16, 256  # larger data counts by its size and an even sample
_MOST_OBJECTS = 200
_SHOWN_BY_REPR = np.generic, PurePath, enum.Enum, torch.nn.Module, torch.dtype
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda


def contents_at(path: str) -> str | None:
    """A digest of the file or the directory at `path`, or None if there is nothing to read."""
    with contextlib.suppress(OSError, ValueError):
        path = os.path.expanduser(path)
        if os.path.isfile(path):
            return A_FILE + _sample(Path(path).absolute(), _BLOCKS, os.stat(path).st_mtime_ns)
        if os.path.isdir(path) and "/" in path:  # a model's name may be that of a run's folder
            return _sample(Path(path).absolute(), _BLOCKS, os.stat(path).st_mtime_ns)
    return None


@functools.lru_cache(1024)
def _sample(path: Path, blocks: int, _modified: int) -> str:
    hashed = hashlib.sha256()
    if path.is_dir():
        names = sorted(name for name in os.listdir(path) if not name.startswith("."))
        hashed.update(os.fsencode("/".join(names)))
        chosen = names[:: math.ceil(len(names) / blocks) or 1]
        for name in chosen:
            with contextlib.suppress(OSError):
                modified = (path / name).stat().st_mtime_ns
                hashed.update(_sample(path / name, blocks // len(chosen), modified).encode())
    elif path.is_file():
        with path.open("rb") as file:
            hashed.update(str(size := os.fstat(file.fileno()).st_size).encode())
            starts = range(0, size, max(_BLOCK_BYTES, size // blocks))
            for start in [
                *starts,
                max(0, size - _BLOCK_BYTES),
            ]:  # an archive ends with its checksums
                hashed.update(os.pread(file.fileno(), _BLOCK_BYTES, start))
    return hashed.hexdigest()[:16]


def source_of(value: Any) -> str | None:
    """A digest of what the name or the `repr` of an object leaves out, or None if nothing."""
    held = _held_by(value, {})
    return None if isinstance(held, str) else digest(repr(held).encode())


def _held_by(value: Any, seen: dict[int, Any]) -> Any:
    """`value` in plain types, or its name if no more can be said of it."""
    if isinstance(value, str):
        return contents_at(value) if os.path.isfile(value) else value
    if value is None or isinstance(value, int | float):
        return repr(value)
    if id(value) in seen or len(seen) > _MOST_OBJECTS or (parts := _parts_of(value)) is None:
        name = getattr(value, "__qualname__", None) or type(value).__qualname__
        return repr(value) if isinstance(value, _SHOWN_BY_REPR) else str(name)
    seen[id(value)] = value
    if len(parts) > _MOST_OBJECTS:  # such as a dataset, whose files are not to be read
        return [json.dumps(parts, default=lambda _: None, skipkeys=True)]
    return [_held_by(part, seen) for part in parts]


def _parts_of(value: Any) -> list | None:
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.flatten().tolist()
    if isinstance(value, list | tuple | dict):
        return list(value.items() if isinstance(value, dict) else value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value) and not inspect.isclass(value.__self__):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        is_own = d2compat.is_defined_in_a_config(value) or is_the_users(value.__code__.co_filename)
        is_nameless = "<" in value.__qualname__
        return [*_text_of(value.__code__), _variables_of(value)] if is_own or is_nameless else None
    if inspect.isclass(value):
        members = [getattr(member, "fget", member) for member in vars(value).values()]
        methods = list(filter(inspect.isfunction, map(inspect.unwrap, members)))
        if not any(map(d2compat.is_defined_in_a_config, methods)):
            return None
        constants = {k: v for k, v in vars(value).items() if "__" not in k and not callable(v)}
        # Other variables, such as the number of ranks or a folder, are seldom its settings.
        read = [v for method in methods for v in _globals_of(method) if isinstance(v, float | bool)]
        return [[_text_of(each.__code__) for each in methods], read, constants, value.__bases__]
    is_a_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace)
    is_known_by_fields = is_a_record or type(value).__repr__ is object.__repr__
    return [type(value), vars(value)] if is_known_by_fields and hasattr(value, "__dict__") else None


def _variables_of(function: Any) -> list:
    """The defaults of a function, and the variables around it that it refers to."""
    cells = []
    with contextlib.suppress(ValueError):  # one of them has no value yet
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__defaults__, function.__kwdefaults__, cells, _globals_of(function)]


def _globals_of(function: Any) -> list:
    nodes = [node for own in _nodes_of(function.__code__) for node in ast.walk(own)]
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    names -= {node.arg for node in nodes if isinstance(node, ast.arg)}
    names -= {*function.__code__.co_varnames}
    return [function.__globals__[name] for name in sorted(names & function.__globals__.keys())]


@functools.cache
def _functions_in(text: str) -> list:
    with contextlib.suppress(SyntaxError):  # the file is being edited
        return [node for node in ast.walk(ast.parse(text)) if isinstance(node, _FUNCTIONS)]
    return []


def _nodes_of(code: CodeType) -> list:
    """The definitions that start in the line where `code` does."""
    return [
        node
        for node in _functions_in("".join(linecache.getlines(code.co_filename)))
        if [*getattr(node, "decorator_list", []), node][0].lineno == code.co_firstlineno
    ]


def _text_of(code: CodeType) -> list:
    """A function's source without its comments and its layout."""
    texts = list(map(ast.unparse, _nodes_of(code)))
    if len(texts) == 1:
        return texts
    constants = [repr(constant) for constant in code.co_consts if not inspect.iscode(constant)]
    return [*texts, *constants, *code.co_names, code.co_code.hex()]  # lambdas that share a line
