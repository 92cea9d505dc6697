"""detectron2's R50 models from random weights."""

from typing import Any

import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.config import instantiate
from detectron2.modeling.backbone.resnet import BasicBlock, BottleneckBlock

MODELS = {"mask_rcnn_R_50": "mask_rcnn_fpn.py", "retinanet_R_50": "retinanet.py"}
_GOOD_PROPOSALS_AN_OBJECT = 10


def build_model(name: str, thin: bool = False, good_proposals: bool = True) -> Any:
    """On the CPU, from random weights. A `thin` one is only for trying the code."""
    torch.manual_seed(0)
    cfg = model_zoo.get_config(f"common/models/{MODELS[name]}").model
    cfg.backbone.bottom_up.freeze_at = 2  # as in the COCO recipes
    cfg.pixel_std = [58.0] * 3
    if thin:
        cfg.backbone.bottom_up.stages = [
            [L(BasicBlock)(in_channels=before, out_channels=after, stride=stride)]
            for before, after, stride in [(64, 8, 1), (8, 12, 2), (12, 16, 2), (16, 8, 2)]
        ]
        if "roi_heads" in cfg:
            cfg.roi_heads.update(batch_size_per_image=4, num_classes=1)
            cfg.roi_heads.box_head.conv_dims = [4]
            cfg.roi_heads.mask_head.conv_dims = [4, 4]
        else:
            cfg.backbone.top_block.in_channels, cfg.head.conv_dims = 8, [4]
    model = instantiate(cfg)
    for block in model.modules():
        if isinstance(block, BottleneckBlock):  # random weights would overflow float16
            block.conv3.norm.weight.mul_(0.1)
    if "roi_heads" in cfg and good_proposals:
        model.proposal_generator.register_forward_hook(_propose_the_objects)
    return model.train()


def _propose_the_objects(_: Any, inputs: tuple, outputs: tuple) -> None:
    """An untrained RPN misses the objects, which would leave the mask head almost no work."""
    for proposals, truth in zip(outputs[0], inputs[2], strict=True):
        good = truth.gt_boxes.tensor.repeat(_GOOD_PROPOSALS_AN_OBJECT, 1)[: len(proposals)]
        proposals.proposal_boxes.tensor[: len(good)] = good
