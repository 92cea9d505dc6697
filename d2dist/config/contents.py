"""Digests of what a config's values stand for: the data at a path, and a function's source."""

import ast
import contextlib
import functools
import hashlib
import inspect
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
_DEEPEST = 8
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
    held = _held_by(value, ())
    return None if isinstance(held, str) else digest(repr(held).encode())


def _held_by(value: Any, outer: tuple) -> Any:
    """`value` in plain types. It is a text if only a name can be given."""
    name = getattr(value, "__qualname__", type(value).__qualname__)
    if len(outer) > _DEEPEST or any(value is each for each in outer):
        return str(name)
    held_by = functools.partial(_held_by, outer=(*outer, value))
    if isinstance(value, str):  # a directory may be each attempt's own, and be written to
        return (
            "a directory" if "/" in value and os.path.isdir(value) else contents_at(value) or value
        )
    if value is None or isinstance(value, int | float):
        return repr(value)
    if isinstance(value, np.ndarray | torch.Tensor):
        return [value.tolist()]
    if isinstance(value, list | tuple | dict):
        return list(map(held_by, value.items() if isinstance(value, dict) else value))
    if isinstance(value, set | frozenset):
        return sorted(map(held_by, value), key=repr)
    if isinstance(value, functools.partial):
        return held_by([value.func, value.args, value.keywords])
    if inspect.ismethod(value) and not inspect.isclass(value.__self__):
        return held_by([value.__func__, value.__self__])
    if inspect.isfunction(value) and ("<" in name or _is_the_users(value)):
        return [_text_of(value.__code__), held_by(_variables_of(value))]
    if inspect.isclass(value) and d2compat.is_defined_in_a_config(value):
        members = {key: member for key, member in vars(value).items() if "__" not in key}
        unwrapped = [inspect.unwrap(member) for member in vars(value).values()]
        methods = [member.__code__ for member in unwrapped if inspect.isfunction(member)]
        constants = {key: member for key, member in members.items() if not callable(member)}
        return [list(map(_text_of, methods)), held_by(constants), held_by(value.__bases__)]
    if type(value).__repr__ is object.__repr__ and hasattr(value, "__dict__"):
        return held_by([type(value), vars(value)])
    return str(name)


def _is_the_users(function: Any) -> bool:
    return d2compat.is_defined_in_a_config(function) or is_the_users(function.__code__.co_filename)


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
