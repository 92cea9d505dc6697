"""Tries an evaluation on a few images before the first step, and not hours into the run."""

import contextlib
import itertools
import logging
import tempfile
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2 import evaluation as stock
from detectron2.data import DatasetMapper, MetadataCatalog
from detectron2.data.detection_utils import check_image_size, read_image
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from torch import nn

from d2dist import d2compat, rng
from d2dist.distributed import world
from d2dist.distributed.shared_errors import on_all_ranks
from d2dist.errors import ConfigError, D2DistError, DataError, first_few
from d2dist.evaluation.classes import classes_of
from d2dist.evaluation.evaluators import COCOEvaluator, LVISEvaluator
from d2dist.evaluation.ground_truth import forgetting_conversions
from d2dist.evaluation.old_libraries import what_evaluators_need
from d2dist.evaluation.scoring import Scorer, TestData, TestSet
from d2dist.loader.bad_samples import problem_behind
from d2dist.model_state import scratch_pass
from d2dist.run.build import Run
from d2dist.run.checks.annotations import crowds_in
from d2dist.run.checks.classes import heads_of
from d2dist.run.checks.findings import Findings, Note
from d2dist.run.labelled_sets import sample_of

_IMAGES_A_RANK = 2
_DECODING_S = 15
_KNOW_EACH_CLASS = COCOEvaluator, LVISEvaluator, stock.COCOEvaluator, stock.LVISEvaluator
_TAKE_A_FEW_IMAGES = (
    *(COCOEvaluator, LVISEvaluator, stock.COCOEvaluator),
    *(stock.SemSegEvaluator, stock.PascalVOCDetectionEvaluator),
)


def labels(run: Run) -> list[int]:
    """A checksum of each test set's COCO file, if it has a local one."""
    names = [*run.datasets("test"), *run.datasets("val_loss")]
    paths = [Path(MetadataCatalog.get(name).get("json_file") or "") for name in names]
    return [zlib.crc32(path.read_bytes()) for path in paths if path.is_file()]


def check(run: Run) -> Findings:
    if load := run.evaluation.load_for_the_loss:
        with rng.preserved():
            load()
    for test_set in run.evaluation.test_sets:
        with world.evaluating():
            evaluator, records = _rehearse(run.model, test_set, in_full=run.is_only_tried)
        name = ", ".join(test_set.datasets) or test_set.name or "the test set"
        yield from crowds_in(name, sample_of(records))
        if run.is_only_tried:
            yield Note(f"{type(evaluator).__name__} scores {name}")


def _rehearse(model: nn.Module, test_set: TestSet, *, in_full: bool) -> tuple[Any, Any]:
    """Returns the evaluator and the records. The model and the random state stay as they were.

    Args:
        in_full: call every `evaluate`. A user's may upload its result, or need all the images.
    """
    with (
        scratch_pass(model, parameters=False),
        _quietly(),
        forgetting_conversions(),
        tempfile.TemporaryDirectory() as folder,
    ):
        data = test_set.load()
        on_all_ranks(lambda: _require_images(data, test_set))
        evaluator = test_set.build_evaluator(folder)
        scorer = Scorer(evaluator, match := test_set.match_classes())
        on_all_ranks(
            lambda: _require_known_classes(model, test_set, scorer.evaluators, bool(match))
        )
        few = data.records and data.records[: _IMAGES_A_RANK * comm.get_world_size()]

        def predict() -> None:
            for inputs in itertools.islice(data.loader_of(few), _IMAGES_A_RANK):
                scorer.process(inputs, model(inputs))

        with what_evaluators_need(), inference_context(model), torch.no_grad():
            _together(predict)
            for each in scorer.evaluators:
                if type(each) in _TAKE_A_FEW_IMAGES or (in_full and not _is_detectron2s(each)):
                    _together(each.evaluate)
                elif type(each) is stock.COCOPanopticEvaluator:
                    on_all_ranks(partial(_require_files, d2compat.panoptic_labels_of(each)))
        return evaluator, data.records


def _require_known_classes(
    model: nn.Module, test_set: TestSet, evaluators: list, is_matched: bool
) -> None:
    """Refuse a head whose spare classes an evaluator would get, and fail on when one shows."""
    strict = (stock.COCOPanopticEvaluator, *(() if is_matched else _KNOW_EACH_CLASS))
    if not (test_set.datasets and any(type(each) in strict for each in evaluators)):
        return
    known = len(classes_of(name := test_set.datasets[0])["things"])
    for key, size in heads_of(model, only_stocks=True).items():
        if 0 < known < size:
            raise ConfigError(
                f"The model has {size} classes, and {name} has {known}. Its evaluator would fail "
                f"on a detection of one of the others. Set {key}={known}."
            )


def _together(work: Callable[[], object]) -> None:
    """Have all ranks fail if one does, as only the main rank would in `evaluate`."""

    def explained() -> None:
        try:
            work()
        except D2DistError:
            raise
        except Exception as error:
            trace = "".join(traceback.format_exception(error)).strip()
            raise ConfigError(f"The evaluation fails on its first few images:\n{trace}") from None

    on_all_ranks(explained)


def _is_detectron2s(evaluator: Any) -> bool:
    return type(evaluator).__module__.startswith("detectron2.")


def _require_files(paths: list[str]) -> None:
    if missing := [each for each in paths if not PathManager.exists(each)]:
        raise DataError(f"The panoptic evaluator needs {missing[0]}, which is missing.")


def _require_images(data: TestData, test_set: TestSet) -> None:
    """Read this rank's share of the images, or for lack of time at least find their files."""
    if type(data.mapper) is not DatasetMapper:  # another may not read `file_name`
        return
    deadline, problems = time.monotonic() + _DECODING_S, []
    for record in (data.records or [])[comm.get_rank() :: comm.get_world_size()]:
        name = str(record["file_name"])
        try:
            if time.monotonic() < deadline:
                check_image_size(dict(record), read_image(name, data.mapper.image_format))
            elif "://" not in name and not PathManager.exists(name):
                problems.append(f"{name}: it is missing")
        except Exception as error:
            if (problem := problem_behind(error, name)) is None:
                raise
            problems.append(f"{name}: {problem}")
    if problems:
        raise DataError(
            f"The evaluation of {', '.join(test_set.datasets) or 'the test set'} cannot use "
            f"{first_few(problems, 4, '; ')}. Repair that, or remove it from the dataset."
        )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The scores of a few images from an untrained model would only mislead."""
    former = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(None):
            yield
    finally:
        logging.disable(former)
