"""d2dist's evaluators give the scores and the files of detectron2's, with pycocotools and lvis."""

import json
import uuid

import numpy as np
import pytest
import torch
from detectron2 import evaluation as stock
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.structures import Boxes, Instances
from pycocotools import mask as masks

import d2dist
from d2dist import d2compat
from d2dist.loader.catalog import dataset_errors_explained
from tests.conftest import needs_module

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # in detectron2

EDGE, CLASS_IDS = 128, [2, 3, 7, 9]


def filled(box):
    mask, (left, top, right, bottom) = np.zeros((EDGE, EDGE), bool), np.maximum(box, 0).astype(int)
    mask[top:bottom, left + 1 : right] = True
    return mask


def draw_labels(rng, crowds):
    images, annotations = [], []
    for image_id in rng.permutation(12).tolist():
        own = rng.choice(CLASS_IDS[:-1], rng.choice([0, 1, 3, 6])).tolist()
        images.append({"id": image_id, "width": EDGE, "height": EDGE, "file_name": "a.jpg"})
        images[-1]["neg_category_ids"] = [
            c for c in CLASS_IDS if c not in own and rng.random() < 0.6
        ]
        images[-1]["not_exhaustive_category_ids"] = [c for c in set(own) if rng.random() < 0.2]
        for category in own:
            x, y = rng.integers(0, 20, 2).tolist()
            w, h = rng.choice([8, 32, 50, 96, 105], 2).tolist()
            shape = [[x, y, x + w, y, x + w, y + h, x + w / 4, y + h]]
            if is_crowd := crowds and rng.random() < 0.2:
                shape = masks.encode(
                    np.asfortranarray(filled(np.array([x, y, x + w, y + h])), "u1")
                )
                shape["counts"] = shape["counts"].decode()
            points = np.column_stack([rng.integers(0, 99, (3, 2)), rng.choice([0, 2], 3)])
            annotations.append(
                {"id": len(annotations) + 1, "image_id": image_id, "category_id": category}
                | {"bbox": [x, y, w, h], "area": w * h, "iscrowd": int(is_crowd)}
                | {"segmentation": shape, "keypoints": points.ravel().tolist()}
                | {"num_keypoints": int(np.count_nonzero(points[:, 2]))}
            )
    categories = [
        {"id": n, "name": f"c{n}", "frequency": f} for n, f in zip(CLASS_IDS, "fcrf", strict=True)
    ]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def draw_detections(rng, coco, image_id):
    """Near misses, duplicates, wrong classes and many equal scores."""
    own = [each for each in coco["annotations"] if each["image_id"] == image_id]
    aims = rng.choice(own * 5 + coco["annotations"][:3], rng.choice([0, 4, 30, 120]))
    boxes = np.array([each["bbox"] for each in aims], "f4").reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    boxes += rng.choice([0, 0, 1, -1.5, 3], boxes.shape)
    points = np.array([each["keypoints"] for each in aims], "f4").reshape(-1, 3, 3)
    classes = [CLASS_IDS.index(each["category_id"]) for each in aims]
    return Instances(
        (EDGE, EDGE),
        pred_boxes=Boxes(torch.tensor(boxes)),
        scores=torch.tensor(rng.integers(1, 9, len(aims)) / 10).float(),
        pred_classes=torch.tensor(np.where(rng.random(len(aims)) < 0.2, 3, classes)).long(),
        pred_masks=torch.tensor(np.array(list(map(filled, boxes)), bool).reshape(-1, EDGE, EDGE)),
        pred_keypoints=torch.tensor(points + rng.normal(0, 3, points.shape)).float(),
    )


def registered(tmp_path, coco, encoding="utf-8"):
    name = uuid.uuid4().hex
    (tmp_path / f"{name}.json").write_text(json.dumps(coco), encoding)
    register_coco_instances(name, {}, str(tmp_path / f"{name}.json"), "")
    with dataset_errors_explained():
        return name, DatasetCatalog.get(name)


def score(evaluator, records, coco, seed):
    evaluator.reset()
    with d2compat.what_evaluators_need():
        for record in records:
            image_id = int(record["image_id"])
            found = draw_detections(np.random.default_rng([seed, image_id]), coco, image_id)
            evaluator.process([record], [{"instances": found}])
        results = evaluator.evaluate()
    return {f"{task}/{k}": value for task, own in results.items() for k, value in own.items()}


SIGMAS = {"kpt_oks_sigmas": [0.05, 0.1, 0.2]}


@pytest.mark.parametrize(("seed", "most"), list(enumerate([None, None, 3, 20, 110, None])))
@pytest.mark.parametrize("kind", ["COCOEvaluator", "LVISEvaluator"])
def test_every_score_and_file_is_stocks(tmp_path, kind, seed, most):
    is_coco = kind == "COCOEvaluator"
    is_coco or needs_module("lvis")
    coco = draw_labels(np.random.default_rng(seed), crowds=is_coco)
    name, records = registered(tmp_path, coco)
    options = {
        "max_dets_per_image": most,
        **({"use_fast_impl": False, **SIGMAS} if is_coco else {}),
    }
    if is_coco and most:  # stock's summary of keypoints has no other limit
        options["tasks"] = "bbox", "segm"
    ours, theirs = (
        score(
            getattr(module, kind)(name, output_dir=str(tmp_path / folder), **options),
            records,
            coco,
            seed,
        )
        for module, folder in [(d2dist, "ours"), (stock, "theirs")]
    )
    assert list(ours) == list(theirs)
    assert ours == pytest.approx(theirs, abs=1e-9, nan_ok=True)
    assert 0 < ours["segm/AP"] < 100
    files = [{f.name: f for f in (tmp_path / each).iterdir()} for each in ("ours", "theirs")]
    assert files[0].keys() == files[1].keys()
    for file in files[0]:
        read = torch.load if file.endswith(".pth") else lambda path: path.read_text()
        assert read(files[0][file]) == read(files[1][file])


def as_text(value):
    return list(map(as_text, value)) if isinstance(value, list) else str(value)


EXPORTS = {
    "ids from 0": lambda each: each | {"id": each["id"] - 1},
    "one id for all": lambda each: each | {"id": 1},
    "no optional fields": lambda each: {
        k: each[k] for k in each if k not in ("id", "iscrowd", "num_keypoints")
    },
    "nulls": lambda each: each | {"iscrowd": None, "attributes": {"note": None}},
    "numbers as text": lambda each: {k: as_text(v) for k, v in each.items()},
    "whole numbers with a point": lambda each: {
        k: float(v) if type(v) is int else v for k, v in each.items()
    },
}


@pytest.mark.parametrize("export", [*EXPORTS, "utf-8-sig", "utf-16"])
def test_an_exported_file_scores_what_a_clean_one_does(tmp_path, export):
    coco = draw_labels(np.random.default_rng(1), crowds=False)
    exported = {**coco, "annotations": list(map(EXPORTS.get(export, dict), coco["annotations"]))}
    del exported["info"]
    encoding = "utf-8" if export in EXPORTS else export
    clean, other = (
        score(d2dist.COCOEvaluator(name, **SIGMAS), records, coco, 0)
        for name, records in [registered(tmp_path, coco), registered(tmp_path, exported, encoding)]
    )
    assert other == pytest.approx(clean, nan_ok=True)


def test_a_missing_area_is_the_masks(tmp_path):
    coco = draw_labels(np.random.default_rng(1), crowds=True)
    bare = [{k: v for k, v in each.items() if k != "area"} for each in coco["annotations"]]
    for each in coco["annotations"]:
        shape = each["segmentation"]
        encoded = shape if each["iscrowd"] else masks.frPyObjects(shape, EDGE, EDGE)[0]
        each["area"] = float(masks.area(encoded))
    clean, other = (
        score(d2dist.COCOEvaluator(name, ["bbox"]), records, coco, 0)
        for name, records in [registered(tmp_path, c) for c in (coco, coco | {"annotations": bare})]
    )
    assert other == pytest.approx(clean, nan_ok=True)


def test_what_cannot_be_scored_is_named(tmp_path):
    coco = draw_labels(np.random.default_rng(1), crowds=False)
    name, records = registered(tmp_path, coco)
    with pytest.raises(d2dist.D2DistError, match=r"3 keypoints an object.*kpt_oks_sigmas"):
        score(d2dist.COCOEvaluator(name), records, coco, 0)
    with pytest.raises(d2dist.D2DistError, match="the image 99, which"):
        score(d2dist.COCOEvaluator(name, ["bbox"]), [{"image_id": 99}], coco, 0)
    coco["annotations"][4]["segmentation"] = []
    with pytest.raises(d2dist.D2DistError, match=r"Annotation 5 of image \d+ .* segm"):
        score(d2dist.COCOEvaluator(registered(tmp_path, coco)[0]), records, coco, 0)


def test_it_may_be_built_before_its_dataset_is_loaded(tmp_path):
    coco, late = draw_labels(np.random.default_rng(1), crowds=False), uuid.uuid4().hex
    name, records = registered(tmp_path, coco)
    metadata = MetadataCatalog.get(name)
    register_coco_instances(late, {"thing_classes": metadata.thing_classes}, metadata.json_file, "")
    early, usual = (
        score(d2dist.COCOEvaluator(n, ["bbox"]), records, coco, 0) for n in (late, name)
    )
    assert early["bbox/AP"] == usual["bbox/AP"] > 0


@pytest.mark.parametrize("odd", [np.nan, np.inf, -50])
@pytest.mark.parametrize("is_labelled", [True, False])
def test_a_diverged_model_is_scored_as_stock_does(tmp_path, odd, is_labelled):
    coco = draw_labels(np.random.default_rng(1), crowds=False)
    name, records = registered(tmp_path, coco | {"annotations": coco["annotations"] * is_labelled})
    results = []
    for evaluator in (d2dist.COCOEvaluator(name), stock.COCOEvaluator(name)):
        evaluator.reset()
        for record in records:
            found = draw_detections(np.random.default_rng(0), coco, record["image_id"])
            found.remove("pred_keypoints"), found.remove("pred_masks")
            found.pred_boxes.tensor[::2, 2] = odd
            found.scores[-1:] = -np.inf
            evaluator.process([record], [{"instances": found}])
        results.append(evaluator.evaluate()["bbox"]["AP"])
    assert results[0] == pytest.approx(results[1], nan_ok=True, abs=1e-6)


def test_proposals_are_left_to_stock(tmp_path):
    name, records = registered(tmp_path, draw_labels(np.random.default_rng(1), crowds=False))
    boxes = Boxes(torch.tensor([[5.0, 5, 55, 55]]))
    found = Instances((EDGE, EDGE), proposal_boxes=boxes, objectness_logits=torch.ones(1))
    results = []
    for evaluator in (d2dist.COCOEvaluator(name), stock.COCOEvaluator(name)):
        evaluator.reset()
        evaluator.process(records, [{"proposals": found}] * len(records))
        results.append(evaluator.evaluate()["box_proposals"])
    assert results[0] == pytest.approx(results[1], nan_ok=True)


def test_a_dataset_without_a_coco_file(tmp_path):
    coco = draw_labels(np.random.default_rng(2), crowds=False)
    name, records = registered(tmp_path, coco)
    DatasetCatalog.register(f"own{name}", lambda: records)
    MetadataCatalog.get(f"own{name}").thing_classes = MetadataCatalog.get(name).thing_classes
    own, clean = (
        score(d2dist.COCOEvaluator(n, **SIGMAS), records, coco, 0) for n in (f"own{name}", name)
    )
    for key in ("bbox/AP", "segm/AP-c3", "keypoints/AP50"):
        assert own[key] == pytest.approx(clean[key], abs=5 * key.startswith("keypoints"))
