"""fine_tune.py with a small model from random weights, which needs no GPU and no download."""

import torch
from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling.backbone.resnet import BasicBlock
from detectron2.solver import get_default_optimizer_params

from .fine_tune import dataloader, lr_multiplier, model, train

_resnet = model.backbone.bottom_up
_resnet.stem.update(out_channels=16, norm="BN")
_resnet.stages = [
    [L(BasicBlock)(in_channels=before, out_channels=after, stride=stride, norm="BN")]
    for before, after, stride in [(16, 16, 1), (16, 32, 2), (32, 48, 2), (48, 64, 2)]
]
model.backbone.update(out_channels=32, top_block=None)
model.update(head_in_features=["p3", "p4", "p5"], pixel_std=[58.0] * 3)
model.head.update(input_shape=[ShapeSpec(channels=32)] * 3, conv_dims=[32], num_anchors=2)
model.anchor_generator.update(
    sizes=[[22, 31], [44, 62], [88, 124]], aspect_ratios=[1.0], strides=[8, 16, 32]
)

for _loader, _edges in [(dataloader.train, (96, 112, 128)), (dataloader.test, 112)]:
    _loader.mapper.augmentations[0].update(short_edge_length=_edges, max_size=224)
    _loader.num_workers = 2

optimizer = L(torch.optim.AdamW)(params=L(get_default_optimizer_params)(), lr=0.002)
train.update(device="cpu", init_checkpoint="")
