"""Builds each part of a training, so that an error is put down to the right one."""

from d2dist.run.build import Run
from d2dist.run.checks.findings import Findings, Note


def train_loader(run: Run) -> None:
    run.require("train_loader")


def epochs(run: Run) -> None:
    run.count_epochs()


def model(run: Run) -> Findings:
    run.require("model")
    if run.is_only_tried:  # a training logs the whole model
        size = sum(each.numel() for each in run.model.parameters()) / 1e6
        yield Note(f"{type(run.model).__name__}, {size:.1f} M parameters")


def optimizer(run: Run) -> None:
    run.require("optimizer")


def trainer(run: Run) -> None:
    run.require("trainer")


def scheduler(run: Run) -> None:
    run.require("scheduler")
