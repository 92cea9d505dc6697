"""Times training passes of detectron2's R50 models, on generated batches of given shapes."""

import itertools
import statistics
import time
from typing import Any

import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.config import instantiate
from detectron2.modeling.backbone.resnet import BasicBlock, BottleneckBlock
from detectron2.structures import Boxes, Instances, PolygonMasks
from detectron2.utils.events import EventStorage
from torch import nn

from d2dist import Trainer
from d2dist.loader.passes import MicroBatches

MODELS = {"mask_rcnn_R_50": "mask_rcnn_fpn.py", "retinanet_R_50": "retinanet.py"}
_OBJECTS = 7  # about COCO's mean
_GOOD_PROPOSALS_AN_OBJECT = 10


class Passes:
    """Train steps, at a learning rate of 0, without a loader or other ranks."""

    def __init__(self, model: Any, amp: bool, device: str) -> None:
        self.amp, self.device = amp, device
        self.model = model.to(device)
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.0, momentum=0.9)
        self._batch: list[dict] = []
        batches = (self._batch for _ in itertools.count())
        self._trainer = Trainer(self.model, batches, optimizer, amp=amp and device == "cuda")

    def once(self, shapes: np.ndarray) -> float:
        """The seconds of one step, given (height, width) as ([passes,] images in a pass, 2)."""
        passes = shapes.reshape(-1, *shapes.shape[-2:]).tolist()
        parts = [[_sample(*shape) for shape in part] for part in passes]
        self._batch = MicroBatches(parts, 1 / len(parts))
        with EventStorage():
            self._synchronize()
            start = time.perf_counter()
            self._trainer.run_step()
            self._synchronize()
        return time.perf_counter() - start

    def warm(self, shapes: np.ndarray, repeats: int) -> float:
        """The median, after a first step in which cuDNN sees this shape."""
        self.once(shapes)
        return statistics.median(self.once(shapes) for _ in range(repeats))

    def take_peak_memory(self) -> int | None:
        """The most bytes that were allocated on the GPU since the last call."""
        if self.device != "cuda":
            return None
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak

    def reserved_memory(self) -> int | None:
        """It includes what graphs keep for themselves."""
        return torch.cuda.memory_reserved() if self.device == "cuda" else None

    def use_channels_last(self) -> None:
        self.model.to(memory_format=torch.channels_last)
        self.model.backbone.register_forward_pre_hook(
            lambda _, inputs: inputs[0].contiguous(memory_format=torch.channels_last)
        )

    def use_cuda_graphs(self, padded_shapes: set[tuple[int, ...]]) -> None:
        """Capture the backbone's forward and backward pass for each (images, 3, height, width)."""
        self.model.zero_grad(set_to_none=True)
        backbone, graphs = self.model.backbone, {}
        for shape in padded_shapes:
            graphs[shape] = _FeatureTuple(backbone)
            if self.device == "cuda":
                with torch.autocast("cuda", enabled=self.amp, cache_enabled=False):
                    example = torch.randn(shape, device="cuda")
                    torch.cuda.make_graphed_callables(graphs[shape], (example,))
        names = list(backbone.output_shape())
        backbone.forward = lambda x: dict(zip(names, graphs[tuple(x.shape)](x), strict=True))

    def _synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()


class _FeatureTuple(nn.Module):
    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone, self._forward = backbone, backbone.forward

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        features = self._forward(images)
        return tuple(features[name] for name in self.backbone.output_shape())


def build_model(name: str, thin: bool = False, good_proposals: bool = True) -> Any:
    """On the CPU, from random weights. A `thin` one is only for trying the code."""
    torch.manual_seed(0)
    cfg = model_zoo.get_config(f"common/models/{MODELS[name]}").model
    cfg.backbone.bottom_up.freeze_at = 2  # as in the COCO recipes
    cfg.pixel_std = [58.0] * 3
    if thin:  # with under 8 channels, channels_last crashes torch's 1 x 1 convolution on some CPUs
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


def _sample(height: int, width: int) -> dict[str, Any]:
    rng = np.random.default_rng([height, width])
    corners = rng.uniform(0, 0.5, (_OBJECTS, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.05, 0.5, (_OBJECTS, 2))])
    boxes *= [width, height] * 2
    instances = Instances(
        (height, width),
        gt_boxes=Boxes(torch.tensor(boxes)),
        gt_classes=torch.zeros(_OBJECTS, dtype=torch.int64),
        gt_masks=PolygonMasks([[box[[0, 1, 2, 1, 2, 3]]] for box in boxes]),
    )
    image = torch.from_numpy(rng.integers(256, size=(3, height, width), dtype=np.uint8))
    return {"image": image, "instances": instances}
