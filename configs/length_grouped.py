"""The demo on detectron2's own loader, with a sampler that groups images by aspect ratio."""

from detectron2.config import LazyCall as L

from d2dist import LengthGroupedTrainingSampler

from .demo import dataloader, lr_multiplier, model, optimizer, train


def aspect_ratios(dataset):
    return [record["width"] / record["height"] for record in dataset]


dataloader.train.sampler = L(LengthGroupedTrainingSampler)(
    lengths=L(aspect_ratios)(dataset="${dataloader.train.dataset}"),
    total_batch_size="${..total_batch_size}",
)
dataloader.train.aspect_ratio_grouping = False  # it would regroup the sampler's batches
train.output_dir = "output/length_grouped"

d2dist = dict(sampler=dict(group_by="stock"))
