"""What a script has built so far, as the replacements of detectron2's names have noted it."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from omegaconf import OmegaConf

from d2dist.checkpoint.weights import Fit
from d2dist.config.changes import Values
from d2dist.config.roles import IGNORE
from d2dist.config.values import config_values
from d2dist.evaluation.classes import Classes
from d2dist.evaluation.evaluators import FastEvaluator
from d2dist.evaluation.scoring import TestData
from d2dist.preemption.stopper import Stopper
from d2dist.run.labelled_sets import LabelledSet
from d2dist.script.configs import Config, Lazy, Yacs, config_of
from d2dist.script.program import Script
from d2dist.script.spelling import YACS, Spelling
from d2dist.settings import Settings, read_settings


class TrainData(NamedTuple):
    number: int  # how many train loaders the script had built before
    names: list[str]
    labelled: LabelledSet


class Loads:
    """What one of the script's checkpointers has loaded."""

    def __init__(self) -> None:
        self.fits: list[Fit] = []
        self.has_resumed = self.is_loading = False
        self.finish: Callable[[], Any] | None = None  # loads the entries that it has held back


class Parts:
    """The state of one process of a script.

    Attributes:
        is_unchanged: whether it runs under `d2dist run`, and so need know nothing of d2dist.
        attributes: gives the `d2dist.*` keys that a `DefaultTrainer` has as attributes.
        classes: those that the model is trained on.
        steps_done: by the checkpoint of another program that the script has resumed from.
        saved_loaders: the states, by number, of the loaders that a resume has yet to restore.
        resumes_for_its_job: whether a requeue, and not the user, has had the script resume.
        idle: while it is open, a stop signal ends the script at once.
        undo: ends what the training has opened.
    """

    is_only_scored = False  # by `eval` or `predict`

    def __init__(self, script: Script, *, is_unchanged: bool = True) -> None:
        self.script, self.is_unchanged, self._typed = script, is_unchanged, script.keys()
        self.attributes: Callable[[], dict[str, Any]] = dict
        self.config: Config | None = None
        self.flags: Values = {}
        self.early_files: list[Path] = []  # config.yaml, written before the folder is taken over
        self.spelling = Spelling()
        self.loaders: WeakKeyDictionary[Any, TrainData] = WeakKeyDictionary()
        self.saved_loaders: dict[int, dict[str, Any]] = {}
        self.loaders_built = self.steps_done = 0
        self.checkpointers: WeakKeyDictionary[Any, Loads] = WeakKeyDictionary()
        self.folders: set[Path] = set()  # those that d2dist has taken over
        self.classes: Classes | None = None
        self.tested: list[tuple[list[str], TestData]] | None = None  # while an evaluation runs
        self.evaluators: dict[str, FastEvaluator] = {}
        self.read_datasets: Callable | None = None  # stands in for the catalog for a moment
        self.stopper: Stopper | None = None
        self.idle, self.undo = contextlib.ExitStack(), contextlib.ExitStack()
        self.has_begun_to_train, self.resumes_for_its_job = False, script.has_saved

    @property
    def settings(self) -> Settings:
        cfg = OmegaConf.create(flags={"allow_objects": True})
        for key, value in self.attributes().items():
            OmegaConf.update(cfg, key, sorted(value) if isinstance(value, set) else value)
        if isinstance(self.config, Lazy) and "d2dist" in self.config.cfg:
            cfg.merge_with({"d2dist": OmegaConf.to_container(self.config.cfg.d2dist, resolve=True)})
        cfg.merge_with(self._typed)
        return read_settings(cfg)

    @property
    def values(self) -> Values:
        """Those of the config, the script's own flags and the typed `d2dist.*` keys."""
        ignored = {IGNORE: list(patterns)} if (patterns := self.settings.resume.ignore) else {}
        own = self.config.values if self.config else {}
        return own | self.flags | config_values(self._typed) | ignored

    def note_config(self, cfg: Any) -> None:
        self.config = config_of(cfg) or self.config
        if isinstance(self.config, Yacs):
            self.spelling.keys = YACS | self.spelling.keys

    def note_config_of(self, trainer: Any) -> None:
        """Note a yacs config as it is now. A LazyConfig stays as it was, without built objects."""
        if not isinstance(self.config, Lazy):
            self.note_config(getattr(trainer, "cfg", self.config and self.config.cfg))

    def remove_early_files(self) -> None:
        while self.early_files:
            self.early_files.pop().unlink(missing_ok=True)
