"""Turns a state into what `torch.load(weights_only=True)` accepts, and back into its own types.

The types are stored apart from the values, so stock detectron2 reads the values as they are.
Restoring one imports nothing, and calls no code that a checkpoint names.
"""

import builtins
import dataclasses
import enum
import inspect
import io
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig

from d2dist.compat import load_checkpoint

# None for a value that is plain throughout. Otherwise the type's name, what it needs beside the
# plain value, and the types of the items: by index, or as (the key's, the value's) by plain key.
Types = tuple[str, Any, dict] | None

_OBJECTS = {"allow_objects": True}
_MAPPINGS = {"OrderedDict": OrderedDict, "Counter": Counter}
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_FACTORIES = "int", "float", "list", "dict", "set", "str", "tuple", "bool"
_DEEPEST_NESTING = 4
_IN_EVERY_TORCH = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"


def plain(value: Any) -> Any:
    return to_plain(value)[0]


def to_plain(value: Any) -> tuple[Any, Types]:
    """An object of any other type stays as it is."""
    if isinstance(value, enum.Enum):
        return str(value), ("enum", (_name_of(type(value)), plain(value.value)), {})
    if isinstance(value, np.ndarray | np.generic):
        return _from_numpy(value)
    if isinstance(value, bytes):
        return value.decode("latin-1"), ("bytes", None, {})
    if isinstance(value, PurePath):
        return str(value), ("path", None, {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        return _from_mapping(fields, "dataclass", _name_of(type(value)))
    if isinstance(value, defaultdict):
        return _from_mapping(value, "defaultdict", _factory_name(value.default_factory))
    if isinstance(value, Mapping):
        name = type(value).__name__
        return _from_mapping(value, name if name in (*_MAPPINGS, "DictConfig") else "dict", None)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _from_sequence(value, "namedtuple", _name_of(type(value)))
    if isinstance(value, deque):
        return _from_sequence(value, "deque", value.maxlen)
    for kind in (ListConfig, *_SEQUENCES.values()):
        if isinstance(value, kind):
            return _from_sequence(value, kind.__name__, None)
    return value, None


def unloadable_in(state: Any) -> str | None:
    """What torch could not save or load again of a plain `state`, and the fix. None if nothing."""
    if isinstance(state, dict | list | tuple):
        items = [*state, *state.values()] if isinstance(state, dict) else state
        return next(filter(None, map(unloadable_in, items)), None)
    if state is None or type(state) in (bool, int, float, str, torch.Tensor, torch.nn.Parameter):
        return None
    try:
        torch.save(state, file := io.BytesIO())
        load_checkpoint(io.BytesIO(file.getvalue()))
    except Exception:
        return (
            f"a {'.'.join(_name_of(type(state)))}, which torch cannot load on a resume. Have "
            f"state_dict return only numbers, strings, tensors, arrays, dataclasses and containers."
        )
    return None


def _from_mapping(mapping: Mapping, name: str, detail: Any) -> tuple[dict, Types]:
    values, items = {}, {}
    for pair in mapping.items():
        (key, key_types), (value, types) = map(to_plain, pair)
        values[key] = value
        if key_types or types:
            items[key] = key_types, types
    values = Counter(values) if name == "Counter" else values  # as torch's MultiStepLR needs
    return values, (name, detail, items) if items or name != "dict" else None


def _from_sequence(sequence: Iterable, name: str, detail: Any) -> tuple[list | tuple, Types]:
    pairs = [to_plain(each) for each in sequence]
    items = {index: types for index, (_, types) in enumerate(pairs) if types}
    values = (tuple if isinstance(sequence, tuple | frozenset) else list)(v for v, _ in pairs)
    return values, (name, detail, items) if items or name not in ("list", "tuple") else None


def _from_numpy(value: np.ndarray | np.generic) -> tuple[Any, Types]:
    array, items = np.array(value, order="C"), {}
    if array.dtype.hasobject:
        stored, types = to_plain(array.ravel().tolist())
        items = types[2] if types else {}
    elif str(array.dtype) in _IN_EVERY_TORCH.split() and array.ndim:
        stored = torch.from_numpy(array)
    elif array.dtype.kind in "biufU" and array.dtype != np.longdouble:
        stored = array.tolist()
    else:
        stored = torch.from_numpy(array.reshape(-1).view(np.uint8))
    name = "scalar" if isinstance(value, np.generic) else "array"
    return stored, (name, (np.lib.format.dtype_to_descr(array.dtype), array.shape), items)


def _name_of(kind: Any) -> tuple[str, str]:
    return getattr(kind, "__module__", ""), getattr(kind, "__qualname__", "")


def _factory_name(factory: Any) -> tuple[str, str]:
    """Two lambdas of one method have the same name, so what they refer to is added."""
    (module, name), code = _name_of(factory), getattr(factory, "__code__", None)
    constants = [each for each in code.co_consts if not inspect.iscode(each)] if code else None
    return module, f"{name} {constants} {code.co_names} {code.co_freevars}" if code else name


def from_plain(value: Any, types: Types, owners: list) -> Any:
    """`value` in its own types. Classes are looked for where those of `owners` are defined.

    The value of a class that is no longer there stays plain.
    """
    if types is None:
        return value
    name, detail, items = types
    if isinstance(value, dict):
        pairs = ((pair, items.get(pair[0], (None, None))) for pair in value.items())
        value = {from_plain(k, a, owners): from_plain(v, b, owners) for (k, v), (a, b) in pairs}
    elif isinstance(value, list | tuple):
        value = type(value)(from_plain(v, items.get(n), owners) for n, v in enumerate(value))
    if name in ("array", "scalar"):
        array = _array(value, np.lib.format.descr_to_dtype(detail[0]), detail[1])
        return array[()] if name == "scalar" else array
    if name == "enum":
        return _instance(detail[1], name, _find_class(detail[0], owners))
    if name in ("namedtuple", "dataclass"):
        return _instance(value, name, _find_class(detail, owners))
    builders: dict[str, Any] = {
        **_MAPPINGS,
        **_SEQUENCES,
        "dict": dict,
        "path": Path,
        "bytes": lambda text: text.encode("latin-1"),
        "deque": lambda each: deque(each, detail),
        "defaultdict": lambda each: defaultdict(_find_factory(detail, owners), each),
        "DictConfig": lambda each: DictConfig(each, flags=_OBJECTS),
        "ListConfig": lambda each: ListConfig(each, flags=_OBJECTS),
    }
    return builders[name](value)


def _array(value: Any, dtype: np.dtype, shape: tuple) -> np.ndarray:
    if dtype.hasobject:
        return np.fromiter(value, dtype, len(value)).reshape(shape)
    if isinstance(value, torch.Tensor):
        return value.numpy().reshape(-1).view(dtype).reshape(shape)
    return np.array(value, dtype).reshape(shape)


def _instance(value: Any, name: str, kind: Any) -> Any:
    if name == "enum" and isinstance(kind, enum.EnumMeta):
        return kind(value)
    if name == "namedtuple" and hasattr(kind, "_fields"):
        return tuple.__new__(kind, value)
    if name == "dataclass" and isinstance(kind, type) and dataclasses.is_dataclass(kind):
        made = object.__new__(kind)
        for field, each in value.items():
            object.__setattr__(made, field, each)  # it may be frozen
        return made
    return value


def _find_class(full_name: tuple[str, str], owners: list) -> Any:
    """A config's classes are in no module with a lasting name, but its functions lead to them."""
    module, qualname = full_name
    first, *rest = qualname.split(".")
    spaces = [getattr(sys.modules.get(module), "__dict__", {})]
    spaces += [getattr(getattr(each, "state_dict", None), "__globals__", {}) for each in owners]
    found = next((each[first] for each in spaces if first in each), None)
    for name in rest:
        found = getattr(found, name, None)
    return found


def _find_factory(full_name: tuple[str, str], owners: list) -> Any:
    """A builtin type, or the factory of that name in a `defaultdict` that an owner holds."""
    module, qualname = full_name
    if module == "builtins" and qualname in _FACTORIES:
        return getattr(builtins, qualname)
    held = (each for owner in owners for each in getattr(owner, "__dict__", {}).values())
    for each in held:
        for _ in range(_DEEPEST_NESTING):
            if not (factory := isinstance(each, defaultdict) and each.default_factory):
                break
            if _factory_name(factory)[1] == qualname:
                return factory
            each = factory() if "defaultdict" in _factory_name(factory)[1] else None
    return None
