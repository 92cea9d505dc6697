"""A dataset's labels in COCO's format, and the precision of detections on them, by hotcoco."""

import contextlib
import copy
import io
import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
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
_BEYOND_ALL_SIZES = 1e11  # an object of this area is ignored, and can still be matched once
_REFUSALS = ValueError, TypeError, KeyError, OverflowError, RuntimeError  # hotcoco's


class OnlyStockCanScore(Exception):
    """hotcoco refuses this input, or would give another score. The message names the input."""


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


def read_labels(dataset: str, folder: str | None) -> dict[str, Any]:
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

        coco, self._dataset, self._is_lvis = read_labels(dataset, folder), dataset, is_lvis
        self.is_labelled = bool(coco.get("annotations")) if is_lvis else "annotations" in coco
        images, categories = (_by_id(coco.get(key, ())) for key in ("images", "categories"))
        self.categories = list(categories.values())
        self.images, self.classes = _numbered(images), _numbered(categories)
        known = [
            each
            for each in coco.get("annotations", ())
            if each.get("image_id") in self.images
            and each.get("category_id") in self.classes
            and (not is_lvis or 0 < each["area"] < math.inf)
        ]
        self._keypoints = next((len(a["keypoints"]) // 3 for a in known if a.get("keypoints")), 0)
        for each in known if self._keypoints else ():
            if not each.get("keypoints") and each.get("num_keypoints") == 0:
                each["keypoints"] = [0] * (3 * self._keypoints)
        # For each task, the images with an annotation that cannot be scored in it, and its id.
        self._lacking = {
            task: {each["image_id"]: each["id"] for each in known if not _has(each, key)}
            for task, key in _KEY_OF_TASK.items()
        }
        self.require(["bbox"])
        self._coco: Any = None
        with contextlib.suppress(*_REFUSALS):
            self._coco = hotcoco.COCO(
                {
                    "images": [self._image(each) for each in images.values()],
                    "categories": [{"id": n, "name": str(n)} for n in self.classes.values()],
                    "annotations": [self._annotation(n, each) for n, each in enumerate(known, 1)],
                }
            )

    def require(
        self, tasks: Sequence[str], sigmas: Sequence[float] = (), only: Collection | None = None
    ) -> None:
        """Raises if the labels of all images, or of those in `only`, are unfit for `tasks`."""
        for task in tasks:
            for image_id, annotation_id in self._lacking[task].items():
                if only is None or image_id in only:
                    raise DataError(
                        f"Annotation {annotation_id} of image {image_id} in {self._dataset} has "
                        f"nothing valid to score {task} against. Repair it, or leave {task} out "
                        f"of the evaluator's tasks."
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
        self,
        images: Sequence[Detections],
        id_of: Callable,
        task: str,
        most: int,
        sigmas: Sequence[float],
        only: Collection | None,
    ) -> Any:
        """hotcoco's `COCOeval` of at most `most` detections an image, evaluated and accumulated."""
        import hotcoco

        if self._coco is None:
            raise OnlyStockCanScore("labels that hotcoco refuses")
        try:
            found = self._results(images, id_of, task, most)
            scorer = hotcoco.COCOeval(self._coco, found, task, lvis_style=self._is_lvis)
            settings = scorer.params
            if task != "keypoints":
                settings.max_dets = [most]
            elif len(sigmas):
                settings.kpt_oks_sigmas = list(sigmas)
            if only is not None:
                settings.img_ids = [n for image_id, n in self.images.items() if image_id in only]
            scorer.params = settings
            scorer.evaluate()
            scorer.accumulate()
        except _REFUSALS as error:
            raise OnlyStockCanScore(f"what hotcoco refuses ({error})") from None
        return scorer

    def _results(self, images: Sequence[Detections], id_of: Callable, task: str, most: int) -> Any:
        import hotcoco

        table = np.concatenate([each.table for each in images])
        # Here the result depends on which of its two scorers stock uses.
        if not self._is_lvis and (np.isnan(table).any() or np.isinf(table[:, :4]).any()):
            raise OnlyStockCanScore("scores or boxes that are not finite")
        if task == "keypoints":
            results = [each for image in images for each in image.results()]
            if not math.isfinite(sum(sum(each["keypoints"]) for each in results)):
                raise OnlyStockCanScore("keypoints that are not finite")
            return self._coco.load_res(
                [self._renumbered(r) for r in results if r["category_id"] in self.classes]
            )
        numbers = [self.images[each.image_id] for each in images]
        table = np.column_stack([np.repeat(numbers, [len(each.table) for each in images]), table])
        predicted, places = np.unique(table[:, -1].astype(int), return_inverse=True)
        table[:, -1] = np.array([self.classes.get(id_of(n), 0) for n in predicted.tolist()])[places]
        masks: list[Any] = [mask for each in images for mask in each.masks if task == "segm"]
        # Whether a mask is small or large goes by its own area, and not by its box's.
        with np.errstate(invalid="ignore"):
            areas = np.asarray(
                hotcoco.mask.area(masks) if masks else table[:, 3] * table[:, 4], "d"
            )
        if self._is_lvis:
            rows = _rows_for_lvis(table, areas, most)
            table, areas, masks = table[rows], areas[rows], masks and [masks[row] for row in rows]
            table[np.isnan(table[:, 5]), 5] = -math.inf  # lvis ranks these last
            if masks:  # which count even if their boxes are not finite
                table[:, 1:5] = np.nan_to_num(table[:, 1:5], posinf=0, neginf=0)
        if task == "bbox":
            return self._coco.load_res(table)
        found = self._coco.load_res(table, segmentation=masks)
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
        own["iscrowd"] = int(bool(own["iscrowd"]) and not self._is_lvis)
        if self._is_lvis and annotation.get("ignore"):  # pycocotools has no use for this key
            own["area"] = _BEYOND_ALL_SIZES
        return {"id": number, **self._renumbered(own)}

    def _renumbered(self, each: dict[str, Any]) -> dict[str, Any]:
        image, category = self.images[each["image_id"]], self.classes[each["category_id"]]
        return {**each, "image_id": image, "category_id": category}


def _has(annotation: dict[str, Any], key: str) -> bool:
    value = annotation.get(key)
    if key == "bbox":
        return isinstance(value, list) and len(value) == 4 and None not in value
    return value not in (None, [], [[]])


def _by_id(entries: Sequence[dict[str, Any]]) -> dict[Any, dict[str, Any]]:
    """In the order of the ids. Of two entries with one id, stock keeps the last."""
    return {each["id"]: each for each in sorted(entries, key=lambda each: each["id"])}


def _numbered(ids: Collection) -> dict[Any, int]:
    return {each: number for number, each in enumerate(ids, 1)}


def _rows_for_lvis(table: np.ndarray, areas: np.ndarray, most: int) -> np.ndarray:
    """lvis keeps an image's `most` best detections of all classes, and then those with an area."""
    order = np.argsort(table[:, 0], kind="stable")
    images = np.split(order, np.flatnonzero(np.diff(table[order, 0])) + 1)
    for number, rows in enumerate(images):
        if len(rows) > most:  # by Python's sort, which places NaN as it does in lvis
            scores = table[rows, 5].tolist()
            best = sorted(range(len(rows)), key=scores.__getitem__, reverse=True)
            images[number] = rows[best[:most]]
    kept = np.concatenate(images)
    return kept[(areas[kept] > 0) & (areas[kept] < math.inf)]
