"""oracle_config.py's model, scored by every evaluator of detectron2's."""

import torch
from detectron2 import evaluation as E
from detectron2.config import LazyCall as L
from detectron2.data import DatasetCatalog, MetadataCatalog

from .oracle_config import Oracle, dataloader, lr_multiplier, model, optimizer, train


def records():
    return [
        {**each, "sem_seg_file_name": each["file_name"][:-3] + "png"}
        for each in DatasetCatalog.get("val")
    ]


DatasetCatalog.register("all", records)
MetadataCatalog.get("all").set(
    thing_classes=["triangle", "square", "disc"],
    stuff_classes=["ground", "shape"],
    ignore_label=255,
    thing_dataset_id_to_contiguous_id={1: 0, 2: 1, 3: 2},
    stuff_dataset_id_to_contiguous_id={4: 0, 5: 1},
    panoptic_json="panoptic.json",
    panoptic_root="panoptic",
    json_file="val.json",
    dirname="voc",
    split="val",
    year=2012,
)


class Everything(Oracle):
    def predict(self, record):
        found = super().predict(record)["instances"]
        found.pred_keypoints = torch.nn.functional.pad(
            found.pred_boxes.tensor[:, None, :2] + 0.5, (0, 1), value=1
        )
        shapes = found.pred_masks.any(0)
        segments = [
            {"id": 1, "isthing": False, "category_id": 0},
            {"id": 300, "isthing": True, "category_id": 0},
        ]
        return {
            "instances": found,
            "sem_seg": torch.stack([~shapes, shapes]).float(),
            "panoptic_seg": (1 + 299 * shapes.int(), segments),
        }


model._target_ = Everything
dataloader["test"].dataset.names = "all"
_evaluators = dict(
    coco=L(E.COCOEvaluator)(dataset_name="all", kpt_oks_sigmas=[0.1]),
    lvis=L(E.LVISEvaluator)(dataset_name="all"),
    stuff=[
        L(E.SemSegEvaluator)(dataset_name="all"),
        L(E.COCOPanopticEvaluator)(dataset_name="all"),
    ],
    voc=L(E.PascalVOCDetectionEvaluator)(dataset_name="all"),
)
dataloader.test = dict.fromkeys(_evaluators, dataloader.test)
dataloader["evaluator"] = _evaluators
