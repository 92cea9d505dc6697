"""Mask R-CNN, or with $MODEL RetinaNet, on a thin backbone. It knows nothing of d2dist.

The last rank sends itself USR1 in step $STOP_AT. $DETERMINISTIC turns torch's mode of that name on.
$NORM is the backbone's. From step $GROW_AT on, each of that rank's images takes 600 MiB more.
"""

import os
import signal

import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling.backbone.resnet import BasicBlock
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage

from .mask_rcnn_config import dataloader, lr_multiplier, model, optimizer, train

_norm = os.environ.get("NORM", "BN")
if "DETERMINISTIC" in os.environ:
    torch.use_deterministic_algorithms(True)


def _scripted(detector):
    def before_forward(_, inputs):
        if not detector.training or comm.get_rank() < comm.get_world_size() - 1:
            return
        if str(iteration := get_event_storage().iter) == os.environ.get("STOP_AT"):
            os.kill(os.getpid(), signal.SIGUSR1)
        if iteration >= float(os.environ.get("GROW_AT", "inf")):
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
model = L(_scripted)(detector=model)

optimizer.lr = 0.01
train.update(seed=1, max_iter=4)
