"""`doctor`'s part for a config: it does what a run would, short of training, and goes on."""

import contextlib
import itertools
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import DatasetCatalog, MetadataCatalog, get_detection_dataset_dicts
from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from omegaconf import DictConfig
from torch import nn

from d2dist import d2compat
from d2dist.batching.cost import Padding
from d2dist.config import overrides
from d2dist.errors import ConfigError, D2DistError, DataError, first_few
from d2dist.loader.catalog import dataset_errors_explained, require_registered
from d2dist.loader.mapping import Steps
from d2dist.loader.paths import problem_with_paths
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.shapes import padding_of
from d2dist.loader.shared_dataset import get_shared_dataset_dicts
from d2dist.output_dir.previous import relocated
from d2dist.run import build as parts
from d2dist.run import config_hooks as extras
from d2dist.run import test_sets as evaluate
from d2dist.settings import Settings, read_settings
from d2dist.training.ddp import create_ddp_model
from d2dist.training.micro_batch_size import choose_for, require_runnable
from d2dist.training.trainer import Trainer

_BATCHES = 3
_STEPS_SEARCHED = 500


class Rehearsal:
    """Every rank must run one. A check is skipped if it needs what failed on any rank.

    Attributes:
        findings: a line for each check that passed.
        problems: one for each that did not.
    """

    def __init__(self, cfg: DictConfig, config_file: str) -> None:
        self._cfg, self._config_file = cfg, config_file
        self.findings: list[str] = []
        self.problems: list[str] = []

    def run(self) -> None:
        cfg = self._cfg
        self._folder = Path(cfg.train.get("output_dir") or "output")
        # Datasets and evaluators talk while they load, and may write a cache.
        with tempfile.TemporaryDirectory() as aside, contextlib.redirect_stdout(sys.stderr):
            self._redirect_output(aside)
            settings = self._check("config", self._read_config) or Settings()
            self._check("config", parts.check_training_keys, cfg)
            takers = create_ddp_model, nn.parallel.DistributedDataParallel
            self._check("config", parts.check_arguments, cfg, "ddp", *takers)
            model = self._check("model", self._build_model)
            if model is not None:
                self._check("weights", self._load_weights, model)
            else:
                self._check("weights", self._find_weights)
            loaded = {name: self._check("dataset", self._load, name) for name in self._datasets()}
            usable = {name for name, classes in loaded.items() if classes is not None}
            loader = None
            if usable >= set(self._datasets("train")):
                loader = self._check("train loader", self._map_batches, settings, model)
            self._check_evaluation(usable)
            if model is not None:
                counts = {name: loaded[name] for name in self._datasets("train") if name in usable}
                self._check("classes", _compare_classes, model, counts)
                self._check_training(model, loader)

    def _check(self, subject: str, work: Callable, *arguments: Any) -> Any:
        """The result of `work`, or None if it failed anywhere."""
        result = problem = None
        try:
            result = work(*arguments)
        except D2DistError as error:
            problem = f"{subject}: {str(error).strip().splitlines()[-1]}"
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            text = (str(error).strip() or "no message").splitlines()[-1]
            where = f"{place.filename}, line {place.lineno}"
            kind = f"{type(error).__name__}: "  # a worker's message has it already
            problem = f"{subject}: {kind}{text.removeprefix(kind)} ({where})"
        found = [each for each in comm.all_gather(problem) if each]
        self.problems += [each for each in dict.fromkeys(found) if each not in self.problems]
        return None if found else result

    def _redirect_output(self, aside: str) -> None:
        if weights := self._cfg.train.get("init_checkpoint"):  # it may refer to the real folder
            self._cfg.train.init_checkpoint = weights
        self._cfg.train.output_dir = aside
        for _, node in overrides.walk(self._cfg.dataloader.get("evaluator"), "evaluator"):
            if isinstance(node, DictConfig) and node.get("output_dir"):
                node.output_dir = aside

    def _read_config(self) -> Settings:
        overrides.warn_of_unread_keys(self._cfg)
        overrides.warn_of_a_projects_own_rates(self._cfg, self._config_file)
        return read_settings(self._cfg)

    def _build_model(self) -> nn.Module:
        cfg = self._cfg
        if torch.device(cfg.train.device).type == "cuda" and not torch.cuda.is_available():
            cfg.train.device = "cpu"
            if "device" in cfg.model:  # detrex's models move tensors there themselves
                cfg.model.device = "cpu"
        if cfg.train.device == "cpu":
            overrides.adapt_to_cpu(cfg)
        model = parts.build_model(cfg)
        size = sum(each.numel() for each in model.parameters())
        self.findings.append(f"model: {type(model).__name__}, {size / 1e6:.1f} M parameters")
        return model

    def _find_weights(self) -> str:
        named = self._cfg.train.get("init_checkpoint") or ""
        return parts.existing(relocated(named, self._folder))

    def _load_weights(self, model: nn.Module) -> None:
        if not (path := self._find_weights()):
            self.findings.append("weights: none are named, so training starts from random ones")
            return
        missing, misshapen, unused = d2compat.keys_that_do_not_fit(model, path)
        names = dict(model.named_parameters()).keys()  # a buffer may be filled by default
        fitting = len(names - {*missing, *misshapen})
        if names and not fitting:
            raise ConfigError(
                f"No key of {path} fits the model. It has {first_few(unused or misshapen)}, and "
                f"the model has {first_few([*names])}. Give weights of this architecture."
            )
        self.findings.append(f"weights: {path} fills {fitting} of {len(names)} parameter tensors")
        kinds = {"of another shape": misshapen, "missing": missing, "not used": unused}
        self.findings += [f"  {k}: {first_few(keys, 6)}" for k, keys in kinds.items() if keys]

    def _datasets(self, part: str | None = None) -> list[str]:
        """The registered names that a part of `dataloader` loads, or that any does."""
        loaders = self._cfg.dataloader
        used = ["train", "val_loss", *["test"] * ("evaluator" in loaders)]
        nodes = [loaders.get(each) for each in ([part] if part else used)]
        return list(dict.fromkeys(itertools.chain(*map(_names_in, nodes))))

    def _load(self, name: str) -> tuple[int, ...]:
        """The numbers of classes that a model of this dataset may have."""
        require_registered(name)
        with dataset_errors_explained():
            records = DatasetCatalog.get(name)
        if not isinstance(records, list):
            return ()
        if not records:
            raise DataError(f"{name} is empty. Check its annotation file.")
        if problem := problem_with_paths(records):
            self.findings.append(f"warning: {name}: {problem}")
        metadata = MetadataCatalog.get(name)
        things, stuff = (len(metadata.get(f"{k}_classes") or ()) for k in ("thing", "stuff"))
        objects = (each for record in records for each in record.get("annotations") or ())
        labels = 1 + max((each.get("category_id", -1) for each in objects), default=-1)
        if things and labels > things:
            raise DataError(f"{name} has {things} classes, but a category_id of {labels - 1}.")
        classes = f", {things} class{'es' * (things > 1)}" if things else ""
        self.findings.append(f"dataset {name}: {len(records)} images{classes}")
        return tuple(filter(None, [things or -labels, stuff]))

    def _map_batches(self, settings: Settings, model: nn.Module | None) -> Any:
        cfg = self._cfg
        overrides.require_keys(cfg, "dataloader.train")
        cfg.train.seed = 0
        overrides.wire_loader(cfg, settings)
        overrides.wire_padding(cfg, Padding(32) if model is None else padding_of(model))
        loader = parts.build_loader(cfg, settings)
        if isinstance(loader, PlannedLoader):
            wanted = settings.step.micro_batch_size
            size = wanted if isinstance(wanted, int) else None
            model = nn.Identity() if model is None else model
            require_runnable(size, model.train(), loader)
            loader.split_into(choose_for(size, model, loader, _is_on_gpu(model)).size)
        with loader if isinstance(loader, PlannedLoader) else contextlib.nullcontext():
            count = len(list(itertools.islice(loader, _BATCHES)))
        if not count:
            raise DataError("It gives no batch. Check the dataset, and total_batch_size.")
        line = f"train loader: {count} batches mapped"
        if overrides.optional(cfg, "train.max_epochs") is not None:
            steps = parts.apply_max_epochs(cfg, loader)
            line += f", {steps} steps an epoch, {cfg.train.max_iter} in all"
        self.findings.append(line)
        return loader

    def _check_evaluation(self, usable: set[str]) -> None:
        def first_batches(build: Callable, node: Any) -> None:
            list(itertools.islice(build(node), _BATCHES))

        cfg = self._cfg
        for name, (node, _) in (self._check("config", evaluate.named_test_sets, cfg) or {}).items():
            if usable >= set(_names_in(node)):
                self._check(
                    f"test loader {name}".strip(), first_batches, evaluate.build_test_loader, node
                )
                subject = f"evaluator {name}".strip()
                if (made := self._check(subject, evaluate.build_evaluator, cfg, name)) is not None:
                    self.findings.append(f"{subject}: {type(made).__name__}")
        node = overrides.optional(cfg, "dataloader.val_loss")
        if node is not None and usable >= set(_names_in(node)):
            self._check("val_loss", first_batches, evaluate.val_loss_loader, node)

    def _check_training(self, model: nn.Module, loader: Any) -> None:
        cfg = self._cfg
        if "optimizer" not in cfg or "lr_multiplier" not in cfg:
            return  # which has been said
        if (optimizer := self._check("optimizer", parts.build_optimizer, cfg, model)) is None:
            return
        self._check("lr_multiplier", parts.build_scheduler, cfg, optimizer)
        if loader is None:
            return
        checkpointer = DetectionCheckpointer(model, cfg.train.output_dir)
        given = {"model": model, "optimizer": optimizer, "checkpointer": checkpointer}
        self._check("train.hooks", extras.build, cfg, "hooks", HookBase, given)
        self._check("train.writers", extras.check_writers, cfg, given)
        if _is_on_gpu(model):
            self.findings += filter(
                None, [self._check("memory", self._peak, model, loader, optimizer)]
            )

    def _peak(self, model: nn.Module, loader: Any, optimizer: Any) -> str:
        trainer = Trainer(model, (), optimizer, **overrides.amp_options(self._cfg))
        torch.cuda.reset_peak_memory_stats()
        try:
            what = run_largest_pass(trainer, loader)
        except torch.cuda.OutOfMemoryError:
            raise ConfigError(
                "The largest pass does not fit on this GPU. Lower d2dist.step.micro_batch_size, "
                "or use more ranks."
            ) from None
        used, total = torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1]
        return f"memory: {used / 2**30:.1f} of {total / 2**30:.1f} GiB at the peak, for {what}"


def run_largest_pass(trainer: Trainer, loader: Any) -> str:
    """Twice, since the first update makes the optimizer's state. Returns what the pass was."""
    if isinstance(loader, PlannedLoader):
        steps = itertools.islice(loader.planner.batches(), _STEPS_SEARCHED)
        passes = (
            s[np.concatenate(loader.split.arrange(s.sort_keys, loader.grouping))] for s in steps
        )
        costliest = (each[int(loader.grouping.cost(each.sort_keys).argmax())] for each in passes)
        draws = max(costliest, key=lambda each: loader.grouping.cost(each.sort_keys)).draws()
        load = Steps(loader.load_sample, loader.planner, loader.collate_fn, sys.maxsize)
        batches = (load[[draws]][0][0] for _ in range(2))
        what = f"the largest pass in {_STEPS_SEARCHED} steps, of {len(draws)} images"
    else:
        batches, what = (each for each in itertools.islice(loader, 2)), "the first two batches"
    for group in trainer.optimizer.param_groups:
        group["lr"] = 0.0  # without a warm-up, the real rate may ruin the weights
    with EventStorage():
        for batch in batches:
            trainer.backward(batch)
            trainer.update()
    return what


def _compare_classes(model: nn.Module, counts: dict[str, tuple[int, ...]]) -> None:
    """A negative count is the least that the labels need, where no class names are given."""
    heads = {
        name: module.num_classes
        for name, module in model.named_modules()
        if type(getattr(module, "num_classes", None)) is int and "backbone" not in name
    }
    known = [each[0] for each in counts.values() if each]
    if not heads or not known:
        return
    sizes = set(heads.values())
    # One head for things and stuff together is a panoptic model's, such as Mask2Former.
    joint = [each[-1] for each in counts.values() if each] * (len(sizes) == 1)
    if any(max(sizes) >= -n if n < 0 else n in sizes for n in known + joint):
        return
    name, (wanted, *stuff) = next(each for each in counts.items() if each[1])
    head, size = next((h for h in heads.items() if h[1] not in stuff), next(iter(heads.items())))
    raise ConfigError(
        f"The model has {size} classes, but {name} has {abs(wanted)}. Set "
        f"{'.'.join(filter(None, ['model', head]))}.num_classes={abs(wanted)}."
    )


def _names_in(loader: Any) -> Iterator[str]:
    for _, node in overrides.walk(loader, "dataloader"):
        if overrides.target_of(node) in (get_detection_dataset_dicts, get_shared_dataset_dicts):
            yield from [node.names] if isinstance(node.names, str) else node.names


def _is_on_gpu(model: nn.Module) -> bool:
    return any(each.is_cuda for each in model.parameters())
