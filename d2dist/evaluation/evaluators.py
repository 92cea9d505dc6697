"""detectron2's COCO and LVIS evaluators, with the same arguments, scores and files, but faster."""

import itertools
import json
import logging
import math
import tempfile
from collections import OrderedDict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from detectron2 import evaluation as stock
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from detectron2.utils.logger import create_small_table
from tabulate import tabulate

from d2dist import d2compat
from d2dist.errors import ConfigError, DataError, require_choice
from d2dist.evaluation.classes import classes_of
from d2dist.evaluation.detections import Detections, line_of, tasks_of, write_json, write_pickle
from d2dist.evaluation.ground_truth import GroundTruth, OnlyStockCanScore, read_labels
from d2dist.evaluation.old_libraries import what_evaluators_need
from d2dist.output_dir.journals import Journal

logger = logging.getLogger(__name__)

_FIELD_OF = {"bbox": "pred_boxes", "segm": "pred_masks", "keypoints": "pred_keypoints"}
_IMAGES_A_PART = 200
_UNLIMITED = 2**31
_THRESHOLD_OF = {"AP50": 0, "AP75": 5}  # the place among the ten thresholds of overlap


class FastEvaluator(stock.DatasetEvaluator):
    """What COCO and LVIS share. What hotcoco cannot score as stock does is left to stock."""

    stocks: ClassVar[type]
    _RESULTS: ClassVar[str]
    _IS_LVIS: ClassVar[bool]

    def __init__(
        self,
        dataset_name: str,
        tasks: Sequence[str] | CfgNode | None = None,
        distributed: bool = True,
        output_dir: str | None = None,
        *,
        max_dets_per_image: int | None = None,
    ) -> None:
        self._dataset, self._distributed, self._folder = dataset_name, distributed, output_dir
        tasks = None if isinstance(tasks, CfgNode) else tasks
        self._tasks = [require_choice("tasks", each, _FIELD_OF) for each in tasks or ()]
        self._stock_options: dict[str, Any] = {"max_dets_per_image": max_dets_per_image}
        self._most = self._limit(max_dets_per_image)
        self._sigmas: Sequence[float] = ()
        self._names = classes_of(dataset_name, with_ids=not self._IS_LVIS)["things"]
        numbers = MetadataCatalog.get(dataset_name).get("thing_dataset_id_to_contiguous_id") or {}
        self._ids = {number: category_id for category_id, number in numbers.items()}
        self.truth = None
        if comm.is_main_process() or not self._distributed:
            self.truth = GroundTruth(dataset_name, output_dir, is_lvis=self._IS_LVIS)
        self.reset()

    def reset(self) -> None:
        self._images: list[Detections] = []  # an image in tiles is here once for each
        self._earlier: dict[Any, Detections] = {}  # from the journal
        self.matches: dict[str, Any] = {}  # hotcoco's, by task, for a report
        self._journal: Journal | None = None

    def keep_journal(self, journal: Journal) -> set:
        """Note each image in `journal`. Returns the ids that the main rank finds in it."""
        self._journal = journal
        for line in journal.lines() if comm.is_main_process() else ():
            try:
                image = Detections.from_line(line, self._id_of)
            except (ValueError, KeyError, TypeError):  # a full disk has cut it short
                continue
            self._earlier[image.image_id] = image
        return set(self._earlier)

    def process(self, inputs: Sequence[dict], outputs: Sequence[dict]) -> None:
        by_image: dict[Any, list[Detections]] = {}
        for record, output in zip(inputs, outputs, strict=False):
            if "instances" in output or "proposals" in output:
                self._images.append(part := self._detections(record, output))
                by_image.setdefault(part.image_id, []).append(part)
        for parts in by_image.values():
            if self._journal and all(part.proposals is None for part in parts):
                self._journal.append(line_of(parts))

    def evaluate(self, img_ids: Iterable | None = None) -> dict[str, dict[str, float]]:
        """The scores by task, of all images or of those in `img_ids`."""
        images = self._gathered() if self._distributed else self._images
        if self.truth is None:
            return {}
        repeated = {each.image_id for each in images}
        images = [each for each in self._earlier.values() if each.image_id not in repeated] + images
        if not images:
            logger.warning("The evaluator got no predictions.")
            return {}
        only = None if img_ids is None else set(map(_plain, img_ids))
        self.matches = {}
        try:
            return self._scores_by_task(self.truth, images, only)
        except OnlyStockCanScore as reason:
            logger.info(f"detectron2's own evaluator scores {self._dataset}, because of {reason}.")
        self.matches = {}
        return self._stock_scores(self.truth, images, only)

    def _scores_by_task(
        self, truth: GroundTruth, images: list[Detections], only: Collection | None
    ) -> dict[str, dict[str, float]]:
        if any(each.proposals is not None for each in images):
            raise OnlyStockCanScore("proposals")
        self._write(images)
        if not truth.is_labelled:
            logger.info(f"{self._dataset} has no annotations, so there is no score.")
            return {}
        truth.require_images(images)
        truth.require(self._tasks or tasks_of(images), self._sigmas, only)
        if absent := set(self._tasks) - set(tasks_of(images)):
            raise ConfigError(
                f"The model predicts no {absent.pop()}. Remove that from the evaluator's tasks."
            )
        found = [each for each in images if len(each.table)]
        tasks = sorted(self._tasks) or tasks_of(found) or ["bbox"]
        return OrderedDict((task, self._scores(truth, found, task, only)) for task in tasks)

    def _stock_scores(
        self, truth: GroundTruth, images: list[Detections], only: Collection | None
    ) -> dict[str, dict[str, float]]:
        """Stock's evaluator writes the files too. It reads a copy of the tidied labels."""
        with tempfile.NamedTemporaryFile(suffix=".json") as file, what_evaluators_need():
            Path(file.name).write_text(json.dumps(read_labels(self._dataset, None)))
            metadata = MetadataCatalog.get(file.name).set(json_file=file.name)
            if len(self._names) == len(truth.classes):
                metadata.thing_classes = self._names
            if self._ids:
                numbers = {category_id: number for number, category_id in self._ids.items()}
                metadata.thing_dataset_id_to_contiguous_id = numbers
            try:
                arguments = file.name, self._tasks or None, False, self._folder
                evaluator = self.stocks(*arguments, **self._stock_options)
            except ImportError as error:
                raise ConfigError(
                    f"Only stock's evaluator can score this on {self._dataset}, and it needs "
                    f"`pip install {error.name}`."
                ) from None
            finally:
                MetadataCatalog.remove(file.name)
            d2compat.set_predictions(evaluator, [each.as_stocks() for each in images])
            return evaluator.evaluate() if only is None else evaluator.evaluate(sorted(only))

    def _gathered(self) -> list[Detections]:
        """All ranks' images, on the main rank. They come in parts, as `gather` copies a lot."""
        own = [] if comm.is_main_process() else self._images
        images = list(self._images)
        parts = [
            comm.gather(own[start : start + _IMAGES_A_PART])
            for start in range(0, max(comm.all_gather(len(own))), _IMAGES_A_PART)
        ]
        for of_one_rank in zip(*parts, strict=True):  # in the ranks' order, as stock has them
            images.extend(itertools.chain(*of_one_rank))
        return images

    def _id_of(self, number: int) -> Any:
        """Without ids in the metadata, stock takes LVIS's to start at 1, and COCO's at 0."""
        return self._ids[number] if self._ids else number + self._IS_LVIS

    def _detections(self, record: dict, output: dict) -> Detections:
        if "image_id" not in record:
            raise DataError(f"The records of {self._dataset} need an image_id to be scored.")
        image_id, tasks, results = _plain(record["image_id"]), [], []
        if "instances" in output:
            instances = output["instances"].to("cpu")
            tasks = [k for k, field in _FIELD_OF.items() if k == "bbox" or instances.has(field)]
            tasks = [each for each in tasks if not (self._IS_LVIS and each == "keypoints")]
            results = instances_to_coco_json(instances, image_id)
        try:
            image = Detections.of(image_id, tuple(tasks), results, self._id_of)
        except KeyError as error:
            raise ConfigError(
                f"The model has predicted class number {error}, but {self._dataset} has only "
                f"{len(self._ids)} classes. Correct the model's num_classes."
            ) from None
        if "proposals" in output:
            return image._replace(proposals=output["proposals"].to("cpu"))
        return image

    def _write(self, images: list[Detections]) -> None:
        if folder := self._folder:
            PathManager.mkdirs(folder)
            logger.info(f"Saving results to {folder}/{self._RESULTS}")
            writers = {"instances_predictions.pth": write_pickle, self._RESULTS: write_json}
            for name, write in writers.items():
                with PathManager.open(f"{folder}/{name}", "wb") as file:
                    write(images, file)

    def _scores(
        self, truth: GroundTruth, images: list[Detections], task: str, only: Collection | None
    ) -> dict[str, float]:
        sizes = ["APm", "APl"] if task == "keypoints" else ["APs", "APm", "APl"]
        if not images:
            logger.warning("The model has found nothing.")
            names = ["AP", *_THRESHOLD_OF, *sizes, *["APr", "APc", "APf"] * self._IS_LVIS]
            return dict.fromkeys(names, math.nan)
        self.matches[task] = truth.matched(
            images, self._id_of, task, self._most, self._sigmas, only
        )
        # By threshold, recall, class and size.
        precision = np.asarray(self.matches[task].eval["precision"])[..., -1]
        of_all_sizes = precision[..., 0]
        scores = {"AP": self._mean(of_all_sizes)}
        scores |= {name: self._mean(of_all_sizes[n]) for name, n in _THRESHOLD_OF.items()}
        scores |= {name: self._mean(precision[..., n]) for n, name in enumerate(sizes, 1)}
        logger.info(f"Evaluation results for {task}:\n{create_small_table(scores)}")
        return scores | self._by_class(truth, of_all_sizes, task)

    def _mean(self, precision: np.ndarray) -> float:
        """Where there is no object, stock gives NaN for COCO, and -100 for LVIS."""
        known = precision[precision > -1]
        return float(100 * known.mean()) if known.size else -100.0 if self._IS_LVIS else math.nan

    def _by_class(self, truth: GroundTruth, precision: np.ndarray, task: str) -> dict[str, float]:
        raise NotImplementedError

    def _limit(self, max_dets_per_image: int | None) -> int:
        raise NotImplementedError


class COCOEvaluator(FastEvaluator):
    """detectron2's `COCOEvaluator`. It caches no labels."""

    stocks, _RESULTS, _IS_LVIS = stock.COCOEvaluator, "coco_instances_results.json", False

    def __init__(
        self,
        dataset_name: str,
        tasks: Sequence[str] | CfgNode | None = None,
        distributed: bool = True,
        output_dir: str | None = None,
        *,
        max_dets_per_image: int | None = None,
        use_fast_impl: bool = True,
        kpt_oks_sigmas: Sequence[float] = (),
        allow_cached_coco: bool = True,
    ) -> None:
        super().__init__(
            dataset_name, tasks, distributed, output_dir, max_dets_per_image=max_dets_per_image
        )
        self._sigmas = tuple(kpt_oks_sigmas)
        if isinstance(tasks, CfgNode) and not self._sigmas:
            self._sigmas = tuple(tasks.TEST.KEYPOINT_OKS_SIGMAS)
        self._stock_options |= {"use_fast_impl": use_fast_impl, "kpt_oks_sigmas": self._sigmas}

    def _limit(self, max_dets_per_image: int | None) -> int:
        """Stock sorts the limit in among 1 and 10, and takes the last."""
        return 100 if max_dets_per_image is None else max(10, max_dets_per_image)

    def _by_class(self, truth: GroundTruth, precision: np.ndarray, task: str) -> dict[str, float]:
        if len(self._names) < 2:
            return {}
        ids = self._ids or {number: number for number in range(len(self._names))}
        own = [truth.classes.get(ids.get(number)) for number in range(len(self._names))]
        if None in own and len(own) == len(truth.classes):  # stock goes by the order
            own = list(truth.classes.values())
        scores = [self._mean(precision[..., n - 1]) if n else math.nan for n in own]
        table = tabulate(
            zip(self._names, scores, strict=True),
            ["category", "AP"],
            "pipe",
            ".3f",
            disable_numparse=[0],
        )
        logger.info(f"Per-category {task} AP:\n{table}")
        return {f"AP-{name}": score for name, score in zip(self._names, scores, strict=True)}


class LVISEvaluator(FastEvaluator):
    """detectron2's `LVISEvaluator`. It does not need the `lvis` package."""

    stocks, _RESULTS, _IS_LVIS = stock.LVISEvaluator, "lvis_instances_results.json", True

    def _limit(self, max_dets_per_image: int | None) -> int:
        most = max_dets_per_image or 300
        return most if most > 0 else _UNLIMITED

    def _by_class(self, truth: GroundTruth, precision: np.ndarray, task: str) -> dict[str, float]:
        frequencies = np.array([each.get("frequency") for each in truth.categories])
        return {f"AP{each}": self._mean(precision[..., frequencies == each]) for each in "rcf"}


def _plain(image_id: Any) -> Any:
    return image_id.item() if hasattr(image_id, "item") else image_id
