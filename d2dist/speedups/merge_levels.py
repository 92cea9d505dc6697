"""`merge_levels`: decode the proposals of all feature levels at once.

Stock decodes each level with some thirty small operators, whose launches are all that they cost.
"""

from typing import Any

import torch
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes
from torch import nn

from d2dist.speedups.protocol import ClassSwap, Temporary


class MergeLevels(ClassSwap):
    def __init__(self, model: nn.Module) -> None:
        rpns: list[Any] = [module for module in model.modules() if type(module) is RPN]
        super().__init__(model, [rpn for rpn in rpns if len(rpn.in_features) > 1], _MergingRPN)


class _MergingRPN(RPN, Temporary):
    def _decode_proposals(self, anchors: list[Boxes], deltas: list[torch.Tensor]) -> list:
        (merged,) = super()._decode_proposals([Boxes.cat(anchors)], [torch.cat(deltas, dim=1)])
        return list(merged.split([len(each) for each in anchors], dim=1))
