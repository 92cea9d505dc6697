"""One image's detections, in the forms that scoring and stock's files need.

Each rank makes these as it predicts. After the last image, the main rank only joins them.
"""

import json
import pickle
import zipfile
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

_PICKLE_START, _EMPTY_LIST, _APPEND, _PICKLE_END = b"\x80\x02", b"]", b"a", b"."


class Detections(NamedTuple):
    image_id: Any
    tasks: tuple[str, ...]  # what the model predicts, even if it finds nothing. () for proposals
    table: np.ndarray  # a row for each: x, y, width, height, score, and the model's class number
    masks: list[dict[str, Any]]
    as_json: bytes  # the items of coco_instances_results.json
    as_pickle: bytes  # the item of instances_predictions.pth
    proposals: Any = None

    @classmethod
    def of(
        cls, image_id: Any, tasks: tuple[str, ...], results: list[dict], id_of: Callable
    ) -> "Detections":
        """`results` are COCO's, with the model's class numbers. `id_of` gives the dataset's own."""
        rows = [[*each["bbox"], each["score"], each["category_id"]] for each in results]
        renumbered = [{**each, "category_id": id_of(each["category_id"])} for each in results]
        prediction = {"image_id": image_id, **({"instances": results} if tasks else {})}
        return cls(
            *(image_id, tasks, np.array(rows, np.float64).reshape(len(rows), 6)),
            masks=[each["segmentation"] for each in results if "segmentation" in each],
            as_json=json.dumps(renumbered)[1:-1].encode(),
            as_pickle=pickle.dumps(prediction, protocol=2),
        )

    @classmethod
    def from_line(cls, line: bytes, id_of: Callable) -> "Detections":
        (image_id, tasks, numbers), results = json.loads(line)
        results = [{**each, "category_id": n} for each, n in zip(results, numbers, strict=True)]
        return cls.of(image_id, tuple(tasks), results, id_of)

    def results(self) -> list[dict[str, Any]]:
        return json.loads(b"[%s]" % self.as_json)

    def as_stocks(self) -> dict[str, Any]:
        """What stock's evaluator keeps of an image."""
        proposals = {} if self.proposals is None else {"proposals": self.proposals}
        return pickle.loads(self.as_pickle) | proposals


def line_of(parts: Sequence[Detections]) -> bytes:
    """A journal's line for one image, which a batch may hold in several tiles."""
    numbers = [int(number) for part in parts for number in part.table[:, -1].tolist()]
    head = json.dumps([parts[0].image_id, tasks_of(parts), numbers]).encode()
    return b"[%s, [%s]]" % (head, b", ".join(part.as_json for part in parts if part.as_json))


def tasks_of(images: Sequence[Detections]) -> list[str]:
    return sorted({task for image in images for task in image.tasks})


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
