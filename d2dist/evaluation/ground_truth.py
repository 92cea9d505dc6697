"""A dataset's labels in COCO's format, and the precision of detections on them, by hotcoco."""

import contextlib
import copy
import io
import json
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import coco as coco_module
from detectron2.utils.file_io import PathManager

from d2dist.compat import patched
from d2dist.errors import DataError
from d2dist.evaluation.detections import Detections
from d2dist.loader import coco_files
from d2dist.loader.catalog import dataset_errors_explained

_CONVERTED = "_coco_format.json"
_OF_LVIS_IMAGES = "neg_category_ids", "not_exhaustive_category_ids"
_KEY_OF_TASK = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}
_OF_ANNOTATIONS = "bbox", "area", "iscrowd", "segmentation", "keypoints", "num_keypoints"


def convert(dataset: str, folder: str | None) -> bytes:
    """The labels as they are now, as a COCO file. In `folder`, it replaces stock's cache."""
    # The conversion shifts the keypoints of the records that it gets.
    copies = SimpleNamespace(get=lambda name: copy.deepcopy(DatasetCatalog.get(name)))
    with dataset_errors_explained(), patched(coco_module, DatasetCatalog=copies):
        text = json.dumps(coco_module.convert_to_coco_dict(dataset)).encode()
    if folder:
        PathManager.mkdirs(folder)
        with PathManager.open(f"{folder}/{dataset}{_CONVERTED}", "wb") as file:
            file.write(text)
    return text


@contextlib.contextmanager
def forgetting_conversions() -> Iterator[None]:
    """Stock's evaluator makes its conversion the dataset's `json_file`, for good."""
    known = {name for name, each in MetadataCatalog.items() if each.get("json_file")}
    try:
        yield
    finally:
        for name in MetadataCatalog.keys() - known:
            if str(MetadataCatalog.get(name).get("json_file")).endswith(_CONVERTED):
                del vars(MetadataCatalog.get(name))["json_file"]


def _read(dataset: str, folder: str | None) -> dict[str, Any]:
    with dataset_errors_explained():
        if path := MetadataCatalog.get(dataset).get("json_file"):
            with PathManager.open(str(path), "rb") as file:
                return coco_files.read(file, for_scoring=True)
        converted = io.BytesIO(convert(dataset, folder))
        converted.name = dataset
        return coco_files.read(converted, for_scoring=True)


class GroundTruth:
    """hotcoco gets images and classes numbered from 1 in the order of their ids, of any type."""

    def __init__(self, dataset: str, folder: str | None, *, is_lvis: bool) -> None:
        import hotcoco

        coco, self._dataset, self._is_lvis = _read(dataset, folder), dataset, is_lvis
        self.is_labelled = bool(coco.get("annotations")) if is_lvis else "annotations" in coco
        self.categories = sorted(coco.get("categories", ()), key=lambda each: each["id"])
        self.images = _numbered(each["id"] for each in coco["images"])
        self.classes = _numbered(each["id"] for each in self.categories)
        known = [
            each
            for each in coco.get("annotations", ())
            if each.get("image_id") in self.images and each.get("category_id") in self.classes
        ]
        # For each task, an annotation that cannot be scored in it.
        self._lacking = {
            task: next((each for each in known if not _has(each, key)), None)
            for task, key in _KEY_OF_TASK.items()
        }
        self._keypoints = len(known[0].get("keypoints") or ()) // 3 if known else 0
        self.require(["bbox"])
        self._coco = hotcoco.COCO(
            {
                "images": [self._image(each) for each in coco["images"]],
                "categories": [{"id": n, "name": str(n)} for n in self.classes.values()],
                "annotations": [self._annotation(n, each) for n, each in enumerate(known, 1)],
            }
        )

    def require(self, tasks: Sequence[str], sigmas: Sequence[float] = ()) -> None:
        for task in tasks:
            if each := self._lacking[task]:
                raise DataError(
                    f"Annotation {each['id']} of image {each['image_id']} in {self._dataset} has "
                    f"nothing valid to score {task} against. Repair it, or leave {task} out of the "
                    f"evaluator's tasks."
                )
        if "keypoints" in tasks and self._keypoints not in (0, len(sigmas) or 17):
            raise DataError(
                f"{self._dataset} has {self._keypoints} keypoints an object. Give the evaluator as "
                f"many kpt_oks_sigmas."
            )

    def require_images(self, images: Sequence[Detections]) -> None:
        for each in images:
            if each.image_id not in self.images:
                raise DataError(
                    f"The test loader gave the image {each.image_id!r}, which {self._dataset} "
                    f"lacks. Give the loader and the evaluator the same dataset."
                )

    def matched(
        self, images: Sequence[Detections], ids: dict, task: str, most: int, sigmas: Sequence[float]
    ) -> Any:
        """hotcoco's `COCOeval` of at most `most` detections an image, evaluated and accumulated."""
        import hotcoco

        found = self._results(images, ids, task)
        if self._is_lvis:  # its limit is on an image's detections of all classes
            found = found.cap_detections_per_image(most)
        scorer = hotcoco.COCOeval(self._coco, found, task, lvis_style=self._is_lvis)
        settings = scorer.params
        if task != "keypoints":
            settings.max_dets = [most]
        elif len(sigmas):
            settings.kpt_oks_sigmas = list(sigmas)
        scorer.params = settings
        scorer.evaluate()
        scorer.accumulate()
        return scorer

    def _results(self, images: Sequence[Detections], ids: dict, task: str) -> Any:
        import hotcoco

        if task == "keypoints":
            results = [each for image in images for each in image.results()]
            return self._coco.load_res(
                [self._renumbered(r) for r in results if r["category_id"] in self.classes]
            )
        table = np.concatenate([each.table for each in images])
        numbers = [self.images[each.image_id] for each in images]
        classes = np.array([self.classes.get(ids.get(n), 0) for n in range(max(ids) + 1)])
        table = np.column_stack([np.repeat(numbers, [len(each.table) for each in images]), table])
        table[:, -1] = classes[table[:, -1].astype(int)]
        if task == "bbox":
            return self._coco.load_res(table)
        masks: list[Any] = [mask for each in images for mask in each.masks]
        found = self._coco.load_res(table, segmentation=masks)
        # Whether a mask is small or large goes by its own area, and not by its box's.
        areas = np.asarray(hotcoco.mask.area(masks), np.float64)
        found.update_anns(ids=np.arange(1, len(masks) + 1), area=areas)
        return found

    def _image(self, image: dict[str, Any]) -> dict[str, Any]:
        lists = {
            k: [self.classes[c] for c in image.get(k, ()) if c in self.classes]
            for k in _OF_LVIS_IMAGES
        }
        size = {key: image.get(key) or 0 for key in ("width", "height")}
        return {"id": self.images[image["id"]], "file_name": "", **size, **lists}

    def _annotation(self, number: int, annotation: dict[str, Any]) -> dict[str, Any]:
        keys = [k for k in _OF_ANNOTATIONS if _has(annotation, k)]
        own = {key: annotation[key] for key in (*keys, "image_id", "category_id")}
        return {"id": number, **self._renumbered(own)}

    def _renumbered(self, each: dict[str, Any]) -> dict[str, Any]:
        image, category = self.images[each["image_id"]], self.classes[each["category_id"]]
        return {**each, "image_id": image, "category_id": category}


def _has(annotation: dict[str, Any], key: str) -> bool:
    value = annotation.get(key)
    if key == "bbox":
        return isinstance(value, list) and len(value) == 4 and None not in value
    return value not in (None, [], [[]])


def _numbered(ids: Any) -> dict[Any, int]:
    return {each: number for number, each in enumerate(sorted(set(ids)), 1)}
