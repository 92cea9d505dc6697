"""One image's detections, in the forms that scoring and stock's files need.

Each rank makes these as it predicts. After the last image, the main rank only joins them.
"""

import json
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

_PICKLE_START, _EMPTY_LIST, _APPEND, _PICKLE_END = b"\x80\x02", b"]", b"a", b"."


class Detections(NamedTuple):
    image_id: Any
    tasks: tuple[str, ...]  # what the model predicts, even if it has found nothing here
    table: np.ndarray  # a row for each: x, y, width, height, score, and the model's class number
    masks: list[dict[str, Any]]
    as_json: bytes  # the items of coco_instances_results.json
    as_pickle: bytes  # the item of instances_predictions.pth

    @classmethod
    def of(
        cls, image_id: Any, tasks: tuple[str, ...], results: list[dict], ids: Mapping[int, Any]
    ) -> "Detections":
        """`results` are COCO's, with the model's class numbers. `ids` has the dataset's own."""
        rows = [[*each["bbox"], each["score"], each["category_id"]] for each in results]
        renumbered = [{**each, "category_id": ids[each["category_id"]]} for each in results]
        return cls(
            *(image_id, tasks, np.array(rows, np.float64).reshape(-1, 6)),
            masks=[each["segmentation"] for each in results if "segmentation" in each],
            as_json=json.dumps(renumbered)[1:-1].encode(),
            as_pickle=pickle.dumps({"image_id": image_id, "instances": results}, protocol=2),
        )

    @classmethod
    def from_line(cls, line: bytes, ids: Mapping[int, Any]) -> "Detections":
        (image_id, tasks), results = json.loads(line)
        numbers = {each: number for number, each in ids.items()}
        results = [{**each, "category_id": numbers[each["category_id"]]} for each in results]
        return cls.of(image_id, tuple(tasks), results, ids)

    def as_line(self) -> bytes:
        return b"[%s, [%s]]" % (json.dumps([self.image_id, self.tasks]).encode(), self.as_json)

    def results(self) -> list[dict[str, Any]]:
        return json.loads(b"[%s]" % self.as_json)


def write_json(images: Sequence[Detections], file: IO[bytes]) -> None:
    file.write(b"[")
    for number, text in enumerate(each.as_json for each in images if each.as_json):
        file.write(b", " * (number > 0) + text)
    file.write(b"]")


def write_pickle(images: Sequence[Detections], file: IO[bytes]) -> None:
    """What `torch.save` makes of a list without tensors. That would call Python for each number."""
    is_large = sum(len(each.as_pickle) for each in images) > zipfile.ZIP64_LIMIT
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open("archive/data.pkl", "w", force_zip64=is_large) as data:
            data.write(_PICKLE_START + _EMPTY_LIST)
            for each in images:
                data.write(each.as_pickle[len(_PICKLE_START) : -len(_PICKLE_END)] + _APPEND)
            data.write(_PICKLE_END)
        archive.writestr("archive/version", "3\n")
