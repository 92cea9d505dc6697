"""What is odd about a dataset dict's annotations, in words that let its owner find it."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from detectron2.structures import BoxMode


def problem_with_annotations(record: Any, mapper: Any, *, needs_masks: bool = False) -> str | None:
    """The first annotation that `mapper` cannot use, if it works as detectron2's does.

    A record with no mask at all is odd only if it `needs_masks`, as its dataset's others have them.
    """
    if not isinstance(record, Mapping):
        return None
    objects = [each for each in record.get("annotations") or () if isinstance(each, Mapping)]
    numbered = [(n, each) for n, each in enumerate(objects, 1) if not each.get("iscrowd")]
    has_masks = needs_masks or any("segmentation" in each for _, each in numbered)
    uses_masks = has_masks and getattr(mapper, "use_instance_mask", False)
    for number, each in numbered:
        problem = problem_with_box(each) or (uses_masks and _problem_with_mask(each, mapper))
        if problem:
            image = f" of image {record['image_id']}" if "image_id" in record else ""
            return f"annotation {number} of {len(objects)}{image} {problem}"
    return None


def problem_with_box(annotation: Mapping) -> str | None:
    if "bbox_mode" not in annotation:  # it is of another kind, such as a caption
        return None
    box, length = annotation.get("bbox"), 5 if annotation["bbox_mode"] == BoxMode.XYWHA_ABS else 4
    values = getattr(box, "tolist", lambda: box)()
    if (
        not isinstance(values, list | tuple)
        or len(values) != length
        or not all(map(_is_a_number, values))
    ):
        return f"has the box {box}, which is not {length} numbers"
    return None


def _problem_with_mask(annotation: Mapping, mapper: Any) -> str | None:
    if (shape := annotation.get("segmentation")) is None:
        return "has no mask, where others have one"
    if isinstance(shape, list):
        is_sound = all(map(_is_a_polygon, shape))
        return None if is_sound else "has a polygon that is not three or more points"
    if getattr(mapper, "instance_mask_format", None) == "polygon":
        return "has a mask that is no polygon, which needs instance_mask_format=bitmask"
    return None


def _is_a_polygon(points: Any) -> bool:
    values = list(points) if isinstance(points, Iterable) else []
    return len(values) >= 6 and len(values) % 2 == 0 and None not in values


def _is_a_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)
