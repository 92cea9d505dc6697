"""Where a model's detections go wrong on a test set. hotcoco does the matching."""

import filecmp
import json
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from d2dist.errors import printable
from d2dist.evaluation.scoring import Results

IOU = 0.5
_TASKS = "bbox", "segm"
_RESAMPLES = 200

Judged = list[tuple[dict[str, Any], bool]]  # COCO annotations, and whether each has a match


class OperatingPoint(NamedTuple):
    f1: float
    threshold: float


def save_matches(results: Results, place: Path) -> None:
    """Keep each test set's labels and detections in `place`, for `Analysis.all_in`."""
    for number, (word, (evaluator, records)) in enumerate(results.matched.items()):
        truth: Any = evaluator.truth
        paths = {r["image_id"]: r.get("file_name") for r in records}
        for task in filter(evaluator.matches.__contains__, _TASKS):
            (folder := place / f"{number}-{task}").mkdir()
            matches = evaluator.matches[task]
            matches.coco_gt.save(str(folder / "labels.json"))
            matches.coco_dt.save(str(folder / "detections.json"))
            facts = {
                "test": results.tests[word],
                "task": task,
                "is_lvis": evaluator.stocks.__name__.startswith("LVIS"),
                "most": matches.params.max_dets,
                "names": [printable(category.get("name")) for category in truth.categories],
                "paths": [
                    paths.get(image) and str(Path(paths[image]).absolute())
                    for image in truth.images
                ],
            }
            (folder / "facts.json").write_text(json.dumps(facts))


@dataclass
class Analysis:
    """One checkpoint on one test, for boxes or for masks. Images and classes count from 1."""

    folder: Path
    test: dict[str, str]
    task: str
    is_lvis: bool
    most: list[int]  # detections an image
    names: list[str]
    paths: list[str | None]

    @classmethod
    def all_in(cls, place: Path) -> list["Analysis"]:
        files = sorted(place.glob("*/facts.json"))
        return [cls(file.parent, **json.loads(file.read_bytes())) for file in files]

    @cached_property
    def matches(self) -> Any:
        """hotcoco's `COCOeval`."""
        import hotcoco

        labels = json.loads((self.folder / "labels.json").read_bytes())
        labels["categories"] = [{"id": n, "name": name} for n, name in enumerate(self.names, 1)]
        found = hotcoco.COCO(str(self.folder / "detections.json"))
        matches = hotcoco.COCOeval(hotcoco.COCO(labels), found, self.task, lvis_style=self.is_lvis)
        settings = matches.params  # without the sizes, which would take most of the time
        settings.max_dets = self.most
        settings.area_rng, settings.area_rng_lbl = settings.area_rng[:1], ["all"]
        matches.params = settings
        matches.evaluate()
        matches.accumulate()
        return matches

    def ap(self, number: int | None = None, *, at_50: bool = False) -> float:
        """Of one class or of all, in percent. NaN where there is no object."""
        precision = self._precision[:1] if at_50 else self._precision
        precision = precision if number is None else precision[..., number - 1]
        return 100 * float(precision[precision > -1].mean()) if (precision > -1).any() else np.nan

    def curve(self, overlap: int, number: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Recall and precision at one of COCO's ten overlaps, of one class or on average."""
        precision = self._precision[overlap]
        classes = precision[0] > -1 if number is None else [number - 1]
        return np.linspace(0, 1, len(precision)), precision[:, classes].mean(axis=1)

    def objects(self, number: int | None = None) -> int:
        return len(self._objects) if number is None else int((self._objects[:, 0] == number).sum())

    def best_f1(self, number: int | None = None) -> OperatingPoint:
        """The highest F1 that a threshold on the score gives, of one class or of all together."""
        scores, classes, is_right, _ = self._detections.T
        own = slice(None) if number is None else classes == number
        scores, hits = scores[own], np.cumsum(is_right[own])
        if not (len(scores) and self.objects(number)):
            return OperatingPoint(0.0 if self.objects(number) else np.nan, np.nan)
        f1 = 2 * hits / (np.arange(1, len(scores) + 1) + self.objects(number))
        f1[:-1][scores[:-1] == scores[1:]] = -1  # no threshold parts equal scores
        return OperatingPoint(float(f1.max()), float(scores[f1.argmax()]))

    @cached_property
    def threshold(self) -> float:
        """The one of the best F1, at which the confusion matrix and the images are judged."""
        return float(np.nan_to_num(self.best_f1().threshold))

    def judged(self, image: int) -> tuple[Judged, Judged]:
        """The labels and the detections of an image, at the threshold.

        The surest detections are matched first, so those below the threshold change no match above.
        """
        statuses = self._statuses
        labels, found = (
            coco.load_anns([n for n in coco.get_ann_ids([image]) if n in statuses[key]])
            for coco, key in [
                (self.matches.coco_gt, "gt_status"),
                (self.matches.coco_dt, "dt_status"),
            ]
        )
        found = [one for one in found if one["score"] >= self.threshold]
        hit = {statuses["dt_match"].get(one["id"]) for one in found}
        return (
            [(label, label["id"] in hit) for label in labels],
            [(one, statuses["dt_status"][one["id"]] == "tp") for one in found],
        )

    def worst_images(self, count: int) -> list[int]:
        """Those with the most false and missed objects."""
        scores, _, is_right, images = self._detections.T
        mistakes = Counter(self._objects[:, 1].tolist())  # each is missed until a detection hits it
        kept = scores >= self.threshold
        mistakes.update(images[kept & (is_right == 0)].astype(int).tolist())
        mistakes.subtract(images[kept & (is_right == 1)].astype(int).tolist())
        return sorted(+mistakes, key=lambda n: (-mistakes[n], n))[:count]

    def confusion(self, most: int) -> tuple[list[str], np.ndarray]:
        """The classes that are most often confused, and their counts. The background is last."""
        matrix = self.matches.confusion_matrix(IOU, min_score=self.threshold)["matrix"].astype(int)
        between = matrix[:-1, :-1] - np.diag(matrix.diagonal()[:-1])
        seen = np.flatnonzero((matrix.sum(0) + matrix.sum(1))[:-1])
        kept = sorted(sorted(seen, key=lambda n: -between[n].sum() - between[:, n].sum())[:most])
        return [self.names[n] for n in kept], matrix[np.ix_([*kept, -1], [*kept, -1])]

    def has_the_labels_of(self, other: "Analysis") -> bool:
        own, others = (analysis.folder / "labels.json" for analysis in (self, other))
        return filecmp.cmp(own, others, shallow=False) and self.most == other.most

    def difference_from(self, baseline: "Analysis") -> dict[str, Any]:
        """hotcoco's comparison, with intervals from resampling the images."""
        import hotcoco

        return hotcoco.compare(baseline.matches, self.matches, n_bootstrap=_RESAMPLES, seed=0)

    @cached_property
    def _precision(self) -> np.ndarray:
        """By overlap, recall and class."""
        return np.asarray(self.matches.eval["precision"])[..., 0, -1]

    @cached_property
    def _statuses(self) -> dict[str, Any]:
        return self.matches.image_diagnostics(IOU, -np.inf)

    @cached_property
    def _objects(self) -> np.ndarray:
        """The class and the image of each object that counts."""
        labels = self.matches.coco_gt.load_anns(list(self._statuses["gt_status"]))
        return np.array([(one["category_id"], one["image_id"]) for one in labels]).reshape(-1, 2)

    @cached_property
    def _detections(self) -> np.ndarray:
        """Of each that counts, the surest first: score, class, whether it is right, and image."""
        statuses = self._statuses["dt_status"]
        found = self.matches.coco_dt.load_anns(list(statuses))
        rows = [
            (one["score"], one["category_id"], statuses[one["id"]] == "tp", one["image_id"])
            for one in found
        ]
        table = np.array(rows, float).reshape(-1, 4)
        return table[np.argsort(-table[:, 0])]
