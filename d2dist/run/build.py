"""`build_run`: the one place where a config becomes a model, a loader, a trainer and hooks."""

import contextlib
import copy
import logging
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import instantiate
from detectron2.engine import HookBase, IterationTimer, LRScheduler
from detectron2.utils import comm
from detectron2.utils.events import EventWriter
from omegaconf import DictConfig, OmegaConf
from torch import nn

from d2dist import d2compat, rng
from d2dist.checkpoint.checkpointer import RunCheckpointer
from d2dist.checkpoint.trained import Trained
from d2dist.checkpoint.untrusted import reading_safely
from d2dist.checkpoint.weights import Fit, load_weights
from d2dist.config import nodes, overrides, train_settings
from d2dist.config.changes import differences
from d2dist.config.roles import Role
from d2dist.config.values import config_values, keys_following
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import ConfigError, D2DistError
from d2dist.evaluation.classes import UNNAMED, Classes, classes_of
from d2dist.evaluation.scoring import Evaluation
from d2dist.hooks.best import BestCheckpoint
from d2dist.hooks.bundle import training_hooks
from d2dist.hooks.evaluation import EvalHook
from d2dist.hooks.periodic import PeriodicCheckpointer
from d2dist.hooks.wandb_writer import WandbWriter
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
from d2dist.run.labelled_sets import LabelledSet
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
    kind: "type[Run] | None" = None,
    **facts: Any,
) -> "Run":
    """The run that `cfg` describes, fitted to this machine's device. The run goes on to edit `cfg`.

    Args:
        plan: how it starts. Only a training needs one.
        weightless: build the model without weights or a device, for a forecast.
        scratch: only try the run: write into this folder, and use the CPU if there is no GPU.
        kind: a subclass of `Run` to build.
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
    return (kind or Run)(cfg, plan, folder, weightless, **facts)


class Run:
    """The parts of a run. Each is built when it is first asked for.

    So every command gets the parts that `train` would, and builds only those that it needs.

    Args:
        code: the user's files, of which a training keeps a copy.
        trained: the checkpoint that a command scores, beside any training.
        keeps_predictions: whether a stopped evaluation can leave its predictions in the folder.
    """

    is_only_tried = False  # by `doctor`
    is_a_script = False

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
        self.cfg, self.plan, self._folder, self._weightless = cfg, plan, folder, weightless
        self._code, self._trained = code or Code(), trained
        self._keeps_predictions = keeps_predictions
        # What the folder keeps, which stock can run: the config without d2dist's loader in it.
        self._given = copy.deepcopy(cfg)
        # Read now, before a part can change an object.
        self.values = config_values(cfg) if plan or trained else {}
        self.steps_per_epoch: int | None = None  # set by `count_epochs`
        self.checked: dict[str, dict[str, Any]] = {}  # each check's `input` and `warnings`

    def require(self, part: str) -> None:
        """Build the part of that name, or raise."""
        getattr(self, part)

    # Settings.

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.cfg)

    @cached_property
    def model_settings(self) -> train_settings.ModelSettings:
        return train_settings.read_model_settings(self.cfg)

    @cached_property
    def loop(self) -> train_settings.LoopSettings:
        return train_settings.read_loop_settings(self.cfg)

    def require_known_ddp_keys(self) -> None:
        takers = create_ddp_model, nn.parallel.DistributedDataParallel
        known = [name for each in takers for name in nodes.parameters_of(each)[1:]]
        known = [name for name in known if name not in ("fixed_buckets", "kwargs")]
        train_settings.require_known("train.ddp", self.model_settings.ddp, known)

    def datasets(self, loader: str) -> list[str]:
        """The registered names that `dataloader.LOADER` reads. "test" needs an evaluator."""
        is_used = loader != "test" or self.cfg.dataloader.get("evaluator")
        return nodes.dataset_names(self.cfg.dataloader.get(loader)) if is_used else []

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
            return _weightless_model(self.cfg)
        nodes.require_keys(self.cfg, "model")
        return instantiate(self.cfg.model).to(self.model_settings.device)

    @property
    def starts_from_initial_weights(self) -> bool:
        return self._trained is None and not (self.plan and self.plan.checkpoint)

    @cached_property
    def loaded_weights(self) -> Fit | None:
        """Load the initial or the scored weights. None if there are none, as in a resume."""
        if scored := self._trained:
            keys = self.model_settings.average
            saved = {"ema_state": self.average} if keys and keys.use_for_eval_only else {}
            with reading_safely(scored.path):
                checkpointer = DetectionCheckpointer(self.model, **saved)
                fit = load_weights(checkpointer, scored.file, shown_as=scored.path)
        elif self.starts_from_initial_weights and (path := self.initial_weights()):
            fit = load_weights(DetectionCheckpointer(self.model), path)
        else:
            return None
        return fit.without_the_rest()

    @cached_property
    def average(self) -> MovingAverage | None:
        keys = self.model_settings.average
        return MovingAverage(self.model, keys.decay, keys.device) if keys else None

    @cached_property
    def evaluation(self) -> Evaluation:
        changes = differences(self._trained.config if self._trained else None, self.values)
        options = test_sets.Options(
            self.settings.eval,
            self.model_settings.device,
            self.values,
            {c.key for c in changes if c.key.startswith("model.") and c.role is Role.TRAINING},
            self._code,
            self.journals,
            lambda: self.trained_classes or UNNAMED,
        )
        return test_sets.build_evaluation(self.cfg, options)

    @cached_property
    def journals(self) -> Path | None:
        folder = OmegaConf.select(self.cfg, "train.output_dir")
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

    @cached_property
    def why_not_planned(self) -> str | None:
        return overrides.reason_to_keep_the_loader(self.cfg, self.settings)

    @cached_property
    def loader_node(self) -> DictConfig:
        if self.why_not_planned:
            logger.info(self.why_not_planned)
        else:
            overrides.wire_loader(self.cfg, self.settings)
        return self.cfg.dataloader.train

    @cached_property
    def _train_data(self) -> tuple[Any, LabelledSet]:
        node = self.loader_node
        overrides.wire_padding(self.cfg, padding_of(self.model))
        return train_loader.build_loader(node, self.settings)

    @property
    def train_loader(self) -> Any:
        return self._train_data[0]

    @property
    def training_set(self) -> LabelledSet:
        return self._train_data[1]

    def validation_set(self) -> LabelledSet | None:
        """That of `dataloader.val_loss`, which this loads anew."""
        node = self.cfg.dataloader.get("val_loss")
        if not (isinstance(node, DictConfig) and "dataset" in node and "mapper" in node):
            return None
        with rng.preserved(), dataset_errors_explained():
            dataset, mapper = instantiate(node.dataset), instantiate(node.mapper)
        return LabelledSet.of("dataloader.val_loss", nodes.dataset_names(node), dataset, mapper, {})

    def forecast_loaders(self, ranks: int) -> tuple[Any, Any]:
        """The first of `ranks` ranks' planned loader, and the same grouped by shape.

        They are planned even where the run's own would not be, to show what that would gain.
        """
        cfg = self.cfg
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
        cfg, generators, loader = self.cfg, rng.capture(), self.train_loader
        own = getattr(loader, "steps_per_epoch", None) or steps_per_epoch_of(loader)
        self.steps_per_epoch = steps = on_main_rank(lambda: own)  # ranks' samplers may differ
        if not steps:
            raise ConfigError(
                "train.max_epochs needs a dataset or a loader with a length. Use train.max_iter."
            )
        changed, why = keys_following(cfg, "train.max_iter"), f"{epochs} epochs of {steps} steps"
        overrides.change(cfg, "train.max_iter", max(1, round(epochs * steps)), why)
        self._given.train.max_iter = cfg.train.max_iter
        self.values |= {k: v for k, v in config_values(self._given).items() if k in changed}
        self.loop = train_settings.read_loop_settings(cfg)
        if any(key.startswith(("model.", "dataloader.train.")) for key in changed):
            del self.model, self._train_data  # they were built from the old max_iter
            rng.restore(generators)

    # The training.

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        nodes.require_keys(self.cfg, "optimizer")
        self.cfg.optimizer.params.model = self.model
        optimizer = instantiate(self.cfg.optimizer)
        if self.model_settings.clip_grad is not None:
            clip_gradients(optimizer, **self.model_settings.clip_grad)
        return optimizer

    @cached_property
    def scheduler(self) -> Any:
        """An fvcore schedule, as stock takes, or one of torch's own, which needs the optimizer."""
        nodes.require_keys(self.cfg, "lr_multiplier")
        node = self.cfg.lr_multiplier
        if "optimizer" in nodes.parameters_of(nodes.target_of(node)):
            node.optimizer = self.optimizer
        return instantiate(node)

    @cached_property
    def ddp_model(self) -> nn.Module:
        if comm.get_world_size() > 1:  # as in stock, a lone rank ignores train.ddp
            self.require_known_ddp_keys()
        options = {"fixed_buckets": self.settings.resume.fixed_buckets, **self.model_settings.ddp}
        return create_ddp_model(self.model, **options)

    @cached_property
    def trainer(self) -> Trainer:
        return self._trainer_of(self.train_loader, self.optimizer, self.ddp_model)

    def idle_trainer(self) -> Trainer:
        """A trainer for a trial outside a run. It has no loader and no DDP."""
        has_one = "optimizer" in self.cfg
        optimizer = self.optimizer if has_one else torch.optim.SGD(self.model.parameters(), 0)
        return self._trainer_of((), optimizer, self.model)

    def _trainer_of(self, loader: Any, optimizer: Any, model: nn.Module) -> Trainer:
        keys, step = self.model_settings, vars(self.settings.step)
        return Trainer(model, loader, optimizer, amp=keys.amp, precision=keys.precision, **step)

    @cached_property
    def checkpointer(self) -> RunCheckpointer:
        assert self.plan is not None
        files = d2compat.config_files(self._given) if comm.is_main_process() else {}
        folder = RunFolder(self.cfg.train.output_dir)
        return RunCheckpointer(
            self.model,
            Takeover(self.plan, folder, self._code, self.values, files),
            trainer=self.trainer,
            train_seed=self.cfg.train.seed,
            apply_new_lr=self.settings.resume.apply_new_lr,
            classes=self.trained_classes,
            checked=self.checked,
            **({"ema_state": self.average} if self.average else {}),
        )

    def users_hooks(self) -> list[HookBase]:
        return config_hooks.build(self.cfg, "hooks", HookBase, self.offered_to_hooks())

    def offered_to_hooks(self) -> dict[str, Any]:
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
            writers += config_hooks.build(self.cfg, "writers", EventWriter, self.offered_to_hooks())
            if loop.wandb:  # its params are read only now, since they may refer to the seed
                params = train_settings.params_if_enabled(self.cfg, "train.wandb")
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
