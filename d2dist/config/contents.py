"""Digests of what a config's values stand for: the data at a path, and a function's source."""

import ast
import contextlib
import functools
import hashlib
import inspect
import json
import linecache
import math
import os
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import torch

from d2dist import d2compat
from d2dist.config.changes import A_FILE
from d2dist.user_code import digest, is_the_users

_BLOCK_BYTES, _BLOCKS = 2**16, 256  # larger data counts by its size and an even sample
_MOST_OBJECTS = 200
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
            for start in range(0, size, max(_BLOCK_BYTES, size // blocks)):
                hashed.update(os.pread(file.fileno(), _BLOCK_BYTES, start))
    return hashed.hexdigest()[:16]


def source_of(value: Any) -> str | None:
    """A digest of what the name or the `repr` of an object leaves out, or None if nothing."""
    held = _held_by(value, {})
    return None if isinstance(held, str) else digest(repr(held).encode())


def _held_by(value: Any, seen: dict[int, Any]) -> Any:
    """`value` in plain types, or its name if no more can be said of it."""
    if isinstance(value, str):  # a directory may be each attempt's own, and be written to
        is_a_directory = "/" in value and os.path.isdir(value)
        return "a directory" if is_a_directory else contents_at(value) or value
    if value is None or isinstance(value, int | float):
        return repr(value)
    if id(value) in seen or len(seen) > _MOST_OBJECTS or (parts := _parts_of(value)) is None:
        return str(getattr(value, "__qualname__", type(value).__qualname__))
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
        methods = list(filter(inspect.isfunction, map(inspect.unwrap, vars(value).values())))
        constants = {k: v for k, v in vars(value).items() if "__" not in k and not callable(v)}
        texts = [_text_of(method.__code__) for method in methods]
        is_own = any(map(d2compat.is_defined_in_a_config, methods))
        return [texts, constants, value.__bases__] if is_own else None
    has_no_repr = type(value).__repr__ is object.__repr__
    return [type(value), vars(value)] if has_no_repr and hasattr(value, "__dict__") else None


def _variables_of(function: Any) -> list:
    """The defaults of a function, and the variables around it that it refers to."""
    with contextlib.suppress(ValueError):  # one of them has no value yet
        around = inspect.getclosurevars(function)
        variables = sorted({**around.globals, **around.nonlocals}.items())
        return [function.__defaults__, function.__kwdefaults__, variables]
    return []


@functools.cache
def _functions_in(text: str) -> list:
    with contextlib.suppress(SyntaxError):  # the file is being edited
        return [node for node in ast.walk(ast.parse(text)) if isinstance(node, _FUNCTIONS)]
    return []


def _text_of(code: CodeType) -> list:
    """A function's source without its comments and its layout."""
    texts = [
        ast.unparse(node)
        for node in _functions_in("".join(linecache.getlines(code.co_filename)))
        if [*getattr(node, "decorator_list", []), node][0].lineno == code.co_firstlineno
    ]
    constants = [repr(each) for each in code.co_consts if not inspect.iscode(each)]
    return texts if len(texts) == 1 else [*texts, *constants, *code.co_names]  # lambdas in one line
