"""Counts, in one quick pass, the records that some mapper or model could not use."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from d2dist.errors import is_int
from d2dist.loader.annotations import problem_with_box

# A record's marks. They are plain bits, since an `enum.Flag` is too slow for a million records.
UNLABELLED = 1  # it has no list of annotations
NO_OBJECT = 2  # that list is empty, or holds only crowds
BAD_BOX = 4
NO_MASK = 8  # on its first object, by which detectron2 goes
LATER_MASK_MISSING = 16
NO_POLYGON = 32  # a mask is run-length encoded, or an array
BAD_POLYGON = 64
NO_KEYPOINTS = 128  # on any object
NO_STUFF = 256

_EXAMPLES = 5


@dataclass
class Census:
    images: int = 0
    highest_label: int = -1
    with_highest_label: list = field(default_factory=list)  # a few such records
    _counts: Counter = field(default_factory=Counter)  # by a record's marks
    _examples: dict[int, list] = field(default_factory=dict)

    @classmethod
    def of(cls, records: Iterable) -> "Census":
        census = cls()
        for record in records:
            census.add(record)
        return census

    def add(self, record: Any) -> None:
        if not isinstance(record, dict):
            return
        objects, marks, label = record.get("annotations"), UNLABELLED, -1
        if isinstance(objects, list | tuple):
            marks, label = _marks_and_highest_label(objects)
        if "sem_seg_file_name" not in record:
            marks |= NO_STUFF
        self.images += 1
        self._counts[marks] += 1
        if self._counts[marks] <= _EXAMPLES:
            self._examples.setdefault(marks, []).append(record)
        if label > self.highest_label:
            self.highest_label, self.with_highest_label = int(label), []
        if label == self.highest_label and len(self.with_highest_label) < _EXAMPLES:
            self.with_highest_label.append(record)

    def count(self, marks: int) -> int:
        """How many records have any of `marks`."""
        return sum(count for own, count in self._counts.items() if own & marks)

    def examples(self, marks: int) -> list:
        return [record for own, some in self._examples.items() if own & marks for record in some]


def _marks_and_highest_label(objects: Iterable) -> tuple[int, int]:
    marks, highest, is_first = 0, -1, True
    for annotation in objects:
        if type(annotation) is not dict and not isinstance(annotation, Mapping):
            continue
        if annotation.get("iscrowd"):
            continue
        label, mask = annotation.get("category_id", -1), annotation.get("segmentation")
        if (type(label) is int or is_int(label)) and label > highest:
            highest = label
        try:
            x, y, width, height = annotation["bbox"]
            is_plain = math.isfinite(x + y + width + height)
        except (KeyError, TypeError, ValueError):  # or it is rotated
            is_plain = False
        if not is_plain and problem_with_box(annotation):
            marks |= BAD_BOX
        if is_first:
            is_first, marks = False, marks | NO_MASK * (mask is None)
        if "keypoints" not in annotation:
            marks |= NO_KEYPOINTS
        if marks & NO_MASK:
            continue
        if type(mask) is not list:
            marks |= LATER_MASK_MISSING if mask is None else NO_POLYGON
            continue
        try:
            for polygon in mask:
                if len(polygon) < 6 or len(polygon) % 2:
                    marks |= BAD_POLYGON
        except TypeError:  # a list of numbers, and not of polygons
            marks |= BAD_POLYGON
    return NO_OBJECT if is_first else marks, highest
