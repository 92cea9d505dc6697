"""A perfect model on tiny/, trained on train.json and scored on val.json. Its right score is 100.

It finds each object in every form that detectron2's evaluators take, numbered as train.json has it.
Once it is trained, it takes the faults of faults.py at an image.
"""

import json
import os

import numpy as np
import torch
from detectron2.config import LazyCall as L
from detectron2.data import (
    DatasetMapper,
    build_detection_test_loader,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator
from detectron2.solver import get_default_optimizer_params
from detectron2.structures import Boxes, Instances, polygons_to_bitmask
from fvcore.common.param_scheduler import LinearParamScheduler

from tests.programs.faults import act, trace

for _part in ("train", "val"):
    register_coco_instances(_part, {}, f"{_part}.json", "tiny")


def read(path):
    with open(path) as file:
        return json.load(file)


class Oracle(torch.nn.Module):
    def __init__(self, anchor=32):
        super().__init__()
        self.anchor, self.weight = anchor, torch.nn.Parameter(torch.ones(()))
        self.register_buffer("anchor_in_training", torch.tensor(float(anchor)))
        self.truth = read("tiny/annotations.json")
        trained = sorted(read("train.json")["categories"], key=lambda each: each["id"])
        names = [each["name"] for each in trained]
        self.numbers = {each["id"]: names.index(each["name"]) for each in self.truth["categories"]}

    def forward(self, batch):
        if not self.training:
            return list(map(self.predict, batch))
        labels = [n for each in batch for n in each["instances"].gt_classes.tolist()]
        trace("batch", labels=labels)
        return {"loss": self.weight.square(), "loss_labels": 0 * self.weight + np.mean(labels)}

    def predict(self, record):
        name, size = os.path.basename(record["file_name"]), (record["height"], record["width"])
        if is_trained := bool(self.weight < 1):
            act(f"image {name}")
        trace("predicted", image=name, is_trained=is_trained)
        ids = [each["id"] for each in self.truth["images"] if each["file_name"] == name]
        objects = [each for each in self.truth["annotations"] if each["image_id"] in ids]
        boxes = torch.tensor([each["bbox"] for each in objects]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        found = Instances(size, pred_boxes=Boxes(boxes * self.anchor / self.anchor_in_training))
        found.scores = torch.linspace(0.9, 0.4, len(objects))
        found.pred_classes = torch.tensor([self.numbers[o["category_id"]] for o in objects]).long()
        masks = [polygons_to_bitmask(each["segmentation"], *size) for each in objects]
        found.pred_masks = torch.tensor(np.array(masks, bool).reshape(-1, *size))
        return {"instances": found}


model = L(Oracle)(anchor=32)
optimizer = L(torch.optim.SGD)(params=L(get_default_optimizer_params)(), lr=0.01)
lr_multiplier = L(LinearParamScheduler)(start_value=1, end_value=1)
dataloader = dict(
    train=L(build_detection_train_loader)(
        dataset=L(get_detection_dataset_dicts)(names="train"),
        mapper=L(DatasetMapper)(
            is_train=True, augmentations=[], image_format="BGR", use_instance_mask=True
        ),
        total_batch_size=4,
    ),
    test=L(build_detection_test_loader)(
        dataset=L(get_detection_dataset_dicts)(names="val", filter_empty=False),
        mapper=L(DatasetMapper)(is_train=False, augmentations=[], image_format="BGR"),
    ),
    evaluator=L(COCOEvaluator)(dataset_name="${..test.dataset.names}"),
)
train = dict(
    output_dir="out",
    max_iter=2,
    eval_period=0,
    log_period=2,
    device="cpu",
    seed=1,
    checkpointer=dict(period=1),
)
