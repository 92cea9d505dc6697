"""`doctor`'s checks of a config. They build the run's parts, and go on after a failure."""

import contextlib
import itertools
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from torch import nn

from d2dist import d2compat
from d2dist.config.loading import load_config, typed_keys
from d2dist.config.overrides import adapt_to_cpu
from d2dist.config.train_settings import ModelSettings, warn_of_a_projects_own_rates
from d2dist.config.unread import require_an_effect
from d2dist.errors import ConfigError, D2DistError, DataError, first_few
from d2dist.evaluation.rehearsal import rehearse
from d2dist.loader.annotations import odd_records
from d2dist.loader.catalog import dataset_errors_explained, require_registered
from d2dist.loader.paths import problem_with_paths
from d2dist.loader.planned import PlannedLoader
from d2dist.output_dir.record import Command
from d2dist.reports.peak_memory import peak_memory
from d2dist.run import start
from d2dist.run.build import Run, build_run
from d2dist.settings import Settings, read_settings
from d2dist.start.plan import Mode, StartPlan
from d2dist.user_code import Code

_BATCHES = 3
_STEPS = 2


def check_config(path: str, overrides: Sequence[str], resume: bool) -> tuple[list[str], list[str]]:
    """Do on every rank what a run would, short of training. Returns findings and problems."""
    code = Code()
    try:
        cfg = load_config(path, overrides, code.config_texts)
    except Exception as error:
        own = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == path]
        place = f", line {own[-1].lineno}" if own else ""
        return [], [f"{path}{place}: {type(error).__name__}: {error}"]
    if not {"model", "dataloader", "train"} <= cfg.keys():
        read_settings(cfg)
        return ["note: this config lacks model, dataloader or train, so it is not tried."], []
    checks = _Checks()
    # Datasets and evaluators talk while they load, and may write a cache.
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        with contextlib.suppress(Exception):  # the model's check reports a module that fails
            warn_of_a_projects_own_rates(cfg, path)
        adapt_to_cpu(cfg)
        for key in (keys := typed_keys(overrides)):
            checks.attempt("config", require_an_effect, cfg, key, keys)
        plan = checks.plan(partial(start.describe_config, cfg, path, overrides), code, resume)
        if run := checks.attempt("config", lambda: build_run(cfg, plan, scratch=scratch)):
            checks.check_all(run)
    return checks.findings, checks.problems


class _Checks:
    def __init__(self) -> None:
        self.findings: list[str] = []
        self.problems: list[str] = []
        self._records: dict[str, list] = {}

    def plan(self, describe: Callable[[], dict], code: Code, resume: bool) -> StartPlan | None:
        """How `train` would start. If it would refuse, the checks go on as for a new run."""
        if not (asked := self.attempt("config", describe)):
            return None
        decide = partial(start.decide, code=code, resume=resume, claims=False, **asked)
        if (plan := self.attempt("start", decide)) and plan.checkpoint:
            self.findings.append(f"start: resumes {plan.checkpoint.path}")
            self.findings += [f"  {change}" for change in plan.changes]
        return plan or StartPlan(
            Path(asked["output_dir"] or "").resolve(), Mode.FRESH, Command(), seed=0
        )

    def check_all(self, run: Run) -> None:
        self._run, attempt = run, self.attempt
        self._has("config", "settings", stand_in=Settings())
        self._has("config", "model_settings", stand_in=ModelSettings())
        for check in (*run.checks(training=True), run.check_ddp_keys):
            attempt("config", check)
        if has_model := self._has("model", "model", stand_in=nn.Identity()):
            size = sum(each.numel() for each in run.model.parameters()) / 1e6
            self.findings.append(f"model: {type(run.model).__name__}, {size:.1f} M parameters")

        names = {k: attempt("config", run.datasets, k) or [] for k in ("train", "val_loss", "test")}
        trained, every = names["train"], dict.fromkeys(itertools.chain(*names.values()))
        loaded = {name: attempt("dataset", self._load, name) for name in every}
        usable = {name for name, classes in loaded.items() if classes is not None}
        if has_data := usable >= set(trained) and self._has("train loader", "train_loader"):
            attempt("config", run.count_epochs)
            has_model &= self._has("model", "model", stand_in=nn.Identity())  # it may be built anew
        attempt("weights", self._load_weights if has_model else run.initial_weights)
        counts = {name: loaded[name] for name in trained if name in usable}
        attempt("classes", _compare_classes, run.model, counts)

        if not (can_train := has_model and self._has("optimizer", "optimizer")):
            run.optimizer = torch.optim.SGD([torch.zeros(())], 0)
        if not (has_model and self._has("config", "ddp_model")):
            run.ddp_model = run.model
        for name in usable & {*trained, *names["val_loss"]}:
            attempt("dataset", self._check_records, name)
        has_data = has_data and attempt("train loader", self._map_batches)
        self._check_evaluation(usable, has_model)
        if can_train:
            self._has("lr_multiplier", "scheduler")
        if can_train and has_data:
            attempt("train.hooks", run.users_hooks)
            attempt("train.writers", run.check_writers)
            if any(each.is_cuda for each in run.model.parameters()):
                self.findings += filter(None, [attempt("memory", peak_memory, run)])
            if not self.problems:  # a step would only fail again, in a less clear way
                attempt("training", self._take_steps)

    def attempt(self, subject: str, work: Callable, *arguments: Any) -> Any:
        """The result of `work`, or None if it failed on any rank. Every rank must call this."""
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

    def _has(self, subject: str, part: str, stand_in: Any = None) -> bool:
        """Whether that part of the run can be built. If not, `stand_in` takes its place."""
        is_built = self.attempt(subject, getattr, self._run, part) is not None
        if not is_built and stand_in is not None:
            setattr(self._run, part, stand_in)
        return is_built

    def _load_weights(self) -> None:
        model, path = self._run.model, self._run.initial_weights()
        if not path:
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

    def _load(self, name: str) -> tuple[int, ...]:
        """Load a dataset. Returns the numbers of classes that a model of it may have."""
        require_registered(name)
        with dataset_errors_explained():
            records = DatasetCatalog.get(name)
        if not isinstance(records, list):
            return ()
        if not records:
            raise DataError(f"{name} is empty. Check its annotation file.")
        self._records[name] = records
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

    def _map_batches(self) -> bool:
        trainer, loader = self._run.trainer, self._run.train_loader
        trainer.prepare_model()
        with loader if isinstance(loader, PlannedLoader) else contextlib.nullcontext():
            count = _count_first(lambda: iter(trainer.next_batch, None))
        if not count:
            raise DataError("It gives no batch. Check the dataset, and total_batch_size.")
        line = f"train loader: {count} batches mapped"
        if steps_per_epoch := self._run.steps_per_epoch:
            line += f", {steps_per_epoch} steps an epoch, {self._run.loop.max_iter} in all"
        self.findings.append(line)
        return True

    def _take_steps(self) -> None:
        trainer, loader = self._run.trainer, self._run.train_loader
        trainer.max_iter = self._run.loop.max_iter
        with loader if isinstance(loader, PlannedLoader) else contextlib.nullcontext():
            d2compat.replace_batches(trainer, iter(loader))
            with EventStorage() as trainer.storage:
                for trainer.iter in range(_STEPS):
                    trainer.storage.iter = trainer.iter
                    trainer.run_step()
        if comm.is_main_process():
            loss = trainer.storage.latest()["total_loss"][0]
            self.findings.append(
                f"training: {_STEPS} steps taken, the last with a loss of {loss:.4g}"
            )

    def _check_records(self, name: str) -> None:
        limit, mapper = self._run.settings.data.max_bad_samples, self._run.train_mapper()
        if not (odd := odd_records(self._records.get(name, []), mapper)):
            return
        count = f"{len(odd)} odd record{'s' * (len(odd) > 1)}"
        if len(odd) > limit:
            raise DataError(
                f"{name} has {count}: {first_few(odd, 5, '; ')}. Repair that, or set "
                f"d2dist.data.max_bad_samples={len(odd)} to have others take their place."
            )
        self.findings.append(f"warning: {name} has {count}: {first_few(odd, 5, '; ')}")

    def _check_evaluation(self, usable: set[str], has_model: bool) -> None:
        if not self._has("config", "evaluation"):
            return
        evaluation, attempt = self._run.evaluation, self.attempt
        for each in (each for each in evaluation.test_sets if usable >= set(each.datasets)):
            loads = attempt(
                f"test loader {each.name}".strip(), _count_first, lambda s=each: s.load().loader()
            )
            subject = f"evaluator {each.name}".strip()
            if has_model and loads is not None:
                made = attempt(subject, partial(rehearse, self._run.model, each, in_full=True))
            else:
                made = attempt(subject, each.build_evaluator, "")
            if made is not None:
                self.findings.append(f"{subject}: {type(made).__name__}")
        if evaluation.build_val_loss_loader and usable >= set(self._run.datasets("val_loss")):
            attempt("val_loss", _count_first, evaluation.build_val_loss_loader)


def _count_first(build_batches: Callable[[], Iterable]) -> int:
    return len(list(itertools.islice(build_batches(), _BATCHES)))


def _compare_classes(model: nn.Module, counts: dict[str, tuple[int, ...]]) -> None:
    """Refuse a model with no head that fits. A count of -n stands for n classes or more."""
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
