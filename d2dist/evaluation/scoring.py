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
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import nn

from d2dist import d2compat, rng
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.evaluation.classes import ClassMatch
from d2dist.evaluation.evaluators import FastEvaluator
from d2dist.evaluation.ground_truth import forgetting_conversions
from d2dist.evaluation.identity import digest_of
from d2dist.evaluation.old_libraries import what_evaluators_need
from d2dist.evaluation.same_weights import as_on_the_main_rank
from d2dist.evaluation.val_loss import mean_losses
from d2dist.output_dir import journals
from d2dist.output_dir.results import Destination
from d2dist.output_dir.scores import Test, Tests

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
    # It takes a subfolder to write in, and optionally a folder to use where the config names none.
    build_evaluator: Callable[..., Any]
    match_classes: Callable[[], ClassMatch | None]
    identify: Callable[[list | None], Test]  # takes the records


class Results(dict):
    """The evaluators' results, by test set if there are several, and what they are of."""

    def __init__(self) -> None:
        self.tests: Tests = {}
        self.weights: str | None = None  # a digest
        self.journals: list[Path] = []  # where the predictions are kept
        # By test set: d2dist's COCO or LVIS evaluator, if it has one, and the records.
        self.matched: dict[str, tuple[FastEvaluator, list]] = {}

    def add(self, other: "Results") -> None:
        """Take in another evaluation of the same weights."""
        self.update(other)
        self.tests, self.weights = other.tests | self.tests, other.weights
        self.matched = other.matched | self.matched

    @property
    def flat(self) -> dict[str, float]:
        return {name: float(value) for name, value in flatten_results_dict(self).items()}


class Evaluation(NamedTuple):
    test_sets: list[TestSet]
    load_for_the_loss: Callable[[], tuple[Iterable, Test]] | None  # `dataloader.val_loss`
    device: str
    journals: Path | None  # where predictions are kept, until their scores are stored
    model_id: str  # a digest of the model's config and the user's code

    def score(
        self, model: nn.Module, subfolder: str = "", where: Destination | None = None
    ) -> Results:
        """Every rank must call this. Without `where`, the evaluators keep their usual folders."""
        results = Results()
        if not self.test_sets:
            return results
        home = next(model.parameters()).device  # a moving average may live on the CPU
        with as_on_the_main_rank(model) as checksums, forgetting_conversions():
            results.weights = digest_of(checksums)
            for test_set in self.test_sets:
                scores = self._score(model.to(self.device), test_set, subfolder, where, results)
                if title := "/".join(filter(None, [subfolder, test_set.name])):
                    logger.info(f"Results of {title}:")
                print_csv_format(scores)
                results |= {test_set.name: scores} if test_set.name else scores
        model.to(home)
        return results

    def during_training(self, model: nn.Module, average: nn.Module | None) -> Results:
        """All scores and the validation loss. A moving average's scores get the usual names."""
        first = {} if average is None else {_WITHOUT_AVERAGE: self.score(model, _WITHOUT_AVERAGE)}
        results = self.score(model if average is None else average)
        results.update(first)
        if self.load_for_the_loss:
            with rng.preserved():
                rng.seed_all(0)
                loader, results.tests["val_loss"] = self.load_for_the_loss()
            with as_on_the_main_rank(model):
                losses = mean_losses(model, loader, get_event_storage().iter)
            logger.info("  ".join(f"{name}: {value:.4g}" for name, value in losses.items()))
            results |= losses
        if self.journals and comm.is_main_process():
            journals.remove(self.journals)
        return results

    def _score(
        self,
        model: nn.Module,
        test_set: TestSet,
        subfolder: str,
        where: Destination | None,
        results: Results,
    ) -> Any:
        data = test_set.load()
        match, records = test_set.match_classes(), data.records
        test = results.tests[test_set.name] = on_main_rank(lambda: test_set.identify(data.records))
        parts = results.weights, self.model_id, match and match.places, test["id"]
        evaluation_id = on_main_rank(lambda: digest_of(*parts))
        folder = where and where.folder_for(test["name"], evaluation_id)
        scorer = Scorer(test_set.build_evaluator(subfolder, str(folder or "")), match)
        with contextlib.ExitStack() as stack:
            if self.journals and records and scorer.can_go_on(records):
                results.journals.append(self.journals / evaluation_id)
                done = scorer.keep_journals(results.journals[-1], stack)
                records = [record for record in records if record["image_id"] not in done]
                if done:
                    logger.info(f"{len(done)} images were done before, and are not repeated.")
            loader = [] if records == [] else data.loader_of(records)
            with what_evaluators_need():
                scores = inference_on_dataset(model, loader, scorer)
        if where and folder and comm.is_main_process() and folder.exists():
            where.link_to(folder, test_set.name)
            logger.info(f"The evaluator's files are in {folder}.")
        for fast in [e for e in scorer.evaluators if where and isinstance(e, FastEvaluator)][:1]:
            results.matched[test_set.name] = fast, data.records or []
        return scores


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

    def can_go_on(self, records: list) -> bool:
        """Whether an image's id says that it is done, which it does not for an image in tiles."""
        ids = {record.get("image_id") for record in records} - {None}
        return len(ids) == len(records) and {
            isinstance(each, FastEvaluator) for each in self.evaluators
        } == {True}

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
