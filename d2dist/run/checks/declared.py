"""The one list of checks, in the order in which they run. docs/checks.md describes them."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from d2dist.run.build import Run
from d2dist.run.checks import (
    annotations,
    classes,
    config,
    evaluation,
    images,
    layers,
    parts,
    peak_memory,
    rates,
    schedule,
    slow,
    weights,
)
from d2dist.run.checks.findings import Finding


class Stage(enum.Enum):
    CONFIG = "nothing is built"
    PARTS = "the model and the data are built"
    WEIGHTS = "the hooks are built, and the initial weights are to be loaded"
    READY = "the run could begin"
    SLOW = "only `doctor` goes on to these"


@dataclass(frozen=True)
class Check:
    """Several may share a name. Only those in `settings.CHECKS` can be overruled.

    Attributes:
        needs: the names of the checks that must have passed, or "plan", for `doctor` to run it.
        in_eval, in_training: which commands run it. `doctor` runs those of a training.
        in_scripts: whether a script's training runs it.
        keys, data: its input, as prefixes of config keys and as what the run has read. A resume
            repeats a check that has `keys` only if that input has changed.
    """

    name: str
    stage: Stage
    find: Callable[[Run], Iterable[Finding] | None]
    needs: tuple[str, ...] = ()
    in_eval: bool = False
    in_training: bool = True
    in_scripts: bool = False
    keys: tuple[str, ...] = ()
    data: Callable[[Run], Any] = lambda _: None


_TRAINING = "model", "dataloader.train", "dataloader.val_loss", "MODEL", "INPUT"
_TESTING = (
    *("model", "dataloader.test", "dataloader.evaluator", "dataloader.val_loss", "d2dist.eval"),
    *("MODEL", "INPUT", "DATASETS", "TEST"),
)
_SCHEDULE = "lr_multiplier", "optimizer", "train.max_iter", "SOLVER"
_DATA, _TESTS, _WEIGHTS = ("train loader",), ("test sets",), ("train.init_checkpoint",)

_everywhere = partial(Check, in_scripts=True)

CHECKS = [
    Check("config", Stage.CONFIG, config.settings, in_eval=True),
    Check("config", Stage.CONFIG, config.model_keys, in_eval=True),
    Check("config", Stage.CONFIG, config.unread_keys, in_eval=True),
    Check("training set", Stage.CONFIG, config.training_set),
    Check("test sets", Stage.CONFIG, config.validation_set),
    Check("test sets", Stage.CONFIG, config.test_sets, in_eval=True),
    Check("config", Stage.CONFIG, config.training_keys),
    Check("config", Stage.CONFIG, config.wandb),
    Check("config", Stage.CONFIG, config.batch_size),
    Check("rates", Stage.CONFIG, rates.check),
    Check("data", Stage.PARTS, parts.epochs, ("training set",)),
    Check("train loader", Stage.PARTS, parts.train_loader, ("training set",)),
    Check("model", Stage.PARTS, parts.model),
    _everywhere(
        "classes", Stage.PARTS, classes.check, ("model", *_DATA), keys=_TRAINING, data=classes.data
    ),
    _everywhere(
        "annotations", Stage.PARTS, annotations.check, _DATA, keys=_TRAINING, data=annotations.data
    ),
    _everywhere("images", Stage.PARTS, images.check, _DATA, keys=_TRAINING, data=annotations.data),
    Check("optimizer", Stage.PARTS, parts.optimizer, ("model",)),
    Check("trainer", Stage.PARTS, parts.trainer, ("optimizer", *_DATA)),
    _everywhere("layers", Stage.PARTS, layers.watch, ("trainer",)),
    Check("lr_multiplier", Stage.PARTS, parts.scheduler, ("optimizer",)),
    _everywhere("schedule", Stage.PARTS, schedule.check, ("lr_multiplier", "data"), keys=_SCHEDULE),
    Check("train.init_checkpoint", Stage.WEIGHTS, weights.load, in_eval=True),
    _everywhere("weights", Stage.WEIGHTS, weights.check, ("model", *_WEIGHTS), in_eval=True),
    # A training has the test sets' crowds from the next check, which loads them anyway.
    Check("annotations", Stage.READY, annotations.test_crowds, in_eval=True, in_training=False),
    _everywhere(
        "evaluation",
        Stage.READY,
        evaluation.check,
        ("model", *_TESTS),
        keys=_TESTING,
        data=evaluation.labels,
    ),
    Check("train.ddp", Stage.SLOW, slow.ddp_keys),
    Check("files", Stage.SLOW, slow.datasets, _DATA),
    Check("trainer", Stage.SLOW, slow.prepared_model, ("trainer",)),
    Check("train loader", Stage.SLOW, slow.train_batches, (*_DATA, "annotations", "images")),
    Check("test loader", Stage.SLOW, slow.test_batches, ("evaluation", *_TESTS)),
    Check("train.hooks", Stage.SLOW, slow.hooks, ("plan", "trainer")),
    Check("train.writers", Stage.SLOW, slow.writers, ("plan", "trainer")),
    Check("memory", Stage.SLOW, peak_memory.check, ("trainer", *_DATA)),
]
# A step would only fail again after any other problem, and in a less clear way.
CHECKS.append(Check("training", Stage.SLOW, slow.steps, tuple(check.name for check in CHECKS)))
