"""A dataset and models whose steps take a millisecond, for the tests of micro-batches."""

import detectron2.data.transforms as T
import numpy as np
import torch
import torch.distributed as dist
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone, SemanticSegmentor
from detectron2.modeling.meta_arch.semantic_seg import SemSegFPNHead
from detectron2.structures import ImageList
from torch import nn

from d2dist import DryRun, build_train_loader

SIZES = [(480, 640)] * 7 + [(427, 640)] * 5 + [(640, 480), (640, 427)] * 2
RECORDS = [{"id": n, "height": h, "width": w} for n, (h, w) in enumerate(SIZES * 15)]


class Mapper:
    """Its images have one channel, and a value that depends on the record."""

    def __init__(self, edges=(8, 16, 24)):
        self.output_shape = DryRun([T.ResizeShortestEdge(edges, sample_style="choice")])

    def __call__(self, record):
        shape = self.output_shape(record["height"], record["width"])
        return {
            **record,
            "image": torch.full((1, *shape), np.sin(record["id"]), dtype=torch.double),
            "sem_seg": torch.full(shape, record["id"] % 2),
        }


def loader(total=12, mapper=None, **options):
    options = {"seed": 0, "size_divisibility": 1} | options
    return build_train_loader(RECORDS, mapper=mapper or Mapper(), total_batch_size=total, **options)


class Model(nn.Module):
    """Its losses depend on the padding, and on which images share a pass.

    With `branch`, some passes leave a layer unused. With `collective`, both directions wait for all
    ranks, as SyncBN's do.
    """

    def __init__(self, *, norm=None, branch=False, collective=False):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(1, 2, 3).double(), norm or nn.Identity()
        self.rare = nn.Linear(2, 2).double() if branch else None
        self.collective, self.seen = collective, []

    def forward(self, batch):
        self.seen.append(batch)
        images = ImageList.from_tensors([each["image"] for each in batch]).tensor
        features = self.norm(self.conv(images)).tanh().mean((2, 3))
        if self.rare and batch[0]["id"] % 4 == 0:
            features = self.rare(features)
        if self.collective and dist.is_initialized():
            dist.all_reduce(torch.ones(1))
            features.register_hook(lambda _: dist.all_reduce(torch.ones(2)))
        return {"loss_a": (features.mean() - 1).square(), "loss_b": features.amax().exp()}


class OwnBackbone(Backbone):
    """It calls `on_pass` with each batch of images, and notes their shape."""

    def __init__(self, norm=None, on_pass=len):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 2, 3, padding=1), norm or nn.Identity()
        self.on_pass, self.dropout = on_pass, nn.Dropout(0.2)

    def forward(self, images):
        self.on_pass(images)
        return {"p": self.dropout(self.norm(self.conv(images)))}


def segmentor(**options):
    """The smallest of detectron2's own meta-architectures, on a backbone of the user's own."""
    torch.manual_seed(0)
    head = SemSegFPNHead(
        {"p": ShapeSpec(channels=2, stride=1)},
        num_classes=2,
        conv_dims=2,
        common_stride=1,
        ignore_value=255,
    )
    parts = {"backbone": OwnBackbone(**options), "sem_seg_head": head}
    return SemanticSegmentor(**parts, pixel_mean=[0.0], pixel_std=[1.0]).double()


def ids(batch):
    return sorted(each["id"] for each in batch)
