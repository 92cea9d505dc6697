"""`mask_targets`: draw all of an image's mask targets in one call to pycocotools.

Stock copies and checks an object's polygons for each RoI that it is matched to, and then draws
each target with three calls.
"""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pycocotools.mask as mask_util
import torch
from detectron2.modeling import BaseMaskRCNNHead
from detectron2.structures import Instances, PolygonMasks

from d2dist.speedups.protocol import Speedup


class MaskTargets(Speedup):
    is_bit_equal = True

    def needs_trial(self) -> bool:
        return False

    def suits(self) -> bool:
        return any(isinstance(each, BaseMaskRCNNHead) for each in self.model.modules())

    @contextlib.contextmanager
    def during_pass(self, inputs: Any) -> Iterator[Any]:
        samples = inputs if isinstance(inputs, list) else []
        with contextlib.ExitStack() as undo:
            for objects in (each.get("instances") for each in samples if isinstance(each, dict)):
                fields: Any = objects.get_fields() if isinstance(objects, Instances) else {}
                if type(masks := fields.get("gt_masks")) is PolygonMasks:
                    fields["gt_masks"] = SharedPolygons(masks.polygons)
                    undo.callback(fields.__setitem__, "gt_masks", masks)
            yield inputs


class SharedPolygons(PolygonMasks):
    """Masks whose selections share their arrays, until something reads `polygons` to change it."""

    def __init__(self, polygons: list[list[np.ndarray]]) -> None:
        self._shared = polygons

    @cached_property
    def polygons(self) -> list[list[np.ndarray]]:
        return PolygonMasks(self._shared).polygons

    @property
    def _current(self) -> list[list[np.ndarray]]:
        return vars(self).get("polygons", self._shared)

    def __len__(self) -> int:
        return len(self._current)

    def __getitem__(self, item: Any) -> PolygonMasks:
        is_indices = isinstance(item, torch.Tensor) and item.dtype == torch.int64
        if not is_indices or "polygons" in vars(self):
            return super().__getitem__(item)
        return SharedPolygons([self._shared[n] for n in item.tolist()])

    def crop_and_resize(self, boxes: torch.Tensor, mask_size: int) -> torch.Tensor:
        counts = [len(each) for each in self._current]
        if not counts or not all(counts) or len(boxes) != len(counts):
            return super().crop_and_resize(boxes, mask_size)
        corners = boxes.cpu().numpy()
        edges = corners[:, 2:] - corners[:, :2]
        # One at a time, as in stock: NumPy 1 divides scalars in float64, and arrays in float32.
        ratios = np.array([mask_size / max(edge, 0.1) for edge in edges.flat], float).reshape(-1, 2)

        polygons = [polygon for each in self._current for polygon in each]
        lengths = [len(polygon) for polygon in polygons]
        owners = np.arange(len(counts)).repeat(counts).repeat(np.array(lengths) // 2)
        points = np.concatenate(polygons).reshape(-1, 2)
        flat = ((points - corners[:, :2].take(owners, 0)) * ratios.take(owners, 0)).ravel()
        ends = np.cumsum(lengths).tolist()
        scaled = [flat[end - length : end] for length, end in zip(lengths, ends, strict=True)]

        encoded = iter(mask_util.frPyObjects(scaled, mask_size, mask_size))
        parts = [[next(encoded) for _ in range(count)] for count in counts]
        merged = [mask_util.merge(each) if len(each) > 1 else each[0] for each in parts]
        drawn = np.ascontiguousarray(mask_util.decode(merged).transpose(2, 0, 1), bool)
        return torch.from_numpy(drawn).to(boxes.device)
