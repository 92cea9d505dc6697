"""Scores a model on a run's test sets."""

import contextlib
import logging
from collections.abc import Callable, Iterable, MutableSequence
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.evaluation import (
    DatasetEvaluator,
    DatasetEvaluators,
    inference_on_dataset,
    print_csv_format,
)
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import nn

from d2dist import d2compat, rng
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.evaluation.classes import ClassMatch
from d2dist.evaluation.evaluators import FastEvaluator
from d2dist.evaluation.ground_truth import forgetting_conversions
from d2dist.evaluation.same_weights import as_on_the_main_rank
from d2dist.evaluation.val_loss import mean_losses
from d2dist.output_dir import journals

logger = logging.getLogger(__name__)

_WITHOUT_AVERAGE = "no_ema"


class TestData(NamedTuple):
    """`records` and `mapper` are None where the config builds its loader in a way of its own."""

    records: list | None
    mapper: Any
    loader_of: Callable[[Any], Iterable]  # takes `records`, or some of them

    def loader(self) -> Iterable:
        return self.loader_of(self.records)


class TestSet(NamedTuple):
    """A test set's data and evaluator are built anew for each evaluation."""

    name: str  # leads the names of its metrics. A lone test set's is empty.
    datasets: list[str]  # the registered names that its loader reads
    load: Callable[[], TestData]
    build_evaluator: Callable[[str], Any]  # takes the subfolder in which the evaluator is to write
    match_classes: Callable[[], ClassMatch | None]
    settings: Callable[[], Any]  # all that decides a prediction, beside the weights


class Evaluation(NamedTuple):
    test_sets: list[TestSet]
    build_val_loss_loader: Callable[[], Iterable] | None
    device: str
    journals: Path | None  # where predictions are kept until `forget_predictions`

    def score(self, model: nn.Module, subfolder: str = "") -> Any:
        """The evaluators' results, by test set if there are several. Every rank must call this."""
        if not self.test_sets:
            return None
        results, home = {}, next(model.parameters()).device  # a moving average may live on the CPU
        with as_on_the_main_rank(model) as weights, forgetting_conversions():
            for each in self.test_sets:
                results[each.name] = self._score(model.to(self.device), each, subfolder, weights)
                if each.name or subfolder:
                    logger.info(f"Results of {'/'.join(filter(None, [subfolder, each.name]))}:")
                print_csv_format(results[each.name])
        model.to(home)
        return results.get("", results)

    def during_training(self, model: nn.Module, average: nn.Module | None) -> dict:
        """All scores and the validation loss. A moving average's scores get the usual names."""
        results = {}
        if average is not None:
            results[_WITHOUT_AVERAGE] = self.score(model, _WITHOUT_AVERAGE) or {}
        results |= self.score(model if average is None else average) or {}
        if self.build_val_loss_loader:
            with rng.seeded(0):
                loader = self.build_val_loss_loader()
            with as_on_the_main_rank(model):
                losses = mean_losses(model, loader, get_event_storage().iter)
            logger.info("  ".join(f"{name}: {value:.4g}" for name, value in losses.items()))
            results |= losses
        self.forget_predictions()
        return results

    def forget_predictions(self) -> None:
        if self.journals and comm.is_main_process():
            journals.remove(self.journals)

    def _score(self, model: nn.Module, test_set: TestSet, subfolder: str, weights: Any) -> Any:
        data, evaluator = test_set.load(), test_set.build_evaluator(subfolder)
        scorer, records = Scorer(evaluator, test_set.match_classes()), data.records
        with contextlib.ExitStack() as stack:
            if self.journals and records and scorer.can_go_on():
                decisive = weights, test_set.name, test_set.settings()
                name = on_main_rank(lambda: journals.name_for(*decisive))
                done = scorer.keep_journals(self.journals / name, stack)
                records = [each for each in records if each.get("image_id") not in done]
                if done:
                    logger.info(
                        f"{len(done)} images were done before the stop, and are not repeated."
                    )
            loader = [] if records == [] else data.loader_of(records)
            with d2compat.what_evaluators_need():
                return inference_on_dataset(model, loader, scorer)


class Scorer(DatasetEvaluator):
    """A test set's evaluators, which get the model's classes in the set's own numbers."""

    def __init__(self, evaluator: Any, match: ClassMatch | None) -> None:
        self._all = (
            DatasetEvaluators(list(evaluator))
            if isinstance(evaluator, MutableSequence)
            else evaluator
        )
        self.evaluators, self._match = d2compat.evaluators_in(self._all), match
        self._all.reset()

    def can_go_on(self) -> bool:
        return {isinstance(each, FastEvaluator) for each in self.evaluators} == {True}

    def keep_journals(self, folder: Path, stack: contextlib.ExitStack) -> set:
        """The ids of the images that all evaluators have from an earlier attempt."""
        done = []
        for number, each in enumerate(self.evaluators):
            journal = stack.enter_context(
                contextlib.closing(journals.Journal(folder / str(number)))
            )
            done.append(each.keep_journal(journal))
        return on_main_rank(lambda: set.intersection(*done))

    def process(self, inputs: Any, outputs: Any) -> None:
        if self._match and isinstance(outputs, list):
            outputs = [self._match.outputs(each) for each in outputs]
        self._all.process(inputs, outputs)

    def evaluate(self) -> Any:
        return self._all.evaluate()
