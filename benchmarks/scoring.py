"""The time from an evaluation's last image to its score, beside stock's evaluator, on 2 ranks.

It also times what identifies the test, and a report on one checkpoint and on two.
The labels are those of ANNOTATIONS, repeated. Each image gets 100 detections near its objects.
"""

import argparse
import contextlib
import itertools
import json
import logging
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, Instances
from detectron2.utils import comm
from pycocotools import mask as masks

import d2dist
from d2dist import d2compat
from d2dist.compat import patched
from d2dist.evaluation.identity import identify
from d2dist.evaluation.scoring import Results
from d2dist.output_dir.scores import Test
from d2dist.reports import error_report
from d2dist.reports.error_analysis import save_matches

DETECTIONS = 100
_MOST_IN_A_REPORT = 5000  # images a rank


def write_labels(annotations: str, count: int, path: Path) -> None:
    coco = json.loads(Path(annotations).read_text())
    objects: dict[int, list] = {each["id"]: [] for each in coco["images"]}
    for each in coco["annotations"]:
        objects[each["image_id"]].append(each)
    images = list(zip(range(1, count + 1), itertools.cycle(coco["images"])))
    repeated = [{**each, "image_id": n} for n, image in images for each in objects[image["id"]]]
    coco["images"] = [{**image, "id": n} for n, image in images]
    coco["annotations"] = [{**each, "id": n} for n, each in enumerate(repeated, 1)]
    path.write_text(json.dumps(coco))


def detections(record: dict, with_masks: bool) -> tuple[Instances, Iterator[dict]]:
    """With the masks' encodings, which stand in for bitmaps that would take hours to encode."""
    rng, size = np.random.default_rng(record["image_id"]), (record["height"], record["width"])
    objects = record["annotations"] or [{"bbox": [0, 0, 50, 50], "category_id": 0}]
    aims = [objects[n] for n in rng.integers(len(objects), size=DETECTIONS)]
    boxes = np.array([each["bbox"] for each in aims], np.float64)
    boxes += rng.normal(0, 0.12, boxes.shape) * np.tile(boxes[:, 2:], 2)
    boxes = np.abs(boxes)
    encoded = masks.frPyObjects(boxes, *size) if with_masks else []
    boxes[:, 2:] += boxes[:, :2]
    right = [each["category_id"] for each in aims]
    classes = np.where(rng.random(DETECTIONS) < 0.5, right, rng.integers(80, size=DETECTIONS))
    found = Instances(
        size, pred_boxes=Boxes(torch.tensor(boxes)), pred_classes=torch.tensor(classes)
    )
    found.scores = torch.tensor(rng.random(DETECTIONS)).float()
    if with_masks:
        found.pred_masks = np.zeros((DETECTIONS, 1, 1), bool)
    return found, iter(encoded)


def measure(is_stock: bool, labels: Path, with_masks: bool) -> None:
    d2compat.silence_iopath()
    logging.disable(logging.WARNING)
    register_coco_instances("labels", {}, str(labels), "")
    records = DatasetCatalog.get("labels")[comm.get_rank() :: comm.get_world_size()]
    kind: Any = COCOEvaluator if is_stock else d2dist.COCOEvaluator
    evaluator, per_image_s = kind("labels", output_dir=str(labels.parent)), 0.0
    evaluator.reset()
    for record in records:
        found, encoded = detections(record, with_masks)
        with patched(masks, encode=lambda _: [next(encoded)]):  # noqa: B023
            start = time.perf_counter()
            evaluator.process([record], [{"instances": found}])
            per_image_s += (time.perf_counter() - start) / len(records)
    comm.synchronize()
    start = time.perf_counter()
    with contextlib.redirect_stdout(None):
        results = evaluator.evaluate()
    if comm.is_main_process():
        figures = {"seconds": time.perf_counter() - start, "ms an image": 1000 * per_image_s}
        peak_kb = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        figures["peak MB"] = int(peak_kb) / 1024
        figures["AP"] = results["segm" if with_masks else "bbox"]["AP"]
        if not is_stock and len(records) <= _MOST_IN_A_REPORT:
            figures |= seconds_beside_the_score(evaluator, labels.parent / f"report {with_masks}")
        labels.with_name("figures.json").write_text(json.dumps(figures))


def seconds_beside_the_score(evaluator: Any, folder: Path) -> dict[str, float]:
    records, results, times = DatasetCatalog.get("labels"), Results(), [time.perf_counter()]
    results.tests[""] = Test(name="labels", id=identify(records, ["labels"], {}))
    times.append(time.perf_counter())
    results.matched[""] = evaluator, records
    for names in ("a", "bc"):
        for name in names:
            (folder / name).mkdir(parents=True)
            save_matches(results, folder / name)
        error_report.write(folder, {name: folder / name for name in names})
        times.append(time.perf_counter())
    kinds = "s for the identity", "s for a report", "s for one on two"
    return dict(zip(kinds, np.diff(times), strict=True))


def in_new_processes(
    is_stock: bool, labels: Path, with_masks: bool, label: str
) -> dict[str, float]:
    d2dist.launch(measure, 2, args=(is_stock, labels, with_masks), device="cpu")
    figures = json.loads(labels.with_name("figures.json").read_text())
    print(f"{label}: {', '.join(f'{v:.5g} {k}' for k, v in figures.items())}", flush=True)
    return figures


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_labels(args.annotations, args.images, labels := Path(folder, "labels.json"))
        ours = {}
        for task in ("boxes", "masks"):
            stock = in_new_processes(True, labels, task == "masks", f"{task}, stock")
            own = ours[task] = in_new_processes(False, labels, task == "masks", f"{task}, d2dist")
            speed, memory = stock["seconds"] / own["seconds"], own["peak MB"] / stock["peak MB"]
            print(f"{task}: {speed:.1f}x as fast, in {memory:.2f}x the memory")
            print(
                f"{task}: a report takes {own['s for a report'] / stock['seconds']:.2f}x of stock's"
            )
        write_labels(args.annotations, 10 * args.images, labels)
        large = in_new_processes(False, labels, False, "boxes, d2dist, ten times the images")
        print(", ".join(f"{k}: {large[k] / ours['boxes'][k]:.1f}x" for k in ("seconds", "peak MB")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", help="a COCO annotation file")
    parser.add_argument("--images", type=int, default=5000)
    main(parser.parse_args())
