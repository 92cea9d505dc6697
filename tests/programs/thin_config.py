"""Mask R-CNN, or with $MODEL RetinaNet, on a thin backbone. It knows nothing of d2dist.

$NORM is the backbone's, and $DETERMINISTIC turns torch's mode of that name on. It takes the faults
of faults.py at a step.
"""

import os

import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling.backbone.resnet import BasicBlock
from detectron2.utils.events import get_event_storage

from tests.programs.faults import act

from .mask_rcnn_config import dataloader, lr_multiplier, model, optimizer, train

_norm = os.environ.get("NORM", "BN")
if "DETERMINISTIC" in os.environ:
    torch.use_deterministic_algorithms(True)


def _with_faults(detector):
    def before_forward(_, inputs):
        if detector.training and act(f"step {get_event_storage().iter}") == "take 600 MiB an image":
            torch.empty(len(inputs[0]), 600, 2**20, dtype=torch.uint8, device=detector.device)

    detector.register_forward_pre_hook(before_forward)
    return detector


if os.environ.get("MODEL") == "retinanet":
    model = model_zoo.get_config("common/models/retinanet.py").model
    model.update(num_classes=3, pixel_std=[58.0] * 3)
    model.backbone.top_block.update(in_channels=8, out_channels=16)
    model.head.update(input_shape=[ShapeSpec(channels=16)] * 5, conv_dims=[16])
else:
    model.proposal_generator.head.in_channels = 16
    model.roi_heads.box_head.update(input_shape=ShapeSpec(16, 7, 7), fc_dims=[16])
    model.roi_heads.box_predictor.input_shape = L(ShapeSpec)(channels=16)
    model.roi_heads.mask_head.update(input_shape=ShapeSpec(16, 14, 14), conv_dims=[16, 16])
model.backbone.out_channels = 16
model.backbone.bottom_up.stages = [
    [L(BasicBlock)(in_channels=before, out_channels=after, stride=stride, norm=_norm)]
    for before, after, stride in [(64, 4, 1), (4, 12, 2), (12, 16, 2), (16, 8, 2)]
]
model = L(_with_faults)(detector=model)

optimizer.lr = 0.01
train.update(seed=1, max_iter=4)
