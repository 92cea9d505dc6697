"""A script's parts in the form of a `Run`, for the declared checks."""

from functools import partial
from typing import Any

from detectron2.engine import EvalHook, LRScheduler
from torch import nn

from d2dist import d2compat
from d2dist.compat import patched
from d2dist.config.train_settings import LoopSettings
from d2dist.evaluation.classes import UNNAMED, ClassMatch
from d2dist.evaluation.scoring import Evaluation, TestData, TestSet
from d2dist.run.build import Run
from d2dist.run.labelled_sets import LabelledSet
from d2dist.script.configs import Config
from d2dist.script.parts import Parts
from d2dist.start.plan import StartPlan


class ScriptRun(Run):
    """It has the parts that the checks with `in_scripts` read, and builds none."""

    is_a_script = True
    starts_from_initial_weights = False  # the script may have loaded some in a way of its own

    def __init__(
        self, parts: Parts, plan: StartPlan, trainer: Any, model: nn.Module, start_iter: int
    ) -> None:
        self.plan, self.values, self.settings, self.checked = plan, parts.values, parts.settings, {}
        self.model, self.trainer = model, d2compat.stepper_of(trainer)
        self.loop = LoopSettings(trainer.max_iter, None, 0, 0, {}, None, False)
        own = [data for loader, data in parts.loaders.items() if loader is _loader_of(trainer)]
        data = next(iter([*own, *parts.loaders.values()]), None)
        nothing = LabelledSet("dataloader.train", "the training set", None, None, {})
        self._train_data = None, data.labelled if data else nothing
        config, hooks = parts.config, d2compat.hooks_of(trainer)
        names = data.names if data else config.datasets("train") if config else []
        self._datasets = {"train": names, "test": []}
        test_sets = []
        if config and any(isinstance(hook, EvalHook) for hook in hooks):
            self._datasets["test"] = config.datasets("test")
            test_sets = [_test_set(parts, config, trainer, s) for s in config.test_sets(trainer)]
        self.evaluation = Evaluation(test_sets, None, "", None, "")
        # A scheduler that the script has brought to a later step cannot be tried from its first.
        schedulers = [hook.scheduler for hook in hooks if isinstance(hook, LRScheduler)]
        self.scheduler = schedulers[0] if schedulers and not start_iter else None
        loads = [loads for c, loads in parts.checkpointers.items() if c.model is model]
        fits = [fit for load in loads for fit in load.fits if not plan.checkpoint]
        self.loaded_weights = max(fits, key=lambda fit: fit.share, default=None)

    def datasets(self, loader: str) -> list[str]:
        return self._datasets.get(loader, [])

    def validation_set(self) -> None:
        return None


def _loader_of(trainer: Any) -> Any:
    return getattr(trainer, "data_loader", None)


def load_test_data(parts: Parts, config: Config, trainer: Any, datasets: list[str]) -> TestData:
    """The script's test loader, with its records and its mapper if detectron2 has built it."""
    tested: list = []
    with patched(parts, tested=tested):
        loader = config.build_test_loader(trainer, datasets)
    records, mapper, _ = tested[-1][1] if tested else (None, None, None)
    return TestData(records, mapper, lambda _: loader)


def _test_set(parts: Parts, config: Config, trainer: Any, datasets: list[str]) -> TestSet:
    return TestSet(
        "",
        datasets,
        partial(load_test_data, parts, config, trainer, datasets),
        partial(config.build_evaluator, trainer, datasets),
        lambda: ClassMatch(UNNAMED, datasets[0]) if datasets else None,
        identify=NotImplemented,  # a rehearsal stores no score
    )
