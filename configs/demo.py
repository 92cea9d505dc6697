"""A small RetinaNet that learns to find generated shapes, on the CPU, in a couple of minutes."""

import os

import detectron2.data.transforms as T
import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.layers import ShapeSpec
from detectron2.modeling.backbone import ResNet
from detectron2.modeling.backbone.resnet import BasicBlock
from detectron2.solver import WarmupParamScheduler, get_default_optimizer_params
from fvcore.common.param_scheduler import CosineParamScheduler

from d2dist.synthetic import CLASSES, draw_dataset

_root = os.environ.get("DETECTRON2_DATASETS", "datasets")
for _name, _count, _seed in [("shapes_train", 2400, 0), ("shapes_val", 100, 1)]:
    if _name not in DatasetCatalog:
        _folder = draw_dataset(f"{_root}/{_name}", _count, seed=_seed, bias=0.2, varied=True)
        register_coco_instances(_name, {}, str(_folder / "annotations.json"), str(_folder))

dataloader = model_zoo.get_config("common/data/coco.py").dataloader
dataloader.train.dataset.names = "shapes_train"
dataloader.train.mapper.use_instance_mask = False
dataloader.train.mapper.augmentations[0] = L(T.ResizeShortestEdge)(
    short_edge_length=(96, 128, 160), sample_style="choice", max_size=320
)
dataloader.train.total_batch_size = 8
dataloader.train.num_workers = 1
dataloader.test.dataset.names = "shapes_val"
dataloader.test.mapper.augmentations[0] = L(T.ResizeShortestEdge)(short_edge_length=128)
dataloader.test.num_workers = 0

model = model_zoo.get_config("common/models/retinanet.py").model
model.num_classes = len(CLASSES)
model.pixel_std = [58.0, 58.0, 58.0]
model.backbone.bottom_up.stem.update(out_channels=16, norm="BN")
model.backbone.bottom_up.stages = [
    L(ResNet.make_stage)(
        block_class=BasicBlock,
        num_blocks=1,
        stride_per_block=[stride],
        in_channels=in_channels,
        out_channels=out_channels,
        norm="BN",
    )
    for stride, in_channels, out_channels in [(1, 16, 16), (2, 16, 32), (2, 32, 48), (2, 48, 64)]
]
model.backbone.update(out_channels=32, top_block=None)
model.head_in_features = ["p3", "p4", "p5"]
model.head.update(input_shape=[ShapeSpec(channels=32)] * 3, conv_dims=[32], num_anchors=2)
model.anchor_generator.update(
    sizes=[[22, 31], [44, 62], [88, 124]], aspect_ratios=[1.0], strides=[8, 16, 32]
)

optimizer = L(torch.optim.AdamW)(params=L(get_default_optimizer_params)(), lr=0.003)
lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(CosineParamScheduler)(start_value=1.0, end_value=0.0),
    warmup_length=0.1,
    warmup_factor=0.01,
)

train = model_zoo.get_config("common/train.py").train
train.update(output_dir="output/demo", device="cpu", max_iter=400, log_period=50, seed=0)
