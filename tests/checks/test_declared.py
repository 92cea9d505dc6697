"""Each check, in this process, on a small Mask R-CNN."""

import copy
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.config import LazyConfig
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog
from detectron2.data.datasets import load_coco_json, register_coco_instances
from detectron2.data.detection_utils import read_image
from detectron2.structures import Boxes, Instances
from fvcore.common.param_scheduler import ConstantParamScheduler
from omegaconf import OmegaConf
from PIL import Image
from torch.optim import lr_scheduler

from d2dist import settings
from d2dist.errors import ConfigError, DataError
from d2dist.evaluation.classes import ClassMatch, classes_of
from d2dist.loader.catalog import dataset_errors_explained
from d2dist.loader.depth import refuse_clipping
from d2dist.loader.taken_names import taken_names_explained
from d2dist.output_dir.record import Command
from d2dist.run.build import build_run
from d2dist.run.checks.checker import findings_of
from d2dist.run.checks.declared import CHECKS
from d2dist.run.checks.findings import Note, Oddity, Refusal
from d2dist.run.evaluate import _classes_that_fit
from d2dist.start.plan import Mode, StartPlan
from tests.support import PROGRAMS, ROOT

RLE = {"size": [9, 9], "counts": [81]}


@pytest.fixture(scope="module")
def _loaded(datasets):
    before = set(DatasetCatalog)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETECTRON2_DATASETS", str(datasets))
        cfg = LazyConfig.load(str(PROGRAMS / "thin_config.py"))
    for name in set(DatasetCatalog) - before:
        DatasetCatalog.remove(name)
        MetadataCatalog.remove(name)
    cfg.model = cfg.model.detector
    cfg.dataloader.train.dataset.names = cfg.dataloader.test.dataset.names = "checked"
    cfg.dataloader.train.num_workers = 0
    return cfg, load_coco_json(str(datasets / "tiny/annotations.json"), str(datasets / "tiny"))


class Subject:
    """A config and its 40 records, both to edit."""

    def __init__(self, cfg, records):
        self.cfg, self.records = copy.deepcopy(cfg), copy.deepcopy(records)
        self.objects = [each for record in self.records for each in record["annotations"]]
        for each in self.objects:
            each["category_id"] -= 1

    def build(self, **overrides):
        for key, value in overrides.items():
            OmegaConf.update(self.cfg, key.replace("__", "."), value, merge=False)
        return build_run(self.cfg, StartPlan(Path("out").resolve(), Mode.FRESH, Command(), seed=0))

    def findings(self, name, **overrides):
        (check,) = (each for each in CHECKS if each.name == name and each.in_training)
        return findings_of(check, self.build(**overrides))

    def one(self, name, kind, **overrides):
        (finding,) = self.findings(name, **overrides)
        assert type(finding) is kind, finding
        return finding.text


@pytest.fixture
def subject(_loaded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subject = Subject(*_loaded)
    DatasetCatalog.register("checked", lambda: subject.records)
    MetadataCatalog.get("checked").thing_classes = ["triangle", "square", "disc"]
    yield subject
    DatasetCatalog.remove("checked")
    MetadataCatalog.remove("checked")


def test_the_names_that_may_be_skipped_are_declared_and_documented():
    table = (ROOT / "docs/checks.md").read_text().partition("| command |")[0]
    rows = re.findall(r"^\| `(\w+)` \|", table, re.M)
    assert set(rows) == set(settings.CHECKS) <= {check.name for check in CHECKS}
    with pytest.raises(ConfigError, match="Did you mean 'classes'"):
        settings.read_settings({"d2dist": {"checks": {"skip": ["clases"]}}})


@pytest.mark.parametrize("name", ["classes", "annotations", "images", "schedule"])
def test_a_sound_run_has_no_finding(subject, name):
    assert subject.findings(name) == []


@pytest.mark.parametrize("group_by", ["shape", "stock"])
def test_a_head_with_too_few_classes_is_refused(subject, group_by):
    text = subject.one(
        "classes", Refusal, model__roi_heads__num_classes=2, d2dist__sampler__group_by=group_by
    )
    assert "Set model.roi_heads.num_classes=3" in text and "checks.skip=[classes]" in text


def test_a_refusal_that_is_overruled_only_warns(subject):
    subject.one(
        "classes", Oddity, model__roi_heads__num_classes=2, d2dist__checks__skip=["classes"]
    )


class Renumbering(DatasetMapper):
    most = 0

    def __call__(self, record):
        (sample := super().__call__(record))["instances"].gt_classes.clamp_(max=self.most)
        return sample


@pytest.mark.parametrize(("most", "kinds"), [(0, []), (2, [Refusal])])
def test_a_users_mapper_is_judged_by_the_labels_that_it_gives(subject, monkeypatch, most, kinds):
    monkeypatch.setattr(Renumbering, "most", most)
    subject.cfg.dataloader.train.mapper._target_ = Renumbering
    assert list(map(type, subject.findings("classes", model__roi_heads__num_classes=1))) == kinds


def test_cocos_head_is_kept_and_its_spare_classes_are_not_scored(subject):
    assert "The last 77" in subject.one("classes", Oddity, model__roi_heads__num_classes=80)
    found = Instances((9, 9), pred_boxes=Boxes(torch.ones(3, 4)))
    found.pred_classes = torch.tensor([2, 3, 79])
    kept = ClassMatch(classes_of("checked"), "checked").outputs({"instances": found})
    assert kept["instances"].pred_classes.tolist() == [2]


@pytest.mark.parametrize(
    ("size", "fit"), [(3, [True, True]), (80, [True, False]), (2, [False, False])]
)
def test_exported_weights_with_spare_classes_are_scored_by_name_too(subject, size, fit):
    run = subject.build(model__roi_heads__num_classes=size)
    found = [_classes_that_fit(run, may_be_spare=scoring) for scoring in (True, False)]
    assert [classes == classes_of("checked") for classes in found] == fit


def test_a_validation_loss_on_other_labels_is_another_test(subject):
    def id_of():
        run = subject.build(dataloader__val_loss=copy.deepcopy(subject.cfg.dataloader.train))
        return run.evaluation.load_for_the_loss()[1]["id"]

    assert (before := id_of()) == id_of()
    subject.objects[0]["bbox"][0] += 1
    assert id_of() != before


def test_a_semantic_head_of_the_users_own_need_not_have_the_objects_classes(subject):
    for record in subject.records:
        record["sem_seg_file_name"] = record["file_name"]
    run = subject.build(d2dist__sampler__group_by="stock")
    run.model = torch.nn.Linear(1, 1)
    run.model.num_classes = 1
    assert findings_of(next(check for check in CHECKS if check.name == "classes"), run) == []


def test_a_set_is_the_same_test_in_a_list_and_its_settings_count_there_too(subject, request):
    DatasetCatalog.register("other", lambda: subject.records)
    request.addfinalizer(lambda: DatasetCatalog.remove("other"))

    def id_of(**overrides):
        return subject.build(**overrides).evaluation.test_sets[0].identify(subject.records)["id"]

    assert (alone := id_of()) == id_of(dataloader__test__dataset__names=["checked", "other"])
    assert id_of(dataloader__test__mapper__image_format="YUV-BT.601") != alone


def test_spare_classes_that_would_reach_the_evaluator_are_refused(subject):
    overrides = {"model__roi_heads__num_classes": 80, "d2dist__eval__match_classes": False}
    assert "num_classes=3" in subject.one("evaluation", Refusal, **overrides)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"bbox": [1, math.nan, 3, 3]}, "which is not 4 numbers"),
        ({"bbox": [1, 1, math.inf, 3]}, "which is not 4 numbers"),
        ({"segmentation": RLE}, "instance_mask_format=bitmask"),
        ({"segmentation": [[1, 2, 3, 4]]}, "not three or more points"),
        ({"segmentation": None}, "has no mask"),
    ],
)
def test_an_odd_annotation_is_named(subject, change, phrase):
    subject.records[16]["annotations"].append(subject.objects[0] | change)
    text = subject.one("annotations", Refusal, d2dist__sampler__group_by="stock")
    assert "1 odd record" in text and "000017.jpg" in text and phrase in text


def test_odd_annotations_within_the_limit_only_warn(subject):
    subject.objects[0]["bbox"] = [None] * 4
    subject.one("annotations", Oddity, d2dist__data__max_bad_samples=1)


@pytest.mark.parametrize(("features", "count"), [(["p2"], 1), (None, 0)])
def test_only_a_mask_head_needs_masks(subject, features, count):
    for each in subject.objects:
        del each["segmentation"]
    found = subject.findings("annotations", model__roi_heads__mask_in_features=features)
    assert ["checked has no masks" in each.text for each in found] == [True] * count


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("mask_rcnn_fpn", None),
        ("keypoint_rcnn_fpn", "keypoints"),
        ("panoptic_fpn", "sem_seg_file_name"),
    ],
)
def test_each_head_needs_its_labels(subject, name, phrase):
    model = model_zoo.get_config(f"common/models/{name}.py").model
    model.backbone = subject.cfg.model.backbone
    found = subject.findings("annotations", model=model)
    assert [type(each) is Refusal and phrase in each.text for each in found] == [True] * bool(
        phrase
    )


def test_a_mapper_that_drops_the_masks_is_refused(subject):
    text = subject.one("annotations", Refusal, dataloader__train__mapper__use_instance_mask=False)
    assert "use_instance_mask=true" in text


@pytest.mark.parametrize(("filter_empty", "count"), [(False, 1), (True, 0)])
def test_recomputed_boxes_need_an_object_in_each_image(subject, filter_empty, count):
    subject.records[32]["annotations"] = []
    subject.cfg.dataloader.train.dataset.filter_empty = filter_empty
    found = subject.findings("annotations", dataloader__train__mapper__recompute_boxes=True)
    assert ["000033.jpg" in each.text for each in found] == [True] * count


def test_crowds_count_before_their_images_are_filtered_out(subject):
    for number, record in enumerate(subject.records):
        record["annotations"] = [record["annotations"][0] | {"iscrowd": int(number % 4 > 0)}]
    assert "About 75% of the objects in checked" in subject.one("annotations", Oddity)


def test_deep_images_are_refused_at_the_start(subject):
    Image.fromarray(np.full((9, 9), 1000, np.uint16)).save("deep.png")
    for record in subject.records:
        record |= {"file_name": "deep.png", "height": 9, "width": 9}
    assert "deep.png: it has more than 8 bits" in subject.one("images", Refusal)


@pytest.mark.parametrize(
    ("pixels", "wanted", "result"),
    [
        (np.uint16([[0, 4095]]), "BGR", "to white"),
        (np.float32([[0, 0.5]]), "RGB", "to black"),
        (np.uint16([[7, 65535]]), "L", [7, 255]),  # labels, and the one to ignore
        (np.uint16([[0, 4095]]), None, [0, 4095]),
    ],
)
def test_no_image_is_read_clipped(tmp_path, request, pixels, wanted, result):
    Image.fromarray(pixels).save(path := str(tmp_path / "deep.tif"))
    request.addfinalizer(lambda: refuse_clipping(False))
    refuse_clipping(True)
    if isinstance(result, str):
        with pytest.raises(OSError, match=result):
            read_image(path, wanted)
    else:
        assert read_image(path, wanted).ravel().tolist() == result


@pytest.mark.parametrize(
    ("schedule", "steps", "phrase"),
    [
        (L(lr_scheduler.OneCycleLR)(max_lr=1, total_steps=20), 20, None),
        (L(lr_scheduler.OneCycleLR)(max_lr=1, total_steps=19), 20, "after 20 it raises"),
        (L(lr_scheduler.OneCycleLR)(max_lr=1, total_steps=10**7), 10**7, None),
        (L(lr_scheduler.OneCycleLR)(max_lr=1, total_steps=10**7), 10**7 + 1, "total steps"),
        (L(lr_scheduler.ReduceLROnPlateau)(), 20, "'metrics'"),
        (L(ConstantParamScheduler)(value=1), 20, "after 20 it raises"),
    ],
)
def test_a_schedule_must_reach_the_last_step(subject, schedule, steps, phrase):
    found = subject.findings("schedule", lr_multiplier=schedule, train__max_iter=steps)
    assert [phrase in each.text for each in found] == [True] * bool(phrase)


def test_weights_of_which_nothing_fits_are_refused(subject):
    torch.save({"conv1.weight": torch.ones(1)}, "other.pth")
    text = subject.one("weights", Refusal, train__init_checkpoint="other.pth")
    assert text.startswith("No key of other.pth fits")


def test_one_line_gives_the_share_that_was_loaded(subject):
    torch.save({"state_dict": subject.build().model.state_dict()}, "own.pth")
    assert "100.0% of the model" in subject.one("weights", Note, train__init_checkpoint="own.pth")


def test_a_thawed_layer_that_the_optimizer_lacks_is_named(subject):
    run = subject.build(model__backbone__bottom_up__freeze_at=1)
    findings_of(next(check for check in CHECKS if check.name == "layers"), run)
    (check,), weight = run.trainer._update_checks, run.model.backbone.bottom_up.stem.conv1.weight
    check(run.trainer)
    weight.requires_grad_().sum().backward()
    with pytest.raises(ConfigError, match=r"stem.conv1.weight. But the optimizer does not hold"):
        check(run.trainer)
    run.optimizer.add_param_group({"params": [weight]})
    check(run.trainer)


def test_own_data_under_a_built_in_name_is_told_so(datasets):
    with pytest.raises(DataError, match="'coco_2017_val' is built in"), dataset_errors_explained():
        load_coco_json(str(datasets / "tiny/annotations.json"), "", "coco_2017_val")
    with pytest.raises(DataError, match="a name of its own"), taken_names_explained():
        register_coco_instances("coco_2017_val", {}, "val.json", "images")
