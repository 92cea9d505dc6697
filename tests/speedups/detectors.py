"""detectron2's own Mask R-CNN and RetinaNet, thin enough for a pass to take milliseconds."""

import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.config import instantiate
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling.backbone.resnet import BasicBlock
from detectron2.structures import Boxes, Instances, PolygonMasks

from tests.training.micro_models import Mapper


def detector(name="mask_rcnn_fpn"):
    torch.manual_seed(0)
    cfg = model_zoo.get_config(f"common/models/{name}.py").model
    cfg.pixel_std, cfg.backbone.out_channels = [58.0] * 3, 8
    cfg.backbone.bottom_up.stem.out_channels = 8
    cfg.backbone.bottom_up.stages = [
        [L(BasicBlock)(in_channels=before, out_channels=after, stride=stride, norm="FrozenBN")]
        for before, after, stride in [(8, 8, 1), (8, 12, 2), (12, 16, 2), (16, 8, 2)]
    ]
    if name == "retinanet":
        cfg.num_classes, cfg.head.conv_dims = 2, [8]
        cfg.backbone.top_block.update(in_channels=8, out_channels=8)
        cfg.head.input_shape = [ShapeSpec(channels=8)] * 5
    else:
        cfg.proposal_generator.update(batch_size_per_image=16, post_nms_topk=(20, 4))
        cfg.proposal_generator.head.in_channels = 8
        heads = cfg.roi_heads
        heads.update(num_classes=2, batch_size_per_image=8)
        heads.box_head.update(input_shape=ShapeSpec(8, 7, 7), fc_dims=[8])
        heads.box_predictor.input_shape = ShapeSpec(channels=8)
        heads.mask_head.update(input_shape=ShapeSpec(8, 14, 14), conv_dims=[8, 8])
    model = instantiate(cfg)
    for norm in model.modules():
        if isinstance(norm, FrozenBatchNorm2d):
            for each in norm.buffers():
                each.uniform_(0.5, 1.5)
    return model


def sample(height, width, seed=0):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 0.4, (3, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.2, 0.6, (3, 2))]) * ([width, height] * 2)
    instances = Instances(
        (height, width),
        gt_boxes=Boxes(torch.tensor(boxes)),
        gt_classes=torch.tensor([0, 1, 0]),
        gt_masks=PolygonMasks([[box[[0, 1, 2, 1, 2, 3]]] for box in boxes]),
    )
    image = torch.from_numpy(rng.integers(256, size=(3, height, width), dtype=np.uint8))
    return {"image": image, "instances": instances}


class DetectionMapper(Mapper):
    def __init__(self, edges=(32, 64, 96)):
        super().__init__(edges)

    def __call__(self, record):
        return record | sample(*self.output_shape(record["height"], record["width"]), record["id"])
