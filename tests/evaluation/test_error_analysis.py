"""The figures in a report, on detections whose right figures are known."""

import json

import pytest

from d2dist.reports.error_analysis import Analysis

BOX = [0, 0, 10, 10]


def analysis(folder, found):
    """Four images with a cat each. `found` has the image, the class and the score of each box."""
    images = [{"id": n, "file_name": "", "width": 20, "height": 20} for n in range(1, 5)]
    usual = {"bbox": BOX, "area": 100, "iscrowd": 0}
    categories = [{"id": n, "name": str(n)} for n in (1, 2)]
    files = {
        "labels": [{"id": n, "image_id": n, "category_id": 1} | usual for n in range(1, 5)],
        "detections": [
            {"id": n, "image_id": image, "category_id": label, "score": score} | usual
            for n, (image, label, score) in enumerate(found, 1)
        ],
    }
    folder.mkdir()
    for name, annotations in files.items():
        coco = {"images": images, "categories": categories, "annotations": annotations}
        (folder / f"{name}.json").write_text(json.dumps(coco))
    return Analysis(folder, {}, "bbox", False, [100], ["cat", "dog"], [None] * 4)


def test_the_best_f1_the_confusion_and_the_worst_images(tmp_path):
    found = analysis(tmp_path / "a", [(1, 1, 0.9), (2, 2, 0.8), (3, 1, 0.7), (1, 1, 0.1)])
    assert found.best_f1() == pytest.approx((4 / 7, 0.7))
    assert found.best_f1(1) == pytest.approx((2 / 3, 0.7))
    assert found.ap(1) == pytest.approx(100 * 51 / 101)
    names, counts = found.confusion(9)
    assert (names, counts.tolist()) == (["cat", "dog"], [[2, 1, 1], [0, 0, 0], [0, 0, 0]])
    assert found.worst_images(9) == [2, 4]


def test_an_object_that_is_found_only_below_the_threshold_is_missed(tmp_path):
    unsure = [(1, 1, 0.2)] * 9
    found = analysis(tmp_path / "a", [(1, 1, 0.9), (2, 1, 0.9), (3, 1, 0.9), *unsure, (4, 1, 0.1)])
    assert (found.threshold, found.worst_images(9)) == (0.9, [4])
    verdicts = [[[right for _, right in side] for side in found.judged(n)] for n in (1, 4)]
    assert verdicts == [[[True], [True]], [[False], []]]


def test_the_difference_is_the_second_less_the_first(tmp_path):
    weak = analysis(tmp_path / "a", [(1, 2, 0.9)])
    perfect = analysis(tmp_path / "b", [(n, 1, 0.9) for n in range(1, 5)])
    compared = perfect.difference_from(weak)
    assert perfect.has_the_labels_of(weak)
    assert [compared["deltas"]["AP"], compared["ci"]["AP"]["lower"]] == pytest.approx([1, 1])
