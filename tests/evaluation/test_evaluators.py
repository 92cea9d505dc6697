"""d2dist's evaluators give the scores and the files of detectron2's, with pycocotools and lvis."""

import copy
import json
import sys
import uuid
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from detectron2 import evaluation as stock
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances, register_pascal_voc
from detectron2.structures import Boxes, Instances
from PIL import Image
from pycocotools import mask as masks

import d2dist
from d2dist.evaluation.old_libraries import colours_of, what_evaluators_need
from d2dist.loader.catalog import dataset_errors_explained
from d2dist.output_dir.journals import Journal
from tests.conftest import needs_module
from tests.support import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # in detectron2

EDGE, CLASS_IDS, SEED = 128, [2, 3, 7, 9], 1


def filled(box):
    mask, (left, top, right, bottom) = np.zeros((EDGE, EDGE), bool), np.maximum(box, 0).astype(int)
    mask[top:bottom, left + 1 : right] = True
    return mask


def draw_labels(rng, crowds, count=12):
    images, annotations = [], []
    for image_id in rng.permutation(count).tolist():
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


def draw_detections(rng, coco, image_id, counts=(0, 4, 30, 120)):
    """Near misses, duplicates, wrong classes and many equal scores."""
    own = [each for each in coco["annotations"] if each["image_id"] == image_id]
    aims = rng.choice(own * 5 + coco["annotations"][:3], rng.choice(counts))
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
    with what_evaluators_need():
        for record in records:
            image_id = int(record["image_id"])
            found = draw_detections(np.random.default_rng([seed, image_id]), coco, image_id)
            evaluator.process([record], [{"instances": found}])
        results = evaluator.evaluate()
    return flat(results)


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


class Case:
    """Labels, a model's outputs and an evaluator's arguments, for a test to make odd."""

    def __init__(self, kind, seed):
        self.kind, self.rng = kind, np.random.default_rng(seed)
        self.coco = draw_labels(self.rng, crowds=True, count=6)
        self.ids = [each["id"] for each in self.coco["images"]]
        self.outputs = [self.output(image_id) for image_id in self.ids]
        self.metadata = {
            "thing_classes": [f"c{n}" for n in CLASS_IDS],
            "thing_dataset_id_to_contiguous_id": {c: n for n, c in enumerate(CLASS_IDS)},
        }
        self.options, self.arguments = dict(SIGMAS) if kind == "COCOEvaluator" else {}, {}

    def output(self, image_id):
        return {"instances": draw_detections(self.rng, self.coco, image_id, [8, 25])}

    def label(self, **values):
        """Change every third annotation. A function gets the annotation."""
        for each in self.coco["annotations"][1::3]:
            each.update(
                {k: value(each) if callable(value) else value for k, value in values.items()}
            )

    def predict(self, field, value, *place):
        """Change every third detection."""
        for output in self.outputs:
            values = output["instances"].get(field)
            getattr(values, "tensor", values)[(slice(None, None, 3), *place)] = value

    def evaluator(self, module, folder):
        folder.mkdir(exist_ok=True)
        (folder / "labels.json").write_text(json.dumps(self.coco))
        name = uuid.uuid4().hex
        MetadataCatalog.get(name).set(json_file=str(folder / "labels.json"), **self.metadata)
        return getattr(module, self.kind)(name, output_dir=str(folder), **self.options)

    def scores(self, evaluator, share=slice(None)):
        evaluator.reset()
        inputs = [{"image_id": image_id} for image_id in self.ids]
        with what_evaluators_need():
            evaluator.process(inputs[share], copy.deepcopy(self.outputs[share]))
            return flat(evaluator.evaluate(**self.arguments))


def flat(results):
    return {f"{task}/{k}": value for task, own in results.items() for k, value in own.items()}


def tiles(case):
    case.outputs += [case.output(image_id) for image_id in case.ids]
    case.ids, case.options["max_dets_per_image"] = case.ids * 2, 20


def text_ids(case):
    case.ids = [f"scene {8 + image_id}" for image_id in case.ids]
    for key, entries in [("id", "images"), ("image_id", "annotations")]:
        for each in case.coco[entries]:
            each[key] = f"scene {8 + each[key]}"


def config_as_tasks(case):
    case.options = {"tasks": get_cfg()}
    case.options["tasks"].TEST.KEYPOINT_OKS_SIGMAS = SIGMAS["kpt_oks_sigmas"]


def proposals(case, alone=False):
    for output in case.outputs:
        found = output.pop("instances") if alone else output["instances"]
        fields = {"proposal_boxes": found.pred_boxes, "objectness_logits": found.scores}
        output["proposals"] = Instances((EDGE, EDGE), **fields)


def bare_first_image(case):
    case.outputs[0] = {"instances": Instances((EDGE, EDGE), scores=torch.ones(0))}


def smaller_masks(case):
    for output in case.outputs[::2]:
        output["instances"].pred_masks = output["instances"].pred_masks[:, :100]


def no_id_map(case):
    del case.metadata["thing_dataset_id_to_contiguous_id"]
    for output in case.outputs:
        output["instances"].pred_classes += 1
    case.predict("pred_classes", -1)


def some_images(case):
    left_out = case.coco["annotations"][-1]
    left_out["segmentation"] = []
    case.arguments["img_ids"] = np.array([99, *set(case.ids) - {left_out["image_id"]}])


def nan_scores_over_the_limit(case):
    case.predict("scores", np.nan)
    case.options["max_dets_per_image"] = 12


def uncompressed(annotation):
    x, y, w, h = annotation["bbox"]
    pixels = filled(np.array([x, y, x + w, y + h])).ravel("F")
    ends = [0, *np.flatnonzero(np.diff(pixels)) + 1, pixels.size]
    return {"size": [EDGE, EDGE], "counts": np.diff(ends).tolist()}


def limit(most):
    return lambda case: case.options.update(max_dets_per_image=most)


def label(**values):
    return lambda case: case.label(**values)


def predict(*arguments):
    return lambda case: case.predict(*arguments)


TRIANGLE = [5, 5, 60.5, 5, 60, 70]
ODDITIES = {
    "tiles": tiles,
    "text ids": text_ids,
    "a config as tasks": config_as_tasks,
    "proposals too": proposals,
    "only proposals": lambda case: proposals(case, alone=True),
    "a bare first image": bare_first_image,
    "masks of another size": smaller_masks,
    "classes beyond the dataset's": no_id_map,
    "a limit of 1": limit(1),
    "a negative limit": limit(-1),
    "empty masks": predict("pred_masks", False),
    "no mask at all": lambda case: [o["instances"].pred_masks.zero_() for o in case.outputs],
    "empty boxes": predict("pred_boxes", 7),
    "inverted boxes": predict("pred_boxes", -50, 2),
    "twice inverted boxes": predict("pred_boxes", -50, slice(2, 4)),
    "NaN boxes": predict("pred_boxes", np.nan, 2),
    "infinite boxes": predict("pred_boxes", np.inf, 2),
    "huge boxes": predict("pred_boxes", 1e30, 2),
    "NaN scores": nan_scores_over_the_limit,
    "infinite scores": predict("scores", np.inf),
    "negative scores": predict("scores", -np.inf),
    "NaN keypoints": predict("pred_keypoints", np.nan, 0, 0),
    "ignore": label(ignore=1),
    "crowds of polygons": label(iscrowd=2),
    "zero areas": label(area=0),
    "negative areas": label(area=-4),
    "NaN areas": label(area=np.nan),
    "empty labelled boxes": label(bbox=[5, 5, 0, 0]),
    "inverted labelled boxes": label(bbox=[50, 50, -30, -30]),
    "uncompressed RLE": label(segmentation=uncompressed),
    "RLE of another size": label(segmentation={"size": [9, 9], "counts": [9, 50, 22]}),
    "short and odd polygons": label(segmentation=[TRIANGLE, [1, 1, 90, 90], [*TRIANGLE[::-1], 3]]),
    "polygons beyond the image": label(segmentation=[[-20, -9, 300, 4, 50, 400]]),
    "no keypoints": label(keypoints=[], num_keypoints=0),
    "miscounted keypoints": label(num_keypoints=0),
    "unknown images and classes": lambda case: case.coco["annotations"].extend(
        case.coco["annotations"][0] | {"id": 900 + n, key: 77}
        for n, key in enumerate(["image_id", "category_id"])
    ),
    "an image twice": lambda case: case.coco["images"].append(case.coco["images"][0]),
    "a class twice": lambda case: case.coco["categories"].append(case.coco["categories"][0]),
    "a name twice": lambda case: case.metadata.update(thing_classes=list("abac")),
}
OF_COCO = {
    "img_ids": some_images,
    "a limit of 0": limit(0),
    "only keypoints": lambda case: case.options.update(tasks={"keypoints"}),
    "no objects": lambda case: (
        case.coco.update(annotations=[]) or case.options.update(tasks=["bbox"])
    ),
}
LEFT_TO_STOCK = {"proposals too", "only proposals"}
LEFT_TO_STOCK_BY_COCO = {"NaN boxes", "infinite boxes", "NaN scores", "NaN keypoints"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:The 'warn' method")  # in stock
@pytest.mark.parametrize(
    ("kind", "oddity"),
    [("COCOEvaluator", name) for name in ODDITIES | OF_COCO]
    + [("LVISEvaluator", name) for name in ODDITIES],
)
def test_what_stock_accepts_gets_stocks_score(tmp_path, kind, oddity):
    kind == "COCOEvaluator" or needs_module("lvis")
    case = Case(kind, SEED)
    (ODDITIES | OF_COCO)[oddity](case)
    theirs = case.scores(case.evaluator(stock, tmp_path / "theirs"))
    ours = case.scores(evaluator := case.evaluator(d2dist, tmp_path / "ours"))
    assert list(ours) == list(theirs)
    assert ours == pytest.approx(theirs, abs=1e-9, nan_ok=True)
    slow = LEFT_TO_STOCK | LEFT_TO_STOCK_BY_COCO if kind == "COCOEvaluator" else LEFT_TO_STOCK
    assert bool(evaluator.matches) == (oddity not in slow)
    for file in (tmp_path / "theirs").iterdir():
        own = tmp_path / "ours" / file.name
        assert own.read_text() == file.read_text() if file.suffix == ".json" else own.exists()


@pytest.mark.parametrize("oddity", [tiles, proposals])
def test_two_ranks_score_what_one_does_if_hotcoco_refuses(tmp_path, oddity, monkeypatch):
    oddity(case := Case("COCOEvaluator", SEED))
    alone = case.scores(case.evaluator(d2dist, tmp_path))

    # hotcoco's threads would not survive the fork either.
    monkeypatch.setattr("hotcoco.COCO", Mock(side_effect=ValueError))

    def on_a_rank(rank):
        share = slice(4, None) if rank else slice(4)
        return case.scores(case.evaluator(d2dist, tmp_path / str(rank)), share)

    assert on_ranks(2, on_a_rank) == [pytest.approx(alone, nan_ok=True), {}]


def test_a_journal_keeps_all_tiles_and_a_repeated_image_counts_once(tmp_path):
    tiles(case := Case("COCOEvaluator", SEED))
    evaluator, results = case.evaluator(d2dist, tmp_path), []
    for done, share in [(set(), slice(None)), (set(case.ids), slice(None, None, 3))]:
        evaluator.reset()
        journal = Journal(tmp_path / "journal")
        assert evaluator.keep_journal(journal) == done
        inputs = [{"image_id": image_id} for image_id in case.ids[share]]
        evaluator.process(inputs, copy.deepcopy(case.outputs[share]))
        journal.close()
        results.append(flat(evaluator.evaluate()))
    assert results[1] == pytest.approx(results[0], nan_ok=True)


def test_a_panoptic_set_may_have_text_for_ids(tmp_path):
    if "panopticapi" in sys.modules or find_spec("panopticapi"):
        pytest.skip("This tests the stand-in for panopticapi.")
    ids, name = np.repeat([1, 1, 300, 300], 4).reshape(4, 4), uuid.uuid4().hex
    Image.fromarray(colours_of(ids)).save(tmp_path / "a.png")
    segments = [{"id": n, "category_id": c, "area": 8.0} for n, c in [(1, "car"), (300, "sky")]]
    labels = {
        "images": [{"id": "scene"}],
        "annotations": [{"image_id": "scene", "file_name": "a.png", "segments_info": segments}],
        "categories": [{"id": "car", "isthing": 1}, {"id": "sky", "isthing": 0}],
    }
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    MetadataCatalog.get(name).set(
        panoptic_json=str(tmp_path / "labels.json"),
        panoptic_root=str(tmp_path),
        thing_dataset_id_to_contiguous_id={"car": 0},
        stuff_dataset_id_to_contiguous_id={"sky": 1},
    )

    def scores(image_id):
        found = [{"id": 1 + n, "category_id": n, "isthing": n == 0} for n in (0, 1)]
        output = {"panoptic_seg": (torch.tensor([[1], [1], [1], [2]]).repeat(1, 4), found)}
        evaluator = stock.COCOPanopticEvaluator(name)
        evaluator.reset()
        with what_evaluators_need():
            evaluator.process([{"image_id": image_id, "file_name": "a.jpg"}], [output])
            return evaluator.evaluate()["panoptic_seg"]

    assert [scores("scene")[key] for key in ("PQ_th", "PQ_st")] == pytest.approx([200 / 3, 0])
    with pytest.raises(d2dist.D2DistError, match="'scene', which the test loader did not give"):
        scores("another")


def test_a_voc_set_loads_and_scores_on_a_new_numpy(tmp_path):
    box = "<bndbox><xmin>3</xmin><ymin>3</ymin><xmax>20</xmax><ymax>20</ymax></bndbox>"
    cat = f"<name>cat</name><pose/><truncated>0</truncated><difficult>0</difficult>{box}"
    text = f"<a><size><width>32</width><height>32</height></size><object>{cat}</object></a>"
    files = {
        "ImageSets/Main/test.txt": "a\nb",
        "Annotations/a.xml": text,
        "Annotations/b.xml": text,
    }
    for path, contents in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(contents)
    register_pascal_voc(name := uuid.uuid4().hex, str(tmp_path), "test", 2012, ["cat"])
    with dataset_errors_explained():
        records = DatasetCatalog.get(name)
    found = Instances((32, 32), scores=torch.ones(1), pred_classes=torch.zeros(1).long())
    found.pred_boxes = Boxes(torch.tensor([[2.0, 2, 20, 20]]))
    evaluator = stock.PascalVOCDetectionEvaluator(name)
    evaluator.reset()
    with what_evaluators_need():
        evaluator.process(records, [{"instances": copy.deepcopy(found)} for _ in records])
        assert evaluator.evaluate()["bbox"]["AP50"] == 100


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
