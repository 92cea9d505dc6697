"""Stands in for what detectron2's evaluators need of libraries that can no longer be installed."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from d2dist.d2compat import old_numpy_names
from d2dist.errors import DataError


@contextlib.contextmanager
def what_evaluators_need() -> Iterator[None]:
    """NumPy's old aliases, and a stand-in for panopticapi, which is on no package index."""
    with old_numpy_names(int, float, bool, str), contextlib.ExitStack() as undo:
        is_installed = sys.modules.get("panopticapi") or find_spec("panopticapi")
        if not is_installed and find_spec("hotcoco"):
            parts: dict[str, dict] = {
                "": {},
                ".utils": {"id2rgb": colours_of},
                ".evaluation": {"pq_compute": _pq_compute},
            }
            for name, contents in parts.items():
                sys.modules[f"panopticapi{name}"] = SimpleNamespace(**contents)  # type: ignore[assignment]
                undo.callback(sys.modules.pop, f"panopticapi{name}")
        yield


def colours_of(ids: np.ndarray) -> np.ndarray:
    """A panoptic map as COCO's PNG files hold it: an id is R + 256 G + 65536 B."""
    return np.stack([ids >> shift & 255 for shift in (0, 8, 16)], axis=-1).astype(np.uint8)


def _pq_compute(
    gt_json_file: str,
    pred_json_file: str,
    gt_folder: str | None = None,
    pred_folder: str | None = None,
) -> dict[str, Any]:
    """panopticapi's `pq_compute`, by hotcoco, which takes only numbers as ids."""
    from hotcoco import panoptic

    truth, found = (json.loads(Path(path).read_bytes()) for path in (gt_json_file, pred_json_file))
    is_thing = {each["id"]: each["isthing"] == 1 for each in truth["categories"]}
    classes = {category: number for number, category in enumerate(is_thing)}
    categories = [{"id": classes[c], "name": str(c), "isthing": is_thing[c]} for c in classes]
    predicted = {each["image_id"]: each for each in found["annotations"]}
    if lacking := [a["image_id"] for a in truth["annotations"] if a["image_id"] not in predicted]:
        raise DataError(
            f"{gt_json_file} has the image {lacking[0]!r}, which the test loader did not give. "
            f"A panoptic score needs every image, under the same image_id."
        )

    def segment(info: dict[str, Any]) -> dict[str, Any]:
        area = {"area": info["area"]} if "area" in info else {}
        category = classes.setdefault(info["category_id"], len(classes))
        is_crowd = info.get("iscrowd") == 1
        return {"id": int(info["id"]), "category_id": category, "iscrowd": is_crowd, **area}

    def write(path: str, images: list[dict[str, Any]]) -> str:
        annotations = [
            {
                "image_id": number,
                "file_name": image["file_name"],
                "segments_info": list(map(segment, image["segments_info"])),
            }
            for number, image in enumerate(images)
        ]
        Path(path).write_text(json.dumps({"categories": categories, "annotations": annotations}))
        return path

    with tempfile.TemporaryDirectory() as folder:
        scores = panoptic.pq_compute(
            write(f"{folder}/truth", truth["annotations"]),
            write(f"{folder}/found", [predicted[a["image_id"]] for a in truth["annotations"]]),
            gt_folder or str(gt_json_file).removesuffix(".json"),
            pred_folder or str(pred_json_file).removesuffix(".json"),
        )
    return scores | {"per_class": {c: scores["per_class"][classes[c]] for c in is_thing}}
