"""Reads a COCO file as labelling tools export it, and gives what a clean one would.

The file itself is never changed.
"""

import contextlib
import json
from collections.abc import Iterable
from types import SimpleNamespace
from typing import IO, Any

import pycocotools.coco
from pycocotools import mask as masks

from d2dist.compat import patched
from d2dist.errors import DataError


def tidied(*, for_scoring: bool = False) -> contextlib.AbstractContextManager:
    """Have pycocotools read its files through `read`, whoever calls it."""

    def load(file: IO[str]) -> Any:
        return read(file.buffer, for_scoring=for_scoring)  # type: ignore[attr-defined]

    return patched(pycocotools.coco, json=SimpleNamespace(**vars(json) | {"load": load}))


def read(file: IO[bytes], *, for_scoring: bool) -> Any:
    """Only scoring needs the areas, which take long to compute."""
    coco = _parse(file.read())
    if isinstance(coco, dict) and "images" in coco:
        try:
            _tidy(coco)
            for each in coco.get("annotations", ()) if for_scoring else ():
                _complete(each)
        except (KeyError, TypeError, ValueError) as error:
            lack = f"an entry has no {error}" if isinstance(error, KeyError) else error
            raise DataError(
                f"{file.name} is no valid COCO file: {lack}. Export it again."
            ) from None
    return coco


def _parse(text: bytes) -> Any:
    """What `json.loads` gives. msgspec gives the same for strict JSON, in half the time."""
    with contextlib.suppress(Exception):  # it is missing, or `json` must judge the text
        import msgspec

        return msgspec.json.decode(text)
    return json.loads(text)  # which also takes NaN, a byte-order mark and UTF-16


def _tidy(coco: dict[str, Any]) -> None:
    coco.setdefault("info", {})
    for image in coco["images"]:
        image.update({k: int(float(image[k])) for k in ("width", "height") if image.get(k)})
    if coco.get("annotations") is None:
        coco.pop("annotations", None)
        return
    annotations = coco["annotations"]
    for key, owners in [("image_id", coco["images"]), ("category_id", coco.get("categories", ()))]:
        _align(annotations, key, {each["id"] for each in owners})
    # pycocotools takes a match with the id 0 for none, and of two with one id it keeps the last.
    ids = {each.get("id") for each in annotations}
    if len(ids) < len(annotations) or not all(type(each) is int and each > 0 for each in ids):
        for number, each in enumerate(annotations, 1):
            each["id"] = number
    for each in annotations:
        if type(each.get("iscrowd")) is not int:
            each["iscrowd"] = int(float(each.get("iscrowd") or 0))
        if not (box := each.get("bbox")) and each.get("segmentation"):
            each["bbox"] = masks.toBbox(_encoded(each["segmentation"])).tolist()
        elif box and str in map(type, box):
            each.update(
                {k: _numbers(each[k]) for k in ("bbox", "segmentation", "keypoints") if k in each}
            )


def _align(annotations: Iterable[dict], key: str, ids: set) -> None:
    """Have 1, 1.0 and "1" name the same image or class."""
    by_text = {str(each).strip().removesuffix(".0"): each for each in ids}
    for each in annotations:
        if key in each and each[key] not in ids:
            each[key] = by_text.get(str(each[key]).strip().removesuffix(".0"), each[key])


def _complete(annotation: dict[str, Any]) -> None:
    shape, box = annotation.get("segmentation"), annotation.get("bbox") or [0] * 4
    if (area := annotation.get("area")) not in (None, ""):
        annotation["area"] = float(area)
    else:
        annotation["area"] = float(masks.area(_encoded(shape)) if shape else box[2] * box[3])
    if (count := annotation.get("num_keypoints")) is not None:
        annotation["num_keypoints"] = int(float(count))
    elif points := annotation.get("keypoints"):
        annotation["num_keypoints"] = sum(each > 0 for each in points[2::3])


def _encoded(shape: Any) -> dict[str, Any]:
    if isinstance(shape, dict):
        return (
            masks.frPyObjects(shape, *shape["size"]) if isinstance(shape["counts"], list) else shape
        )
    polygons = [each for each in _numbers(shape) if len(each) >= 6] or [[0.0] * 6]
    height, width = (int(max(max(each[axis::2]) for each in polygons)) + 2 for axis in (1, 0))
    return masks.merge(masks.frPyObjects(polygons, height, width))


def _numbers(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_numbers, value))
    return float(value) if isinstance(value, str) else value
