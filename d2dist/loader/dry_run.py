"""Runs augmentations for their random draws and their output shape, with no pixels."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.data import transforms as T
from omegaconf import ListConfig, OmegaConf

from d2dist import rng
from d2dist.forking import ForkFailed, in_a_fork

Shape = tuple[int, int]

_PIXEL = np.full(1, 128, np.uint8)
_PROBE_SHAPES = [(37, 53), (640, 427), (211, 1601), (1601, 211)] * 4
_THUMBNAIL = (8, 8)
PROBE_TIMEOUT_S = 300

_SHAPE_KEEPERS = (
    T.RandomFlip,
    T.RandomBrightness,
    T.RandomContrast,
    T.RandomLighting,
    T.RandomSaturation,
)


def _cropped(crop: Any, height: int, width: int) -> Shape:
    rows, columns = range(height), range(width)
    return len(rows[crop.y0 : crop.y0 + crop.h]), len(columns[crop.x0 : crop.x0 + crop.w])


# Keyed by exact class, since a subclass may do something else. Other transforms are really run.
_SHAPE_AFTER: dict[type, Callable[[Any, int, int], Shape]] = {
    T.NoOpTransform: lambda _, h, w: (h, w),
    T.HFlipTransform: lambda _, h, w: (h, w),
    T.VFlipTransform: lambda _, h, w: (h, w),
    T.BlendTransform: lambda _, h, w: (h, w),
    T.ResizeTransform: lambda t, h, w: (t.new_h, t.new_w),
    T.ScaleTransform: lambda t, h, w: (t.new_h, t.new_w),
    T.ExtentTransform: lambda t, h, w: t.output_size,
    T.RotationTransform: lambda t, h, w: (t.bound_h, t.bound_w) if t.angle % 360 else (h, w),
    T.PadTransform: lambda t, h, w: (h + t.y0 + t.y1, w + t.x0 + t.x1),
    T.CropTransform: _cropped,
}


class _ShapeOnlyInput(T.AugInput):
    """An image of which only the shape is known. Its boxes and segmentation are None."""

    boxes = sem_seg = None

    def __init__(self, height: int, width: int) -> None:
        self.shape = (height, width)

    @property
    def image(self) -> np.ndarray:
        return np.ndarray((*self.shape, 3), np.uint8, _PIXEL, strides=(0, 0, 0))

    def transform(self, transform: T.Transform) -> None:
        if rule := _SHAPE_AFTER.get(type(transform)):
            self.shape = rule(transform, *self.shape)
        elif type(transform) is T.TransformList:
            for each in transform.transforms:
                self.transform(each)
        else:
            self.shape = transform.apply_image(self.image.copy()).shape[:2]


class DryRun:
    """A list of augmentations as a function from (height, width) to the shape that they give.

    It takes the same random draws as the real augmentations, up to the last that changes a shape.

    Attributes:
        numpy_only: whether it runs only detectron2's augmentations, which draw from `np.random`.
    """

    def __init__(self, augmentations: Iterable[Any]) -> None:
        self._steps = [each for each in lightened(augmentations) if not each.is_idle]
        while self._steps and self._steps[-1].keeps_shape:
            self._steps.pop()
        self.numpy_only = all(step.numpy_only for step in self._steps)

    def __call__(self, height: int, width: int) -> Shape:
        aug_input = _ShapeOnlyInput(height, width)
        for step in self._steps:
            step(aug_input)
        return aug_input.shape


@dataclass(eq=False, repr=False)
class _Step(T.Augmentation):
    """One augmentation, made cheap. One that keeps the shape runs on a thumbnail, for its draws."""

    inner: Any
    keeps_shape: bool
    numpy_only: bool
    is_idle: bool = False  # it keeps the shape and takes no draws, so it need not run at all

    def __call__(self, aug_input: _ShapeOnlyInput) -> T.Transform:
        if self.is_idle:
            return T.NoOpTransform()
        return self.inner(_ShapeOnlyInput(*_THUMBNAIL) if self.keeps_shape else aug_input)


def lightened(augmentations: Iterable[Any]) -> list[_Step]:
    """Cheap copies of `augmentations`, probed once here, to be joined into any `DryRun`s."""
    return [_lighten(each) for each in T.AugmentationList(augmentations).augs]


def with_every_branch(augmentations: Iterable[_Step]) -> Iterator["DryRun"]:
    """A `DryRun` for each augmentation that is not detectron2's, however seldom it is applied."""
    for step in augmentations:
        if type(step.inner) is T.AugmentationList:
            yield from with_every_branch(step.inner.augs)
        elif type(step.inner) is T.RandomApply:
            yield from with_every_branch([step.inner.aug])
        elif not step.numpy_only:
            yield DryRun([step])


def _lighten(original: Any) -> _Step:
    if isinstance(original, _Step):
        return original
    twin = copy.copy(original)
    kind = type(twin)
    if kind is T.AugmentationList:
        parts = twin.augs = [_lighten(each) for each in twin.augs]
    elif kind is T.RandomApply:
        twin.aug = _lighten(twin.aug)
        parts = [twin.aug]
    else:
        for name, value in vars(original).items():
            if isinstance(value, ListConfig):  # reading a ListConfig takes longer than all the rest
                setattr(twin, name, OmegaConf.to_container(value, resolve=True))
        if kind.__module__ == T.RandomFlip.__module__:
            return _Step(twin, kind in _SHAPE_KEEPERS, numpy_only=True)
        try:
            recolours, draws = in_a_fork(lambda: _probe(twin), PROBE_TIMEOUT_S)
        except ForkFailed:  # the augmentation needs more than a shape, or a larger image
            recolours, draws = False, True
        return _Step(twin, recolours, numpy_only=False, is_idle=recolours and not draws)
    return _Step(twin, all(p.keeps_shape for p in parts), all(p.numpy_only for p in parts))


def _probe(augmentation: Any) -> tuple[bool, bool]:
    """Whether `augmentation` acts but moves no pixel, and whether it uses a global generator."""
    acted = draws = False
    for seed, (height, width) in enumerate(_PROBE_SHAPES):
        rng.seed_all(seed)
        with rng.preserved():
            first_draws = rng.one_draw_each()
        aug_input = _ShapeOnlyInput(height, width)
        corners = np.array([[0.0, 0.0], [width, height]])
        transform = augmentation(aug_input)
        augmentation(_ShapeOnlyInput(*_THUMBNAIL))
        moved = not np.array_equal(transform.apply_coords(corners.copy()), corners)
        if moved or aug_input.shape != (height, width):
            return False, True
        acted |= not isinstance(transform, T.NoOpTransform)
        draws |= rng.one_draw_each() != first_draws
    return acted, draws
