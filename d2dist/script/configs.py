"""A script's config, with one set of methods for yacs and for LazyConfigs."""

import abc
import copy
from collections.abc import Sequence
from typing import Any

from detectron2 import data, engine, evaluation
from detectron2.config import CfgNode, LazyCall, instantiate
from omegaconf import DictConfig, OmegaConf

from d2dist import d2compat
from d2dist.config import nodes, overrides
from d2dist.config.changes import Values
from d2dist.config.loading import apply_overrides
from d2dist.config.values import config_values
from d2dist.errors import ConfigError


class Config(abc.ABC):
    """The methods edit the script's own object. `values` and `files` are from when it was noted."""

    def __init__(self, cfg: Any) -> None:
        self.cfg, self.values = cfg, config_values(cfg)
        self.files = d2compat.config_files(cfg)

    @property
    @abc.abstractmethod
    def output_dir(self) -> str | None: ...

    @abc.abstractmethod
    def datasets(self, loader: str) -> list[str]:
        """The registered names that the "train" or the "test" loader reads."""

    @abc.abstractmethod
    def edit_for_scoring(self, typed: Sequence[str], device: str) -> None:
        """Apply `typed`, and spare the script its initial weights and its training data."""

    @abc.abstractmethod
    def redirect_output(self, folder: str) -> None: ...

    @abc.abstractmethod
    def use_test_set(self, trainer: Any, name: str, tasks: list[str] | None) -> None:
        """Have the script score only this COCO set."""

    @abc.abstractmethod
    def test_sets(self, trainer: Any) -> list[list[str]]:
        """The datasets of each test loader. Empty if the script tests in a way of its own."""

    @abc.abstractmethod
    def build_test_loader(self, trainer: Any, datasets: list[str]) -> Any: ...

    @abc.abstractmethod
    def build_evaluator(self, trainer: Any, datasets: list[str], folder: str) -> Any: ...


class Yacs(Config):
    @property
    def output_dir(self) -> str | None:
        return self.cfg.get("OUTPUT_DIR")

    def datasets(self, loader: str) -> list[str]:
        return _listed(self.cfg.DATASETS[loader.upper()])

    def edit_for_scoring(self, typed: Sequence[str], device: str) -> None:
        self.cfg.MODEL.update(WEIGHTS="", DEVICE=device)  # which a frozen node allows too
        for word in typed:
            try:
                self.cfg.merge_from_list(word.split("=", 1))
            except (AssertionError, ValueError) as error:
                raise ConfigError(f"The override {word!r} cannot be applied: {error}.") from None

    def redirect_output(self, folder: str) -> None:
        self.cfg["OUTPUT_DIR"] = folder

    def use_test_set(self, trainer: Any, name: str, tasks: list[str] | None) -> None:
        def build_evaluator(cfg: CfgNode, name: str, *_: Any, **__: Any) -> Any:
            sigmas, folder = cfg.TEST.KEYPOINT_OKS_SIGMAS, f"{cfg.OUTPUT_DIR}/inference"
            return evaluation.COCOEvaluator(name, tasks, True, folder, kpt_oks_sigmas=sigmas)

        self.cfg.DATASETS["TEST"] = (name,)
        type(trainer).build_evaluator = staticmethod(build_evaluator)

    def test_sets(self, trainer: Any) -> list[list[str]]:
        test = getattr(getattr(trainer, "test", None), "__func__", None)
        is_stocks = test is engine.DefaultTrainer.test.__func__
        return [[name] for name in self.datasets("test") if is_stocks]

    def build_test_loader(self, trainer: Any, datasets: list[str]) -> Any:
        build = getattr(trainer, "build_test_loader", data.build_detection_test_loader)
        return build(self.cfg, datasets[0])

    def build_evaluator(self, trainer: Any, datasets: list[str], folder: str) -> Any:
        (cfg := self.cfg.clone())["OUTPUT_DIR"] = folder
        try:
            return trainer.build_evaluator(cfg, datasets[0])
        except NotImplementedError:  # stock then passes the set over
            return evaluation.DatasetEvaluators([])


class Lazy(Config):
    @property
    def output_dir(self) -> str | None:
        return OmegaConf.select(self.cfg, "train.output_dir") or self.cfg.get("output_dir")

    def datasets(self, loader: str) -> list[str]:
        return _listed(OmegaConf.select(self.cfg, f"dataloader.{loader}.dataset.names") or ())

    def edit_for_scoring(self, typed: Sequence[str], device: str) -> None:
        OmegaConf.update(self.cfg, "train.init_checkpoint", "")
        if device == "cpu":
            overrides.move_to_cpu(self.cfg)
        if self.datasets("train"):
            self.cfg.dataloader.train.dataset._target_ = lambda **_: []
        apply_overrides(self.cfg, typed)

    def redirect_output(self, folder: str) -> None:
        overrides.redirect_output(self.cfg, folder)

    def use_test_set(self, trainer: Any, name: str, tasks: list[str] | None) -> None:
        nodes.require_keys(self.cfg, "dataloader.test.dataset")
        loaders = self.cfg.dataloader
        load = LazyCall(data.get_detection_dataset_dicts)
        loaders.test.dataset = load(names=name, filter_empty=False)
        loaders.evaluator = LazyCall(evaluation.COCOEvaluator)(
            dataset_name=name, tasks=tasks, output_dir=self.output_dir
        )

    def test_sets(self, trainer: Any) -> list[list[str]]:
        parts = (OmegaConf.select(self.cfg, f"dataloader.{key}") for key in ("test", "evaluator"))
        return [self.datasets("test")] if all(map(nodes.target_of, parts)) else []

    def build_test_loader(self, trainer: Any, datasets: list[str]) -> Any:
        nodes.require_keys(self.cfg, "dataloader.test")
        return instantiate(self.cfg.dataloader.test)

    def build_evaluator(self, trainer: Any, datasets: list[str], folder: str) -> Any:
        node = self.cfg.dataloader.evaluator
        overrides.redirect_evaluators(node := copy.deepcopy(node), folder)
        return instantiate(node)


def config_of(cfg: Any) -> Config | None:
    """None for an object of any other kind."""
    if isinstance(cfg, CfgNode) and "DATASETS" in cfg:
        return Yacs(cfg)
    return Lazy(cfg) if isinstance(cfg, DictConfig) else None


def own_flags(args: Any, argv: Sequence[str]) -> Values:
    """The values of the flags in `argv` that the script has added to detectron2's."""
    typed = {word.partition("=")[0].lstrip("-").replace("-", "_") for word in argv}
    names = typed - vars(engine.default_argument_parser().parse_args([])).keys()
    given = getattr(args, "__dict__", {})
    return config_values({"args": {name: given[name] for name in sorted(names & given.keys())}})


def _listed(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))
