"""`d2dist predict` finds every image, and writes every kind of output."""

import errno
import json
import os
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances, RotatedBoxes
from PIL import Image
from pycocotools import mask as masks

from d2dist.cli import predict as command
from d2dist.errors import ConfigError
from d2dist.evaluation import prediction
from d2dist.evaluation.image_files import find_images
from tests.conftest import needs_module
from tests.support import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # in detectron2

CLASSES = {"things": ["cat", "dog"], "stuff": ["sky", "road"], "ids": [4, 9]}
HALVES = torch.arange(2).repeat_interleave(128).view(16, 16)


class Model(torch.nn.Module):
    def __init__(self, output_for):
        super().__init__()
        self.output_for = output_for

    def forward(self, batch):
        return [self.output_for(record) for record in batch]


def dog(**fields):
    return Instances(
        (16, 16), scores=torch.tensor([0.75]), pred_classes=torch.tensor([1]), **fields
    )


def box():
    return Boxes(torch.tensor([[2.0, 3, 8, 12]]))


def make_images(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16)).save(name)


def predict(output_for, workers=0, draws=False):
    (out := Path("out").absolute()).mkdir(exist_ok=True)
    predictor = prediction.Predictor(Model(output_for), dict, workers, CLASSES, None, out, draws)
    return predictor.run(find_images(["photos"], []))


def written(name):
    return json.loads(Path(f"out/{name}.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_images("photos/a.jpg")


OUTPUTS = {
    "boxes": {"instances": dog(pred_boxes=box(), pred_keypoints=torch.full((1, 2, 3), 4.5))},
    "rotated": {"instances": dog(pred_boxes=RotatedBoxes(torch.tensor([[8.0, 7, 6, 4, 30]])))},
    "masks": {"instances": dog(pred_masks=HALVES[None].bool())},
    "proposals": {
        "proposals": Instances((16, 16), proposal_boxes=box(), objectness_logits=torch.zeros(1))
    },
    "semantic": {"sem_seg": torch.nn.functional.one_hot(HALVES * 299).permute(2, 0, 1).float()},
    "panoptic": {"panoptic_seg": (HALVES * 300, [{"id": 300, "category_id": 1, "isthing": True}])},
    "panoptic without a list": {"panoptic_seg": (HALVES * 1001 - 1, None)},
}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("boxes", {"bbox": [2, 3, 6, 9], "keypoints": [4, 4, 4.5] * 2, "category_id": 9}),
        ("rotated", {"bbox": [8, 7, 6, 4, 30], "category": "dog", "file_name": "photos/a.jpg"}),
        ("masks", {"bbox": [0, 8, 16, 8], "score": 0.75}),
        ("proposals", {"bbox": [2, 3, 6, 9], "score": 0.5, "category": "proposal"}),
    ],
)
def test_detections_are_coco_results(kind, expected):
    assert predict(lambda _: OUTPUTS[kind]) == ({"predictions": 1}, [])
    (result,) = written("predictions")
    assert {key: result[key] for key in expected} == expected
    assert kind != "masks" or masks.area(result["segmentation"]) == 128


@pytest.mark.parametrize(
    ("kind", "pixel", "segment"),
    [
        ("semantic", 299, {"id": 299, "category": "299"}),
        ("panoptic", [44, 1, 0], {"id": 300, "category": "dog", "isthing": True}),
        ("panoptic without a list", [233, 3, 0], {"id": 1001}),
    ],
)
def test_a_map_is_a_png_file_with_an_entry(kind, pixel, segment):
    predict(lambda _: OUTPUTS[kind])
    (entry,) = written(*OUTPUTS[kind])
    pixels = np.array(Image.open(f"out/{entry['map']}"))
    assert (pixels[8:] == pixel).all()
    assert not pixels[:8].any()
    assert entry["segments_info"][-1] == segment | {"area": 128}
    assert written("predictions") == []


@pytest.mark.parametrize("kind", list(OUTPUTS)[:-1])
def test_each_kind_is_drawn(kind):
    needs_module("cv2")
    predict(lambda _: OUTPUTS[kind], draws=True)
    assert np.array(Image.open("out/drawn/a.jpg")).any()


def test_an_unknown_kind_is_refused():
    with pytest.raises(ConfigError, match="gives depth, but"):
        predict(lambda _: {"depth": HALVES})


def test_links_are_followed_and_each_image_is_found_once():
    make_images("photos/z/b.png", "scratch/c.jpg", "photos/drawn/a.jpg")
    links = {"photos/alias": "z", "photos/z/up": "..", "scratch/back": "../photos"}
    links |= {"photos/far": "../scratch", "photos/far2": "../scratch", "photos/self": "self"}
    for link, target in links.items():
        os.symlink(target, link)
    pictures = find_images(["photos/z/b.png", "photos", "photos/z"], [Path("photos/drawn")])
    assert [str(picture.relative) for picture in pictures] == ["z/b.png", "a.jpg", "far/c.jpg"]
    assert len(pictures) == 3


def test_two_ranks_write_as_they_go_and_in_order(monkeypatch):
    make_images(*(f"photos/b{number}.jpg" for number in range(8)))
    monkeypatch.setattr(prediction, "_IMAGES_A_ROUND", 2)

    def output_for(record):
        drafts = "".join(path.read_text() for path in Path("out").glob("*.partial"))
        assert drafts.count("image_id") == (record["image_id"] - 1) // 4 * 4
        return OUTPUTS["boxes"]

    assert on_ranks(2, lambda _: predict(output_for, workers=1))[0] == ({"predictions": 9}, [])
    assert [result["image_id"] for result in written("predictions")] == list(range(1, 10))
    assert os.listdir("out") == ["predictions.json"]


def test_a_spare_class_takes_no_real_ones_id():
    (found := dog(pred_boxes=box())).pred_classes = torch.tensor([4])
    predict(lambda _: {"instances": found})
    assert [(each["category_id"], each["category"]) for each in written("predictions")] == [
        (-1, "4")
    ]


def test_a_full_disk_is_found_before_the_inference(monkeypatch):
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    Path("model.pth").touch()
    with pytest.raises(ConfigError, match=r"Cannot write to --output .*No space left"):
        command.main(["model.pth", "photos", "--output=out"])
