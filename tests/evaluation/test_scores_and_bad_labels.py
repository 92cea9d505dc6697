"""A perfect model scores 100, or its run is refused before the first step."""

import json

import numpy as np
import pytest
import torch
from detectron2.structures import polygons_to_bitmask
from PIL import Image

from d2dist.evaluation.same_weights import as_on_the_main_rank
from tests.conftest import needs_module
from tests.support import on_ranks

long = pytest.mark.long


def renumbered(coco, ids):
    for each in coco["categories"]:
        each["id"] = ids[each["id"]]
    for each in coco["annotations"]:
        each.update(category_id=ids[each["category_id"]], id=each["id"] - 1)
    return coco


@pytest.mark.parametrize("evaluator", ["auto", pytest.param("stock", marks=long)])
def test_classes_are_matched_by_name(oracle, evaluator):
    val = renumbered(oracle.clean(), {1: 9, 2: 4, 3: 5})
    val["categories"] = [{"id": 0, "name": "shapes"}, *val["categories"][:2]]
    val["categories"][1]["name"] = f" {val['categories'][1]['name'].upper()}"
    val["annotations"] = [each for each in val["annotations"] if each["category_id"] != 5]
    oracle.save("val", val, "utf-8-sig")
    oracle.edit("dataloader['val_loss'] = dataloader['train'].copy()")
    oracle.edit("dataloader['val_loss'].dataset.names = 'val'")
    before = (oracle.cwd / "val.json").read_bytes()
    output = oracle.start(f"d2dist.eval.evaluator={evaluator}").succeeds().output
    assert oracle.is_perfect()
    assert oracle.last_scores()["val_loss/loss_labels"] < 1  # in the training's numbers, 0 and 1
    assert ("_target_=d2dist.COCOEvaluator" in output) is (evaluator == "auto")
    assert (oracle.cwd / "val.json").read_bytes() == before


def rename_a_class(oracle):
    (val := oracle.clean())["categories"][0]["name"] = "wedge"
    oracle.save("val", val)


def drop_a_mask(oracle):
    (val := oracle.clean())["annotations"][-1]["segmentation"] = []
    oracle.save("val", val)


def spoil_a_test_image(oracle):
    (val := oracle.clean())["images"][-1]["file_name"] = "cut.jpg"
    (oracle.cwd / "tiny/cut.jpg").write_bytes((oracle.cwd / "tiny/000040.jpg").read_bytes()[:700])
    oracle.save("val", val)


def break_the_inference(oracle):
    oracle.edit("Oracle.predict = lambda *_: 1 / 0")


@pytest.mark.parametrize(
    ("spoil", "phrase"),
    [
        (rename_a_class, "'wedge' of val cannot be matched"),
        pytest.param(drop_a_mask, "of image 40 in val", marks=long),
        pytest.param(spoil_a_test_image, "cut.jpg", marks=long),
        pytest.param(break_the_inference, "ZeroDivisionError", marks=long),
    ],
)
def test_what_would_break_the_evaluation_stops_the_run_and_doctor(oracle, spoil, phrase):
    spoil(oracle)
    oracle.start().fails(phrase)
    assert not oracle.trace("batch")
    oracle.d2dist("doctor", "--config-file", "config.py", "--num-gpus=2").fails(phrase, "1 problem")


@long
@pytest.mark.parametrize(
    "oddity",
    [
        {"segmentation": {"size": [9, 9], "counts": [81]}},
        {"segmentation": []},
        {"bbox": [5, None, 9, 9]},
    ],
    ids=["RLE", "no polygon", "null"],
)
def test_an_odd_record_is_named_and_may_be_replaced(oracle, oddity):
    train = oracle.clean()
    own = [each for each in train["annotations"] if each["image_id"] == 17]
    train["annotations"].append({**own[0], "id": 9999, **oddity})
    oracle.save("train", train)
    name = f"annotation {len(own) + 1} of {len(own) + 1} of image 17"
    oracle.d2dist("doctor", "--config-file", "config.py").fails(name)
    oracle.start("train.max_iter=10").fails(name)
    oracle.start("train.max_iter=10", "d2dist.data.max_bad_samples=1").succeeds()


def test_doctor_takes_two_steps_and_evaluates(oracle):
    output = oracle.d2dist("doctor", "--config-file", "config.py").succeeds().output
    assert "training: 2 steps taken" in output
    assert (bool(oracle.trace("batch")), len(oracle.trace("predicted"))) == (True, 2)
    assert not oracle.folder.exists()


@long
@pytest.mark.parametrize("evaluator", ["auto", "stock"])
def test_no_conversion_outlives_its_labels(oracle, evaluator):
    oracle.edit(
        "from detectron2.data import DatasetCatalog, MetadataCatalog\n"
        "DatasetCatalog.register('own', lambda: DatasetCatalog.get('val'))\n"
        "MetadataCatalog.get('own').thing_classes = ['triangle', 'square', 'disc']\n"
        "dataloader['test'].dataset.names, dataloader['evaluator'].output_dir = 'own', 'kept'"
    )
    for each in (wrong := oracle.clean())["annotations"]:
        each["category_id"] = each["category_id"] % 3 + 1
    for labels in (wrong, oracle.clean()):
        oracle.save("val", labels)
        oracle.start(f"d2dist.eval.evaluator={evaluator}").succeeds()
        assert oracle.is_perfect("bbox/AP") is (labels is not wrong)


def test_all_ranks_evaluate_the_main_ranks_buffers_and_get_their_own_back():
    def check(rank):
        (norm := torch.nn.BatchNorm1d(1)).running_mean.fill_(rank + 1)
        with as_on_the_main_rank(norm):
            during = norm.running_mean.item()
        return during, norm.running_mean.item()

    assert on_ranks(2, check) == [(1, 1), (1, 2)]


def label_in_every_way(oracle):
    val, panoptic = oracle.clean(), []
    for folder in ("panoptic", "voc/Annotations", "voc/ImageSets/Main"):
        (oracle.cwd / folder).mkdir(parents=True)
    names = {each["id"]: each["name"] for each in val["categories"]}
    for image in val["images"]:
        image.update(neg_category_ids=[], not_exhaustive_category_ids=[])
        own = [each for each in val["annotations"] if each["image_id"] == image["id"]]
        size, png = (image["height"], image["width"]), image["file_name"][:-3] + "png"
        shapes = np.any([polygons_to_bitmask(each["segmentation"], *size) for each in own], 0)
        Image.fromarray(shapes.astype("u1")).save(oracle.cwd / "tiny" / png)
        Image.fromarray(np.dstack([1 + shapes, 0 * shapes, 0 * shapes]).astype("u1")).save(
            oracle.cwd / "panoptic" / png
        )
        parts = [(1, 4, ~shapes), (2, 1, shapes)]
        segments = [
            {"id": n, "category_id": c, "area": int(m.sum()), "iscrowd": 0} for n, c, m in parts
        ]
        panoptic.append({"image_id": image["id"], "file_name": png, "segments_info": segments})
        objects = ""
        for each in own:
            x, y, w, h = map(int, each["bbox"])
            each["keypoints"] = [*each["bbox"][:2], 2]
            corners = zip(
                ("xmin", "ymin", "xmax", "ymax"), (x + 1, y + 1, x + w, y + h), strict=True
            )
            objects += (
                f"<object><name>{names[each['category_id']]}</name><pose/><truncated>0</truncated>"
            )
            box = "".join(f"<{name}>{value}</{name}>" for name, value in corners)
            objects += f"<difficult>0</difficult><bndbox>{box}</bndbox></object>"
        (oracle.cwd / f"voc/Annotations/{image['id']}.xml").write_text(f"<a>{objects}</a>")
    (oracle.cwd / "voc/ImageSets/Main/val.txt").write_text(
        "".join(f"{each['id']}\n" for each in val["images"])
    )
    for each in val["categories"]:
        each["frequency"] = "f"
    oracle.save("val", val)
    categories = [{"id": n, "name": str(n), "isthing": int(n < 4)} for n in range(1, 6)]
    oracle.save(
        "panoptic", {"images": val["images"], "annotations": panoptic, "categories": categories}
    )


@long
@pytest.mark.parametrize("evaluator", ["auto", "stock"])
def test_every_evaluator_of_detectron2s_on_two_ranks(oracle, evaluator):
    needs_module("lvis")
    label_in_every_way(oracle)
    oracle.use("evaluators_config.py")
    oracle.start("--num-gpus=2", f"d2dist.eval.evaluator={evaluator}").succeeds()
    of_instances = ["coco/bbox/AP", "coco/segm/AP", "coco/keypoints/AP", "lvis/segm/AP"]
    others = ["stuff/sem_seg/mIoU", "stuff/panoptic_seg/PQ", "voc/bbox/AP50"]
    assert oracle.is_perfect(*of_instances, *others), oracle.last_scores()


@long
def test_a_stopped_evaluation_goes_on_on_other_ranks(oracle):
    oracle.edit("from detectron2.evaluation import DatasetEvaluators")
    oracle.edit("inner = [L(COCOEvaluator)(dataset_name='val')]")
    oracle.edit("dataloader['evaluator'] = L(DatasetEvaluators)(evaluators=inner)")
    for ranks, stop in [(1, "000011.jpg"), (2, "000038.jpg"), (1, "none")]:
        faults = {f"image {stop}": "SIGUSR1 and hang"}
        ended = oracle.start("--resume", f"--num-gpus={ranks}", faults=faults).wait()
        assert ended.status == (0 if stop == "none" else 75), ended.output
    seen = [event["image"] for event in oracle.trace("predicted") if event["is_trained"]]
    assert len(set(seen)) == 40
    assert len(seen) <= 41  # the other rank may have been in the middle of one
    assert oracle.is_perfect()
    results = json.loads((oracle.folder / "inference/coco_instances_results.json").read_text())
    assert len(results) == len(oracle.clean()["annotations"])
    assert not list(oracle.folder.glob(".d2dist*"))


@long
def test_an_evaluation_that_only_gets_further_is_not_stalled(oracle, scontrol):
    scontrol('[ "$1" != requeue ] || echo >>requeues; echo JobState=RUNNING')
    for restart, stop in enumerate(["000011.jpg", "000021.jpg"]):
        once = "d2dist.preemption.max_stalled_attempts=1"
        faults = {f"image {stop}": "SIGUSR1 and hang"}
        oracle.start(once, job=9, restart=restart, faults=faults, env={"PATH": oracle.cwd}).wait()
    assert (oracle.cwd / "requeues").read_text() == "\n\n"
