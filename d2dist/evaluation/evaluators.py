"""detectron2's COCO and LVIS evaluators, with the same arguments, scores and files, but faster."""

import itertools
import logging
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from detectron2 import evaluation as stock
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from detectron2.utils.logger import create_small_table
from tabulate import tabulate

from d2dist.errors import ConfigError, DataError, require_choice
from d2dist.evaluation.classes import classes_of
from d2dist.evaluation.detections import Detections, write_json, write_pickle
from d2dist.evaluation.ground_truth import GroundTruth
from d2dist.loader import coco_files
from d2dist.output_dir.journals import Journal

logger = logging.getLogger(__name__)

_FIELD_OF = {"bbox": "pred_boxes", "segm": "pred_masks", "keypoints": "pred_keypoints"}
_IMAGES_A_PART = 200
_MOST_CLASSES = 100_000  # of a dataset that does not list them
_THRESHOLD_OF = {"AP50": 0, "AP75": 5}  # the place among the ten thresholds of overlap


class FastEvaluator(stock.DatasetEvaluator):
    """What COCO and LVIS share. Proposals are left to stock's evaluator."""

    stocks: ClassVar[type]
    _RESULTS: ClassVar[str]
    _IS_LVIS: ClassVar[bool]

    def __init__(
        self,
        dataset_name: str,
        tasks: Sequence[str] | None = None,
        distributed: bool = True,
        output_dir: str | None = None,
        *,
        max_dets_per_image: int | None = None,
    ) -> None:
        self._dataset, self._distributed, self._folder = dataset_name, distributed, output_dir
        self._tasks = [require_choice("tasks", each, _FIELD_OF) for each in tasks or ()]
        self._most = max_dets_per_image or 300  # LVIS's default. COCO's evaluator passes its own
        self._sigmas: Sequence[float] = ()
        classes = classes_of(self._dataset, with_ids=not self._IS_LVIS)
        self._names = classes["things"]
        # Without ids in the metadata, stock takes LVIS's to start at 1, and COCO's at 0.
        numbers = range(self._IS_LVIS, self._IS_LVIS + (len(self._names) or _MOST_CLASSES))
        self._ids = dict(enumerate(classes["ids"] or numbers))
        self.truth = None
        if comm.is_main_process() or not self._distributed:
            self.truth = GroundTruth(dataset_name, output_dir, is_lvis=self._IS_LVIS)
        self.reset()

    def reset(self) -> None:
        self._images: dict[Any, Detections] = {}
        self.matches: dict[str, Any] = {}  # hotcoco's, by task, for a report
        self._of_proposals: Any = None
        self._journal: Journal | None = None

    def keep_journal(self, journal: Journal) -> set:
        """Note each image in `journal`. Returns the ids that the main rank finds in it."""
        self._journal = journal
        for line in journal.lines() if comm.is_main_process() else ():
            try:
                image = Detections.from_line(line, self._ids)
            except (ValueError, KeyError, TypeError):  # a full disk has cut it short
                continue
            self._images[image.image_id] = image
        return set(self._images)

    def process(self, inputs: Sequence[dict], outputs: Sequence[dict]) -> None:
        for record, output in zip(inputs, outputs, strict=True):
            if "proposals" in output:
                self._stock_evaluator().process([record], [output])
            elif "instances" in output:
                image = self._detections(record, output["instances"].to("cpu"))
                self._images[image.image_id] = image
                if self._journal:
                    self._journal.append(image.as_line())

    def evaluate(self) -> dict[str, dict[str, float]]:
        has_proposals = self._of_proposals is not None
        if any(comm.all_gather(has_proposals)) if self._distributed else has_proposals:
            return self._stock_evaluator().evaluate()
        images = list((self._gathered() if self._distributed else self._images).values())
        if self.truth is None:
            return {}
        if not images:
            logger.warning("The evaluator got no predictions.")
            return {}
        self._write(images)
        if not self.truth.is_labelled:
            logger.info(f"{self._dataset} has no annotations, so there is no score.")
            return {}
        self.truth.require_images(images)
        self.truth.require(self._tasks or images[0].tasks, self._sigmas)
        if absent := set(self._tasks) - set(images[0].tasks):
            raise ConfigError(
                f"The model predicts no {absent.pop()}. Remove that from the evaluator's tasks."
            )
        has_found = any(len(each.table) for each in images)
        tasks = self._tasks or (images[0].tasks if has_found else ["bbox"])
        return OrderedDict(
            (task, self._scores(self.truth, images, task, has_found)) for task in sorted(tasks)
        )

    def _gathered(self) -> dict[Any, Detections]:
        """All ranks' images, on the main rank. They come in parts, as `gather` copies a lot."""
        own = [] if comm.is_main_process() else list(self._images.items())
        images = dict(self._images)
        parts = [
            comm.gather(own[start : start + _IMAGES_A_PART])
            for start in range(0, max(comm.all_gather(len(own))), _IMAGES_A_PART)
        ]
        for of_one_rank in zip(*parts, strict=True):  # in the ranks' order, as stock has them
            images.update(itertools.chain(*of_one_rank))
        return images

    def _detections(self, record: dict, instances: Any) -> Detections:
        if "image_id" not in record:
            raise DataError(f"The records of {self._dataset} need an image_id to be scored.")
        image_id = record["image_id"]
        image_id = image_id.item() if hasattr(image_id, "item") else image_id
        tasks = tuple(k for k, field in _FIELD_OF.items() if k == "bbox" or instances.has(field))
        tasks = tuple(each for each in tasks if not (self._IS_LVIS and each == "keypoints"))
        try:
            results = instances_to_coco_json(instances, image_id)
            return Detections.of(image_id, tasks, results, self._ids)
        except KeyError as error:
            raise ConfigError(
                f"The model has predicted class number {error}, but {self._dataset} has only "
                f"{len(self._ids)} classes. Correct the model's num_classes."
            ) from None

    def _write(self, images: list[Detections]) -> None:
        if folder := self._folder:
            PathManager.mkdirs(folder)
            logger.info(f"Saving results to {folder}/{self._RESULTS}")
            writers = {"instances_predictions.pth": write_pickle, self._RESULTS: write_json}
            for name, write in writers.items():
                with PathManager.open(f"{folder}/{name}", "wb") as file:
                    write(images, file)

    def _scores(
        self, truth: GroundTruth, images: list[Detections], task: str, has_found: bool
    ) -> dict[str, float]:
        sizes = ["APm", "APl"] if task == "keypoints" else ["APs", "APm", "APl"]
        if not has_found:
            logger.warning("The model has found nothing.")
            names = ["AP", *_THRESHOLD_OF, *sizes, *["APr", "APc", "APf"] * self._IS_LVIS]
            return dict.fromkeys(names, math.nan)
        self.matches[task] = truth.matched(images, self._ids, task, self._most, self._sigmas)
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

    def _stock_evaluator(self) -> Any:
        if self._of_proposals is None:
            arguments = self._dataset, self._tasks or None, self._distributed, self._folder
            with coco_files.tidied(for_scoring=True):
                self._of_proposals = self.stocks(*arguments)
            self._of_proposals.reset()
        return self._of_proposals


class COCOEvaluator(FastEvaluator):
    """detectron2's `COCOEvaluator`. It has no use for `use_fast_impl`, and caches no labels."""

    stocks, _RESULTS, _IS_LVIS = stock.COCOEvaluator, "coco_instances_results.json", False

    def __init__(
        self,
        dataset_name: str,
        tasks: Sequence[str] | None = None,
        distributed: bool = True,
        output_dir: str | None = None,
        *,
        max_dets_per_image: int | None = None,
        use_fast_impl: bool = True,
        kpt_oks_sigmas: Sequence[float] = (),
        allow_cached_coco: bool = True,
    ) -> None:
        most = max(10, max_dets_per_image or 100)  # stock sorts the limit in among 1 and 10
        super().__init__(dataset_name, tasks, distributed, output_dir, max_dets_per_image=most)
        self._sigmas = tuple(kpt_oks_sigmas)

    def _by_class(self, truth: GroundTruth, precision: np.ndarray, task: str) -> dict[str, float]:
        if len(self._names) < 2:
            return {}
        own = [truth.classes.get(self._ids.get(number)) for number in range(len(self._names))]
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

    def _by_class(self, truth: GroundTruth, precision: np.ndarray, task: str) -> dict[str, float]:
        frequencies = np.array([each.get("frequency") for each in truth.categories])
        return {f"AP{each}": self._mean(precision[..., frequencies == each]) for each in "rcf"}
