"""The real albumentations and torchvision, wrapped as detectron2's users wrap them."""

import pickle

import detectron2.data.transforms as T
import numpy as np
import pytest
import torch
from detectron2.data.detection_utils import read_image

from d2dist import build_train_loader
from tests.conftest import needs_module
from tests.loader.batches import contents, joined, shapes, take
from tests.loader.mappers import resize, stock


def pipeline(seed=None, **options):
    A = needs_module("albumentations")
    parts = [A.GaussNoise(p=0.5), A.OneOf([A.RandomScale(0.5), A.Transpose()], p=1)]
    return A.Compose([*parts, A.HorizontalFlip()], seed=seed, **options)


class Wrapper(T.Augmentation):
    def __init__(self, inner):
        self.inner = inner

    def get_transform(self, image):
        return Applied(self.inner(image=np.ascontiguousarray(image))["image"], image.shape)


class Applied(T.Transform):
    def __init__(self, image, former):
        self.image, self.scale = image, np.divide(image.shape, former)[1::-1]

    def apply_image(self, _):
        return self.image

    def apply_coords(self, coords):
        return coords * self.scale


def sample(record, image):
    return {**record, "image": torch.tensor(image.transpose(2, 0, 1).copy())}


class WithBoxes:
    def __init__(self):
        self.transform = pipeline(bbox_params={"format": "coco", "label_fields": ["classes"]})

    def __call__(self, record):
        image = read_image(record["file_name"], "RGB")
        done = self.transform(image=image, bboxes=[[1, 1, 9, 9]], classes=[0])
        return sample(record, done["image"])


def in_a_closure():
    transform = pipeline()
    return lambda record: sample(record, transform(image=read_image(record["file_name"]))["image"])


class Torchvision:
    def __init__(self):
        v2 = pytest.importorskip("torchvision.transforms.v2")
        resizing = v2.RandomShortestSize([40, 50, 60], 100, antialias=True)
        parts = [v2.RandomPhotometricDistort(), v2.RandomHorizontalFlip(), resizing]
        self.transforms = v2.Compose(parts)

    def __call__(self, record):
        done = sample(record, read_image(record["file_name"], "RGB"))
        return {**done, "image": self.transforms(done["image"])}


MAPPERS = {
    "an Augmentation": lambda: stock(Wrapper(pipeline(seed=7)), resize()),
    "in a mapper": WithBoxes,
    "in a closure": in_a_closure,
    "torchvision": Torchvision,
}


@pytest.mark.parametrize("name", MAPPERS)
def test_any_rank_worker_or_start_gives_the_same_images(dicts, name):
    def steps(count, **options):
        return contents(dicts[:6], count, mapper=MAPPERS[name](), window_steps=1, **options)

    whole = joined([steps(8)])
    assert len({checksum for batch in whole for _, checksum in batch}) > 24  # of 6 files
    halves = [steps(3, start_step=5, rank=rank, world_size=2, num_workers=2) for rank in (0, 1)]
    assert joined(halves) == whole[5:]


@pytest.mark.parametrize("name", [name for name in MAPPERS if name != "in a closure"])
def test_their_shapes_are_planned_and_their_generators_untouched(dicts, name, caplog):
    before = pickle.dumps(mapper := MAPPERS[name]())
    loader = build_train_loader(dicts, mapper=mapper, total_batch_size=4, num_workers=2)
    planned = [batch.sort_keys[0].tolist() for batch in take(loader.plan(), 10)]
    assert shapes(take(loader, 10)).tolist() == planned
    assert (caplog.messages, pickle.dumps(mapper)) == ([], before)
