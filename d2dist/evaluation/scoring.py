"""Scores a model on a run's test sets."""

import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from detectron2.evaluation import inference_on_dataset, print_csv_format
from detectron2.utils.events import get_event_storage
from torch import nn

from d2dist import rng
from d2dist.evaluation.val_loss import mean_losses

logger = logging.getLogger(__name__)

_WITHOUT_AVERAGE = "no_ema"


class TestSet(NamedTuple):
    """A test set's loader and evaluator are built anew for each evaluation."""

    name: str  # leads the names of its metrics. A lone test set's is empty.
    datasets: list[str]  # the registered names that its loader reads
    build_loader: Callable[[], Iterable]
    build_evaluator: Callable[[str], Any]  # takes the subfolder in which the evaluator is to write


class Evaluation(NamedTuple):
    test_sets: list[TestSet]
    build_val_loss_loader: Callable[[], Iterable] | None
    device: str

    def score(self, model: nn.Module, subfolder: str = "") -> Any:
        """The evaluators' results, by test set if there are several. Every rank must call this."""
        results, home = {}, next(model.parameters()).device  # a moving average may live on the CPU
        for each in self.test_sets:
            loader, evaluator = each.build_loader(), each.build_evaluator(subfolder)
            results[each.name] = inference_on_dataset(model.to(self.device), loader, evaluator)
            if each.name or subfolder:
                logger.info(f"Results of {'/'.join(filter(None, [subfolder, each.name]))}:")
            print_csv_format(results[each.name])
        model.to(home)
        return results.get("", results or None)

    def during_training(self, model: nn.Module, average: nn.Module | None) -> dict:
        """All scores and the validation loss. A moving average's scores get the usual names."""
        results = {}
        if average is not None:
            results[_WITHOUT_AVERAGE] = self.score(model, _WITHOUT_AVERAGE) or {}
        results |= self.score(model if average is None else average) or {}
        if self.build_val_loss_loader:
            with rng.preserved():
                rng.seed_all(0)
                loader = self.build_val_loss_loader()
            losses = mean_losses(model, loader, get_event_storage().iter)
            logger.info("  ".join(f"{name}: {value:.4g}" for name, value in losses.items()))
            results |= losses
        return results
