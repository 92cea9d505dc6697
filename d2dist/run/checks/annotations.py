"""Checks that a set's annotations have what the mapper and the model need."""

import contextlib
from collections.abc import Iterator
from typing import Any

from detectron2.data import DatasetMapper
from detectron2.modeling.meta_arch.semantic_seg import SemSegFPNHead
from detectron2.modeling.roi_heads import Res5ROIHeads, StandardROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from torch import nn

from d2dist import d2compat, rng
from d2dist.errors import D2DistError, first_few
from d2dist.loader import census as marks
from d2dist.loader.annotations import problem_with_annotations
from d2dist.loader.bad_samples import name_of
from d2dist.run.build import Run
from d2dist.run.checks.classes import heads_of
from d2dist.run.checks.findings import Findings, Oddity, Refusal
from d2dist.run.labelled_sets import LabelledSet, Sample, sample_of

_ROI_HEADS = StandardROIHeads, CascadeROIHeads, Res5ROIHeads
_MAPPERS_OPTIONS = "use_instance_mask", "use_keypoint", "recompute_boxes"


def data(run: Run) -> Any:
    return run.training_set.census, run.training_set.samples


def check(run: Run) -> Findings:
    for name, sample in run.training_set.samples.items():
        yield from crowds_in(name, sample)
    for found in filter(None, [run.training_set, run.validation_set()]):
        yield from _odd_records(found, run.settings.data.max_bad_samples, run.model)
        # A subclass need not have called detectron2's constructor.
        has_options = all(hasattr(found.mapper, option) for option in _MAPPERS_OPTIONS)
        if isinstance(found.mapper, DatasetMapper) and has_options and found.census:
            kind = Refusal if found.has_stocks_mapper else Oddity  # a subclass may see to them
            yield from map(kind, _unmet_needs(found, run.model))


def test_crowds(run: Run) -> Findings:
    for test_set in run.evaluation.test_sets:
        if test_set.datasets:
            records = None
            with rng.preserved(), contextlib.suppress(D2DistError):  # the scoring reports that
                records = test_set.load().records
            yield from crowds_in(", ".join(test_set.datasets), sample_of(records))


def crowds_in(name: str, sample: Sample) -> Findings:
    if 2 * sample.crowds > sample.objects:
        share = sample.crowds / sample.objects
        yield Oddity(
            f"About {share:.0%} of the objects in {name} have iscrowd=1. A crowd "
            f"is neither trained on nor scored, and some tools mark each painted mask as one. If "
            f"they are single objects, set their iscrowd to 0."
        )


def _odd_records(found: LabelledSet, limit: int, model: nn.Module) -> Findings:
    """Single annotations that are faulty. Up to `limit` of their images may be replaced."""
    if not (census := found.census):
        return
    odd, mapper = marks.BAD_BOX, found.mapper
    if found.has_stocks_mapper and mapper.use_instance_mask:
        odd |= marks.BAD_POLYGON | marks.LATER_MASK_MISSING
        odd |= marks.NO_POLYGON * (mapper.instance_mask_format == "polygon")
        has_some = census.count(marks.NO_MASK | marks.NO_OBJECT) < census.images
        odd |= marks.NO_MASK * (has_some and (mapper.recompute_boxes or _has(model, "mask")))
    if not (count := census.count(odd)):
        return
    examples = [
        f"{name_of(record)}: {problem_with_annotations(record, mapper, needs_masks=True)}"
        for record in census.examples(odd)
    ]
    text = f"{found.name} has {count} odd record{'s' * (count > 1)}: {first_few(examples, 5, '; ')}"
    if not found.has_stocks_mapper:
        yield Oddity(f"{text}.")
    elif not found.is_trained_on or census.count(odd & marks.NO_MASK):  # none would be replaced
        yield Refusal(f"{text}. Repair that.")
    elif count > limit:
        yield Refusal(
            f"{text}. Repair that, or set d2dist.data.max_bad_samples={count} to have others "
            f"take their place."
        )
    else:
        yield Oddity(f"{text}.")


def _unmet_needs(found: LabelledSet, model: nn.Module) -> Iterator[str]:
    census, mapper, key = found.census, found.mapper, found.key
    assert census is not None

    def images(mark: int) -> str:
        count, names = census.count(mark), list(map(name_of, census.examples(mark)))
        return f"{count} image{'s' * (count > 1)} of {found.name}, such as {names[0]}"

    has_objects = census.count(marks.NO_OBJECT | marks.UNLABELLED) < census.images
    has_masks = census.count(marks.NO_MASK | marks.NO_OBJECT | marks.UNLABELLED) < census.images
    if _is_stocks(model) and heads_of(model, only_stocks=True):
        if census.count(marks.UNLABELLED):
            yield (
                f"The model needs annotations, and there are none for {images(marks.UNLABELLED)}. "
                f"Give an image with no object an empty list of them."
            )
        elif not has_objects and found.is_trained_on:
            yield f"{found.name} has no object to train on. Check its annotation file."
    if _has(model, "mask") and has_objects and not has_masks:
        yield (
            f"The model has a mask head, but {found.name} has no masks. Export them as "
            f"`segmentation`, or train on boxes with model.roi_heads.mask_in_features=null."
        )
    elif _has(model, "mask") and not mapper.use_instance_mask:
        yield f"The mapper drops the model's masks. Set {key}.mapper.use_instance_mask=true."
    if _has(model, "keypoint") and census.count(marks.NO_KEYPOINTS):
        yield (
            f"The model has a keypoint head, but an object has no keypoints in "
            f"{images(marks.NO_KEYPOINTS)}. Give each object its list, with zeros for those that "
            f"are not labelled."
        )
    elif _has(model, "keypoint") and not mapper.use_keypoint:
        yield f"The mapper drops the model's keypoints. Set {key}.mapper.use_keypoint=true."
    has_stuff_head = _is_stocks(model) and SemSegFPNHead in map(type, model.modules())
    if has_stuff_head and census.count(marks.NO_STUFF):
        yield (
            f"The model has a semantic head, but there is no sem_seg_file_name for "
            f"{images(marks.NO_STUFF)}. Train on a set that has them."
        )
    if mapper.recompute_boxes and has_objects and not has_masks:
        yield f"{found.name} has no masks to make boxes of. Set {key}.mapper.recompute_boxes=false."
    elif mapper.recompute_boxes and census.count(marks.NO_OBJECT):
        yield (
            f"The mapper's recompute_boxes needs an object in each image, and there is none in "
            f"{images(marks.NO_OBJECT)}. Set {key}.dataset.filter_empty=true, or "
            f"{key}.mapper.recompute_boxes=false."
        )


def _is_stocks(model: nn.Module) -> bool:
    """Whether the batches go to a detector of detectron2's. Another may do without a label."""
    return any(map(d2compat.is_meta_architecture, model.modules()))


def _has(model: nn.Module, task: str) -> bool:
    heads = [module for module in model.modules() if type(module) in _ROI_HEADS]
    return _is_stocks(model) and any(getattr(head, f"{task}_on", False) for head in heads)
