"""Mask R-CNN with the wider scale jitter of DETR and Swin, where planning saves the most."""

from .mask_rcnn_R_50_FPN_1x import dataloader, lr_multiplier, model, optimizer, train

dataloader.train.mapper.augmentations[0].short_edge_length = tuple(range(480, 801, 32))
