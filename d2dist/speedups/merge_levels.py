"""`merge_levels`: decode the proposals of all feature levels at once.

Stock decodes each level with some thirty small operators, whose launches are all that they cost.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes
from torch import nn

from d2dist.speedups.protocol import Speedup, Temporary, swapped


class MergeLevels(Speedup):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        rpns: list[Any] = [each for each in model.modules() if type(each) is RPN]
        self._rpns = [each for each in rpns if len(each.in_features) > 1]

    def suits(self) -> bool:
        return bool(self._rpns)

    @contextlib.contextmanager
    def during_pass(self, inputs: Any) -> Iterator[Any]:
        with swapped(self._rpns, _MergingRPN):
            yield inputs


class _MergingRPN(RPN, Temporary):
    def _decode_proposals(self, anchors: list[Boxes], deltas: list[torch.Tensor]) -> list:
        (merged,) = super()._decode_proposals([Boxes.cat(anchors)], [torch.cat(deltas, dim=1)])
        return list(merged.split([len(each) for each in anchors], dim=1))
