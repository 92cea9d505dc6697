"""Mappers in the styles that people really use, at a tenth of their size."""

import copy
import random

import detectron2.data.transforms as T
import numpy as np
import torch
from detectron2.data import DatasetMapper
from detectron2.data.detection_utils import read_image

from d2dist import DryRun
from tests.conftest import needs_module


def resize(*edges):
    return T.ResizeShortestEdge(edges or (48, 56, 64, 72, 80), 133, "choice")


def stock(*augmentations):
    return DatasetMapper(True, augmentations=list(augmentations), image_format="BGR")


def lsj(pad):
    return [T.RandomFlip(), T.ResizeScale(0.3, 2, 102, 102), T.FixedSizeCrop((102, 102), pad=pad)]


def crop():
    return [resize(40, 50, 60), T.RandomCrop("absolute_range", (38, 60))]


class Tint(T.Transform):
    """Like ColorAugSSDTransform, it draws from Python's generator while it is applied."""

    def apply_image(self, image):
        return (image * random.uniform(0.5, 1)).astype(np.uint8)

    def apply_coords(self, coords):
        return coords


class HalfOrWhole(T.Augmentation):
    def get_transform(self, image):
        divisor = random.choice([1, 2]) * int(torch.randint(1, 3, ()))
        return T.CropTransform(0, 0, -(-image.shape[1] // divisor), image.shape[0])


class Custom:
    """Not a DatasetMapper. `choose` picks the augmentations from the attributes."""

    def __init__(self, choose, **attributes):
        self.choose = choose
        vars(self).update(attributes)

    def __call__(self, record):
        image, _ = T.apply_transform_gens(self.choose(self), read_image(record["file_name"], "RGB"))
        return {**copy.deepcopy(record), "image": torch.tensor(image.transpose(2, 0, 1).copy())}


class Stating(Custom):
    def __init__(self):
        self.by_name = {"small": [resize(30, 40)], "large": [resize(70, 90)]}
        self.dry = {name: DryRun(each) for name, each in self.by_name.items()}
        self.choose = lambda m: m.by_name[random.choice(["small", "large"])]

    def output_shape(self, height, width):
        return self.dry[random.choice(["small", "large"])](height, width)


def rotation():
    needs_module("cv2")
    return stock(
        T.RandomApply(T.RandomRotation([-30, 30])), resize(), T.RandomRotation([0, 90], False)
    )


MAPPERS = {
    "coco": lambda: stock(resize(), T.RandomFlip()),
    "range": lambda: stock(T.RandomFlip(), T.ResizeShortestEdge((48, 80), 133)),
    "crop first": lambda: stock(
        T.RandomCrop("relative_range", (0.5, 0.5)), resize(), T.RandomFlip()
    ),
    "lsj": lambda: stock(*lsj(pad=True)),
    "vitdet": lambda: stock(*lsj(pad=False)),
    "rotation": rotation,
    "extent": lambda: stock(
        T.RandomExtent((0.7, 1.3), (0.2, 0.2)), T.RandomApply(T.Resize((40, 70)))
    ),
    "nested": lambda: stock(T.RandomApply(T.AugmentationList([T.RandomFlip(), *crop()])), resize()),
    "colour first": lambda: stock(
        T.RandomContrast(0.8, 1.2), T.RandomSaturation(0.8, 1.2), T.RandomLighting(1), resize()
    ),
    "own classes": lambda: stock(Tint(), HalfOrWhole(), resize()),
    "detrex": lambda: Custom(
        lambda m: m.plain if np.random.rand() > 0.5 else m.with_crop,
        plain=[T.RandomFlip(), resize()],
        with_crop=[T.RandomFlip(), *crop(), resize()],
    ),
    "detr": lambda: Custom(
        lambda m: m.gens if np.random.rand() > 0.5 else m.gens[:-1] + m.crop_gen + m.gens[-1:],
        crop_gen=crop(),
        gens=[T.RandomFlip(), resize()],
    ),
    "mask2former": lambda: Custom(lambda m: m.tfm_gens, tfm_gens=[*crop(), Tint(), T.RandomFlip()]),
    "stating": Stating,
}


class Zoom(T.Augmentation):
    def __init__(self):
        own = random.Random(7)
        self.factor = lambda: own.uniform(0.5, 1.5)

    def get_transform(self, image):
        height, width = image.shape[:2]
        return T.ResizeTransform(height, width, int(height * self.factor()), width)
