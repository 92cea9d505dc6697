"""`build_run`: the one place where a config becomes a model, a loader, a trainer and hooks."""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.engine import HookBase, IterationTimer, LRScheduler
from detectron2.utils import comm
from detectron2.utils.events import EventWriter
from omegaconf import DictConfig, OmegaConf
from torch import nn

from d2dist import d2compat, rng
from d2dist.checkpoint.checkpointer import RunCheckpointer
from d2dist.checkpoint.trained import Trained
from d2dist.config import nodes, overrides, train_settings, unread
from d2dist.config.changes import differences
from d2dist.config.roles import Role
from d2dist.config.values import config_values, keys_following
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import ConfigError, D2DistError
from d2dist.evaluation.classes import Classes, classes_of
from d2dist.evaluation.scoring import Evaluation
from d2dist.hooks.best import BestCheckpoint
from d2dist.hooks.bundle import training_hooks
from d2dist.hooks.evaluation import EvalHook
from d2dist.hooks.periodic import PeriodicCheckpointer
from d2dist.hooks.wandb_writer import WandbWriter, require_wandb
from d2dist.hooks.writers import Epochs, Writers
from d2dist.launcher import devices
from d2dist.loader.build import build_train_loader
from d2dist.loader.catalog import dataset_errors_explained, require_registered
from d2dist.loader.shapes import padding_of
from d2dist.loader.unplanned import steps_per_epoch_of
from d2dist.output_dir import journals
from d2dist.output_dir.previous import relocated
from d2dist.output_dir.run_folder import RunFolder
from d2dist.preemption.stopper import Stopper
from d2dist.run import config_hooks, start, test_sets, train_loader
from d2dist.settings import Settings, read_settings
from d2dist.start.plan import StartPlan
from d2dist.start.takeover import Takeover
from d2dist.training.clipping import clip_gradients
from d2dist.training.ddp import create_ddp_model
from d2dist.training.moving_average import MovingAverage
from d2dist.training.trainer import Trainer
from d2dist.user_code import Code

logger = logging.getLogger(__name__)


def build_run(
    cfg: DictConfig,
    plan: StartPlan | None = None,
    *,
    weightless: bool = False,
    scratch: str | None = None,
    **facts: Any,
) -> "Run":
    """The run that `cfg` describes, fitted to this machine's device. The run goes on to edit `cfg`.

    Args:
        plan: how it starts. Only a training needs one.
        weightless: build the model without weights or a device, for a forecast.
        scratch: only try the run: write into this folder, and use the CPU if there is no GPU.
        facts: further fields of `Run`.
    """
    if plan:
        start.apply_to_config(cfg, plan)
    folder = Path(OmegaConf.select(cfg, "train.output_dir") or "output")
    if scratch:
        overrides.redirect_output(cfg, scratch)
    device = str(OmegaConf.select(cfg, "train.device", default="cuda"))
    if scratch and device.startswith("cuda") and not torch.cuda.is_available():
        overrides.move_to_cpu(cfg)
    elif device.startswith("cuda") and not weightless:
        devices.require_gpu(device)
        if device != "cuda" and comm.get_world_size() > 1:
            overrides.change(cfg, "train.device", "cuda", "each rank has a GPU of its own")
    if not weightless:
        overrides.adapt_to_cpu(cfg)
    return Run(cfg, plan, folder, weightless, **facts)


class Run:
    """The parts of a run. Each is built when it is first asked for, and can be given a stand-in.

    So every command gets the parts that `train` would, and builds only those that it needs.

    Args:
        code: the user's files, of which a training keeps a copy.
        trained: the checkpoint that a command scores, beside any training.
        keeps_predictions: whether a stopped evaluation can leave its predictions in the folder.
    """

    def __init__(
        self,
        cfg: DictConfig,
        plan: StartPlan | None = None,
        folder: Path = Path(),
        weightless: bool = False,
        code: Code | None = None,
        trained: Trained | None = None,
        keeps_predictions: bool = True,
    ) -> None:
        self._cfg, self._plan, self._folder, self._weightless = cfg, plan, folder, weightless
        self._code, self._trained = code or Code(), trained
        self._keeps_predictions = keeps_predictions
        # What the folder keeps, which stock can run: the config without d2dist's loader in it.
        self._given = copy.deepcopy(cfg)
        self._values = (
            config_values(cfg) if plan or trained else {}
        )  # before a part can change an object
        self.steps_per_epoch: int | None = None  # set by `count_epochs`

    # Settings, and the checks that need nothing to be built.

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self._cfg)

    @cached_property
    def model_settings(self) -> train_settings.ModelSettings:
        return train_settings.read_model_settings(self._cfg)

    @cached_property
    def loop(self) -> train_settings.LoopSettings:
        return train_settings.read_loop_settings(self._cfg)

    def checks(self, *, training: bool) -> Iterator[Callable[[], object]]:
        """Each refuses or warns of one kind of mistake. `doctor` goes on after a refusal."""
        cfg = self._cfg
        yield lambda: self.settings
        yield lambda: self.evaluation
        yield partial(unread.warn_of_unread_train_keys, cfg)
        if training:
            yield partial(nodes.require_keys, cfg, "train.device", "optimizer", "lr_multiplier")
            yield self._check_wandb
            yield lambda: [config_hooks.calls_in(cfg, name) for name in ("hooks", "writers")]
            yield lambda: train_loader.check_batch_size(self._loader_node, self.settings.step.size)

    def _check_wandb(self) -> None:
        if self.loop.wandb and "kwargs" not in (known := nodes.parameters_of(require_wandb().init)):
            given = OmegaConf.select(self._cfg, "train.wandb.params") or ()
            train_settings.require_known("train.wandb.params", given, known)

    def check_ddp_keys(self) -> None:
        takers = create_ddp_model, nn.parallel.DistributedDataParallel
        known = [name for each in takers for name in nodes.parameters_of(each)[1:]]
        known = [name for name in known if name not in ("fixed_buckets", "kwargs")]
        train_settings.require_known("train.ddp", self.model_settings.ddp, known)

    def datasets(self, loader: str) -> list[str]:
        """The registered names that `dataloader.LOADER` reads. "test" needs an evaluator."""
        is_used = loader != "test" or self._cfg.dataloader.get("evaluator")
        return nodes.dataset_names(self._cfg.dataloader.get(loader)) if is_used else []

    def require_datasets(self, *loaders: str) -> None:
        """Refuse an unknown dataset now, and not at the first evaluation, hours from now."""
        for name in (name for loader in loaders for name in self.datasets(loader)):
            require_registered(name)

    def initial_weights(self, *, may_have_moved: bool = True) -> str:
        """`train.init_checkpoint`, or where an earlier start in the output folder has moved it."""
        path = self.model_settings.init_checkpoint
        path = relocated(path, self._folder) if may_have_moved else path
        if path and "://" not in path and not Path(path.partition("?")[0]).is_file():
            raise ConfigError(
                f"train.init_checkpoint={path} does not exist. Correct it, or start from random "
                f"weights with train.init_checkpoint=''."
            )
        return path

    # The model and its data.

    @cached_property
    def model(self) -> nn.Module:
        if self._weightless:
            return _weightless_model(self._cfg)
        nodes.require_keys(self._cfg, "model")
        return instantiate(self._cfg.model).to(self.model_settings.device)

    @cached_property
    def average(self) -> MovingAverage | None:
        keys = self.model_settings.average
        return MovingAverage(self.model, keys.decay, keys.device) if keys else None

    @cached_property
    def evaluation(self) -> Evaluation:
        changes = differences(self._trained.config if self._trained else None, self._values)
        options = test_sets.Options(
            self.settings.eval,
            self.model_settings.device,
            self._values,
            {c.key for c in changes if c.key.startswith("model.") and c.role is Role.TRAINING},
            self._code,
            self.journals,
            lambda: self.trained_classes,
        )
        return test_sets.build_evaluation(self._cfg, options)

    @cached_property
    def journals(self) -> Path | None:
        folder = OmegaConf.select(self._cfg, "train.output_dir")
        if not (folder and self._keeps_predictions) or "://" in folder:
            return None
        return journals.folder_for(folder, "eval" if self._trained else "training").absolute()

    @cached_property
    def trained_classes(self) -> Classes | None:
        """The training set's. None if it is not at hand, as when stock's weights are scored."""
        with contextlib.suppress(D2DistError):
            for name in self.datasets("train")[:1]:
                require_registered(name)
                return classes_of(name)
        return None

    def train_mapper(self) -> Any:
        with contextlib.suppress(Exception):  # the loader's check reports it
            return instantiate(self._cfg.dataloader.train.mapper)
        return None

    @cached_property
    def why_not_planned(self) -> str | None:
        return overrides.reason_to_keep_the_loader(self._cfg, self.settings)

    @cached_property
    def _loader_node(self) -> DictConfig:
        if self.why_not_planned:
            logger.info(self.why_not_planned)
        else:
            overrides.wire_loader(self._cfg, self.settings)
        return self._cfg.dataloader.train

    @cached_property
    def train_loader(self) -> Any:
        node = self._loader_node
        overrides.wire_padding(self._cfg, padding_of(self.model))
        return train_loader.build_loader(node, self.settings)

    def forecast_loaders(self, ranks: int) -> tuple[Any, Any]:
        """The first of `ranks` ranks' planned loader, and the same grouped by shape.

        They are planned even where the run's own would not be, to show what that would gain.
        """
        cfg = self._cfg
        nodes.require_keys(cfg, "dataloader.train.dataset", "dataloader.train.total_batch_size")
        if train_settings.given_seed(cfg) is None:
            overrides.change(cfg, "train.seed", 0, "for the forecast")
        overrides.wire_loader(cfg, self.settings)
        overrides.wire_padding(cfg, padding_of(self.model))
        given = train_loader.arguments_for_a_forecast(cfg.dataloader.train)
        given |= {"rank": 0, "world_size": ranks}
        build = partial(build_train_loader, **given)
        with dataset_errors_explained():  # a mapper of the user's own is tried on a few images
            by_shape = build(group_by="shape")
            return build() if given.get("group_by") == "length" else by_shape, by_shape

    def count_epochs(self) -> None:
        """Turn `train.max_epochs` into `train.max_iter`, if the config has it."""
        if (epochs := self.loop.max_epochs) is None:
            return
        cfg, generators, loader = self._cfg, rng.capture(), self.train_loader
        own = getattr(loader, "steps_per_epoch", None) or steps_per_epoch_of(loader)
        self.steps_per_epoch = steps = on_main_rank(lambda: own)  # ranks' samplers may differ
        if not steps:
            raise ConfigError(
                "train.max_epochs needs a dataset or a loader with a length. Use train.max_iter."
            )
        changed, why = keys_following(cfg, "train.max_iter"), f"{epochs} epochs of {steps} steps"
        overrides.change(cfg, "train.max_iter", max(1, round(epochs * steps)), why)
        self._given.train.max_iter = cfg.train.max_iter
        self._values |= {k: v for k, v in config_values(self._given).items() if k in changed}
        self.loop = train_settings.read_loop_settings(cfg)
        if any(key.startswith(("model.", "dataloader.train.")) for key in changed):
            del self.model, self.train_loader  # they were built from the old max_iter
            rng.restore(generators)

    # The training.

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        nodes.require_keys(self._cfg, "optimizer")
        self._cfg.optimizer.params.model = self.model
        optimizer = instantiate(self._cfg.optimizer)
        if self.model_settings.clip_grad is not None:
            clip_gradients(optimizer, **self.model_settings.clip_grad)
        return optimizer

    @cached_property
    def scheduler(self) -> Any:
        """An fvcore schedule, as stock takes, or one of torch's own, which needs the optimizer."""
        nodes.require_keys(self._cfg, "lr_multiplier")
        node = self._cfg.lr_multiplier
        if "optimizer" in nodes.parameters_of(nodes.target_of(node)):
            node.optimizer = self.optimizer
        return instantiate(node)

    @cached_property
    def ddp_model(self) -> nn.Module:
        if comm.get_world_size() > 1:  # as in stock, a lone rank ignores train.ddp
            self.check_ddp_keys()
        options = {"fixed_buckets": self.settings.resume.fixed_buckets, **self.model_settings.ddp}
        return create_ddp_model(self.model, **options)

    @cached_property
    def trainer(self) -> Trainer:
        return self._trainer_of(self.train_loader, self.optimizer, self.ddp_model)

    def idle_trainer(self) -> Trainer:
        """A trainer for a trial outside a run. It has no loader and no DDP."""
        has_one = "optimizer" in self._cfg
        optimizer = self.optimizer if has_one else torch.optim.SGD(self.model.parameters(), 0)
        return self._trainer_of((), optimizer, self.model)

    def _trainer_of(self, loader: Any, optimizer: Any, model: nn.Module) -> Trainer:
        keys, step = self.model_settings, vars(self.settings.step)
        return Trainer(model, loader, optimizer, amp=keys.amp, precision=keys.precision, **step)

    @cached_property
    def checkpointer(self) -> RunCheckpointer:
        assert self._plan is not None
        files = d2compat.config_files(self._given) if comm.is_main_process() else {}
        folder = RunFolder(self._cfg.train.output_dir)
        return RunCheckpointer(
            self.model,
            Takeover(self._plan, folder, self._code, self._values, files),
            trainer=self.trainer,
            train_seed=self._cfg.train.seed,
            apply_new_lr=self.settings.resume.apply_new_lr,
            classes=self.trained_classes,
            **({"ema_state": self.average} if self.average else {}),
        )

    def users_hooks(self) -> list[HookBase]:
        return config_hooks.build(self._cfg, "hooks", HookBase, self._offered())

    def check_writers(self) -> None:
        config_hooks.check_writers(self._cfg, self._offered())

    def _offered(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "checkpointer": self.checkpointer}

    def hooks(self, stopper: Stopper) -> list[HookBase | None]:
        """All of the run's hooks, ready to register. This opens the writers."""
        loop, average = self.loop, self.average
        own = training_hooks(
            self.checkpointer,
            partial(self.evaluation.during_training, self.model, average and average.model),
            max_iter=loop.max_iter,
            eval_period=loop.eval_period,
            log_period=loop.log_period,
            stopper=stopper,
            optimize_jit=self.settings.resume.optimize_jit,
            save_every_s=self.settings.preemption.save_every_s,
            **loop.checkpointer,
        )
        own.find(Epochs).steps_per_epoch = self.steps_per_epoch
        own += self.users_hooks()
        if loop.best:
            saver = own.find(PeriodicCheckpointer)
            own.append(BestCheckpoint(saver, loop.best, bool(self.evaluation.test_sets)))
        if comm.is_main_process():
            writers = d2compat.writers_of(own.find(Writers))
            writers += config_hooks.build(self._cfg, "writers", EventWriter, self._offered())
            if loop.wandb:  # its params are read only now, since they may refer to the seed
                params = train_settings.params_if_enabled(self._cfg, "train.wandb")
                writers += [WandbWriter(self.checkpointer, own.find(EvalHook), params)]
        scheduler = LRScheduler(scheduler=self.scheduler)
        return [IterationTimer(), average and average.hook, scheduler, *own]


def _weightless_model(cfg: DictConfig) -> nn.Module:
    cfg = copy.deepcopy(cfg)
    overrides.move_to_cpu(cfg)
    # On the meta device a model takes no memory, and no time for random weights.
    with contextlib.suppress(Exception), torch.device("meta"):
        return instantiate(cfg.model)
    try:
        return instantiate(cfg.model)
    except Exception as error:
        logger.warning(
            f"The model cannot be built here ({error!r}). It is taken to pad to 32, and to train "
            f"no batch statistics."
        )
        vars(stand_in := nn.Identity())["size_divisibility"] = 32
        return stand_in
