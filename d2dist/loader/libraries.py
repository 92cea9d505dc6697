"""Supports albumentations and torchvision transforms in a mapper, without importing either."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from detectron2.data import transforms as T
from omegaconf import ListConfig

from d2dist.batching.shuffle import derive

_DEEPEST, _LONGEST = 8, 200  # limits on the search, since a mapper may hold a whole dataset


class OwnGenerators:
    """The albumentations objects that `holders` hold, each of which has generators of its own.

    Each gets its own seed, so leaving a colour transform out changes no other's draws. Before
    1.4.19 they draw from the global generators, as torchvision does, and need none of this.
    """

    def __init__(self, *holders: Any) -> None:
        is_loaded = "albumentations" in sys.modules
        held = _reachable(holders, set(), 0) if is_loaded else ()
        self._found = [each for each in held if _is_albumentations(each, "set_random_seed")]

    def seed(self, seed: int) -> None:
        for number, each in enumerate(self._found):  # a parent, which seeds its children, is first
            each.set_random_seed(derive(seed, "albumentations", number))

    def skip_pixel_work(self) -> None:
        """Turn off the transforms that only change pixels, in a copy that is run for its shapes."""
        for each in self._found:
            if isinstance(each, sys.modules["albumentations"].ImageOnlyTransform):
                each.p = 0


def as_augmentations(value: Any) -> list[T.Augmentation]:
    """An albumentations or torchvision pipeline as augmentations for a dry run, or else []."""
    if _is_albumentations(value, "transforms"):
        return [_Reshaping(_albumentations_shape, value)]
    if not type(value).__module__.startswith("torchvision.transforms") or not callable(value):
        return []
    if type(value).__name__ == "Compose":
        return [each for part in value.transforms for each in as_augmentations(part)]
    needs_boxes = type(value).__name__.startswith("Sanitize")  # and changes no image
    return [] if needs_boxes else [_Reshaping(_torchvision_shape, value)]


class _Reshaping(T.Augmentation):
    def __init__(self, shape_after: Callable, pipeline: Any) -> None:
        self.shape_after, self.pipeline = shape_after, pipeline

    def get_transform(self, image: np.ndarray) -> T.Transform:
        shape = tuple(self.shape_after(self.pipeline, image))
        if shape == image.shape[:2]:
            return T.BlendTransform(0, 0, 1)  # it may have recoloured
        return T.ResizeTransform(*image.shape[:2], *shape)


def _albumentations_shape(pipeline: Any, image: np.ndarray) -> Any:
    processors = getattr(pipeline, "processors", {})
    labels = [name for each in processors.values() for name in each.params.label_fields or ()]
    nothing: dict[str, list] = {name: [] for name in (*processors, *labels)}
    return pipeline(image=np.zeros(image.shape, np.uint8), **nothing)["image"].shape[:2]


def _torchvision_shape(transform: Any, image: np.ndarray) -> Any:
    device = "cpu" if image.size < 1000 else "meta"  # on meta, recolouring is slow, resizing free
    return transform(torch.zeros(3, *image.shape[:2], device=device)).shape[-2:]


def _is_albumentations(value: Any, attribute: str) -> bool:
    is_theirs = any(kind.__module__.startswith("albumentations.") for kind in type(value).__mro__)
    return is_theirs and hasattr(value, attribute)


def _reachable(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """`value` and all that it holds in attributes, closures or globals, recursively.

    docs/batching.md promises that every albumentations object that a mapper holds is seeded for
    each draw, with no change to the user's config. Only a search finds them all: albumentations
    keeps no registry of its objects, and does not draw from the global generators.
    """
    if id(value) in seen or depth > _DEEPEST or inspect.ismodule(value) or inspect.isclass(value):
        return
    seen.add(id(value))
    yield value
    for part in _parts(value)[:_LONGEST]:
        yield from _reachable(part, seen, depth + (not _is_albumentations(value, "transforms")))


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values()) if len(value) <= _LONGEST else []
    if isinstance(value, list | tuple | ListConfig):
        return list(value) if len(value) <= _LONGEST else []
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value):
        return _used_by(value)
    attributes = getattr(value, "__dict__", None)
    own = list(attributes.values()) if isinstance(attributes, Mapping) else []
    of_class = [vars(kind).values() for kind in type(value).__mro__ if _is_users(kind)]
    return [*own, *(each for values in of_class for each in values)]


def _used_by(function: Any) -> list[Any]:
    if not _is_users(function):
        return []
    try:
        names = inspect.getclosurevars(function)
    except ValueError:  # a cell that is not filled yet
        return []
    return [*names.nonlocals.values(), *names.globals.values(), *(function.__defaults__ or ())]


def _is_users(definition: Any) -> bool:
    """Whether the user wrote `definition`. A config counts, though detectron2 names its module."""
    module = str(definition.__module__)
    libraries = {*sys.stdlib_module_names, "albumentations", "detectron2", "fvcore", "numpy"}
    libraries |= {"omegaconf", "torch", "torchvision"}
    return module.partition(".")[0] not in libraries or "._cfg_loader" in module
