"""The default window: large, unless a step of one shape would hold one kind of object."""

import logging

import detectron2.data.transforms as T
import numpy as np
import pytest
import torch
from detectron2.data.samplers import RepeatFactorTrainingSampler, TrainingSampler
from detectron2.structures import BoxMode

from d2dist import build_train_loader
from d2dist.batching.window import LARGE_WINDOW, Box, explained_by_shape
from d2dist.loader.sizes import read_boxes
from tests.loader.mappers import Custom, resize, stock
from tests.support import on_ranks

SCALES = resize(64, 96, 128)


def with_objects(spread, count=400):
    """Square images, each with one object whose log width has this standard deviation."""
    widths = 30 * np.exp(spread * np.random.default_rng(0).standard_normal(count))
    boxes = [{"bbox": [5, 5, w, w], "bbox_mode": BoxMode.XYWH_ABS} for w in widths]
    return [{"height": 200, "width": 200, "annotations": [box]} for box in boxes]


def with_classes(bias, classes=2, count=400):
    """Tall and wide images, whose orientation decides the class this often."""
    dataset, rng = with_objects(1.2, count), np.random.default_rng(1)
    for number, record in enumerate(dataset):
        record["height" if number % 2 else "width"] = 260
        label = number % 2 if rng.random() < bias else rng.integers(classes)
        record["annotations"][0]["category_id"] = label
    return dataset


def explained(dataset):
    planner = plan(dataset)
    return explained_by_shape(planner.order, planner.grouping, lambda n: read_boxes(dataset[n]))


def plan(dataset, augmentation=SCALES, **options):
    options = {"mapper": stock(augmentation), "total_batch_size": 8, "seed": 0} | options
    return build_train_loader(dataset, **options).planner


@pytest.mark.parametrize("spread", [0, 0.2, 0.5, 1.2])
def test_the_explained_variance_is_that_of_the_scales(spread):
    scales = np.log([64, 96, 128]).var()
    expected = {"sizes": scales / (scales + spread**2), "classes": 0}
    assert explained(with_objects(spread, 4000)) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(("bias", "classes"), [(0, 2), (0.2, 2), (0.8, 2), (1, 2), (0, 1203)])
def test_classes_that_go_with_shapes_get_a_small_window(bias, classes):
    dataset = with_classes(bias, classes, 4000)
    assert explained(dataset)["classes"] == pytest.approx(bias**2, abs=0.07)
    assert plan(dataset).window_steps == (2 if bias > 0.5 else LARGE_WINDOW)


def test_classes_count_before_sizes():
    dataset = with_classes(0.6)
    for record in dataset:
        record["annotations"][0]["bbox"] = [5, 5, 30, 30]
    assert explained(dataset)["sizes"] > explained(dataset)["classes"] > 0.1
    assert plan(dataset).window_steps == 2


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_few_images_or_one_object_are_enough_to_choose(count):
    dataset = with_objects(0, count) + [{"height": 9, "width": 9}] * 1000
    assert 0 <= max(explained(dataset).values()) <= 1 + 1e-9


def test_objects_of_one_size_get_mixed_steps_and_a_reason(caplog):
    def scales_in_a_step(planner):
        batches = zip(range(200), planner.batches(), strict=False)
        return np.mean([len(set(batch.sort_keys[:, 0])) for _, batch in batches])

    with caplog.at_level(logging.INFO, "d2dist"):
        alike, varied = plan(with_objects(0.1)), plan(with_objects(1.2))
    assert (alike.window_steps, varied.window_steps) == (8, LARGE_WINDOW)
    assert scales_in_a_step(alike) > 1.15 > 1.05 > scales_in_a_step(varied)
    assert caplog.text.count("set d2dist.sampler.window_steps=2000") == 1
    assert caplog.text.count("So the window is 2000 steps") == 1


def test_slivers_do_not_hide_objects_of_one_size():
    dataset = with_objects(0.1)
    for record in dataset[::100]:
        record["annotations"].append({"bbox": [1, 1, 1e-3, 1e-3], "bbox_mode": BoxMode.XYWH_ABS})
    assert plan(dataset).window_steps == 8


def test_empty_images_do_not_leave_the_fit_to_chance():
    dataset = with_classes(0, count=200) + [{"height": 200, "width": 200}] * 19_800
    for seed in range(4):
        np.random.default_rng(seed).shuffle(dataset)
        assert plan(dataset, resize(96)).window_steps == LARGE_WINDOW


def test_crowded_images_are_read_sparingly():
    planner, reads = plan(with_objects(0)), []
    crowd = [Box(area, "cell") for area in range(1, 1001)]
    explained_by_shape(planner.order, planner.grouping, lambda n: reads.append(n) or crowd)
    assert len(reads) == 100


def test_only_what_the_sampler_draws_counts():
    dataset = with_objects(0.1) + with_objects(1.2, 3600)
    sampler = RepeatFactorTrainingSampler(torch.tensor([1.0] * 400 + [0.0] * 3600))
    assert plan(dataset).window_steps == LARGE_WINDOW
    assert plan(dataset, sampler=sampler).window_steps == 8


@pytest.mark.parametrize(
    "options",
    [
        {"augmentation": resize(96)},
        {"augmentation": T.ResizeShortestEdge((96, 98))},
        {"square_size": 128},
        {"window_steps": 2000},
        {"group_by": "length", "length": "width"},
        {"total_batch_size": 50},
    ],
    ids=["one scale", "nearly one", "padded to one", "asked for", "by length", "8 steps"],
)
def test_the_window_stays_large(options):
    assert plan(with_objects(0), **options).window_steps == LARGE_WINDOW


def test_an_opaque_mapper_mixes_scales_anyway(dicts):
    dataset = [each | {"annotations": with_objects(0, 1)[0]["annotations"]} for each in dicts]
    assert plan(dataset * 9).window_steps == 8
    assert plan(dataset * 9, mapper=Custom(lambda _: [SCALES])).window_steps == LARGE_WINDOW


def test_an_opaque_mapper_still_sorts_classes_by_their_ratios():
    assert plan(with_classes(0.8), mapper=lambda record: record).window_steps == 2


def test_a_sampler_that_does_not_shuffle_keeps_its_order():
    assert plan(with_objects(0), sampler=TrainingSampler(400, shuffle=False)).window_steps == 1


def test_ranks_agree_even_if_their_annotations_do_not():
    windows = on_ranks(2, lambda rank: plan(with_objects(1.2 * rank)).window_steps)
    assert windows == [8] * 2


def test_areas_are_read_in_every_box_mode_and_odd_ones_are_skipped():
    good = [
        {"bbox": [1, 2, 4, 6], "bbox_mode": BoxMode.XYXY_ABS},
        {"bbox": ["1", "2", "4", "6"], "bbox_mode": 1},
        {"bbox": np.array([1, 2, 5, 6, 30]), "bbox_mode": BoxMode.XYWHA_ABS},
    ]
    boxes = [None, [], [1, 1, 0, 5], [1, 1, -2, -2], [1, 1, np.nan, 2], [1, 1, np.inf, 2], "none"]
    odd = [None, "cat", {}, {"bbox": [1, 1, 2, 2]}, good[0] | {"iscrowd": 1}]
    odd += [{"bbox": box, "bbox_mode": BoxMode.XYWH_ABS} for box in boxes]
    assert [box.area for box in read_boxes({"annotations": odd + good})] == [12, 24, 30]
    assert read_boxes({"annotations": None}) == read_boxes({}) == read_boxes(3) == []
