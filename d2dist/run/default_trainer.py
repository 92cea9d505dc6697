"""detectron2's `DefaultTrainer`, for yacs configs, with d2dist in it."""

import contextlib
import functools
import weakref
from collections.abc import Sequence
from typing import Any

from detectron2 import engine
from detectron2.data import build_detection_train_loader
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, JSONWriter

from d2dist import d2compat
from d2dist.config.roles import IGNORE
from d2dist.config.values import config_values
from d2dist.errors import require_even_split
from d2dist.hooks.bundle import training_hooks
from d2dist.hooks.writers import Console
from d2dist.loader.build import build_train_loader
from d2dist.loader.planned import PlannedLoader
from d2dist.run.script_checkpointer import Checkpointer
from d2dist.settings import PreemptionSettings, StepSettings
from d2dist.training.ddp import create_ddp_model
from d2dist.training.trainer import Trainer


class DefaultTrainer(engine.DefaultTrainer, contextlib.AbstractContextManager):
    """A drop-in with planned batches, DDP on any device, preemption and exact resume.

    Leaving its `with` block ends its signal handlers, threads and loader workers.

    Attributes:
        allow_changes: resume even if the dataset, seed, batch size or window has changed.
        apply_new_lr: a resume uses a changed `BASE_LR` or other setting of the optimizer.
        ignore: patterns of the config's keys that do not change the experiment.
        max_bad_samples: how many unreadable samples may be replaced.
        micro_batch_size: the images in one pass, or "auto".
        save_every_s: the seconds after which a run saves by the clock, or None.
        speedups: the names of the speed-ups to use, or "auto".
        trainer_class: runs each step.
        trial: whether what is "auto" is timed on the device.
    """

    allow_changes = False
    apply_new_lr = True
    ignore: Sequence[str] = ()
    max_bad_samples = 0
    micro_batch_size: int | str = "auto"
    save_every_s = PreemptionSettings().save_every_s
    speedups: Sequence[str] | str = "auto"
    trainer_class = Trainer
    trial: bool | str = "auto"

    def __init__(self, cfg: Any) -> None:
        step = {name: getattr(self, name) for name in vars(StepSettings())}
        given = {name: value for name, value in step.items() if value != "auto"}
        trainer = functools.partial(self.trainer_class, amp=cfg.SOLVER.AMP.ENABLED, **given)
        with d2compat.default_trainer_using(create_ddp_model, trainer):
            super().__init__(cfg)
        if isinstance(self.data_loader, PlannedLoader):
            self._undo.enter_context(self.data_loader)
            self.data_loader.seed_was_drawn |= cfg.SEED < 0  # by the sampler

    @functools.cached_property  # since a subclass may have an `__init__` that skips this one's
    def _undo(self) -> contextlib.ExitStack:
        return contextlib.ExitStack()

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @classmethod
    def build_train_loader(cls, cfg: Any, **parts: Any) -> Any:
        """The planned loader. An override can pass its own `mapper`, `dataset` or `sampler`."""
        arguments = build_detection_train_loader.from_config(cfg, **parts)
        return build_train_loader(**arguments, max_bad_samples=cls.max_bad_samples)

    def build_hooks(self) -> list[Any]:
        self.checkpointer = Checkpointer(
            self.model,
            self.cfg.OUTPUT_DIR,
            trainer=weakref.proxy(self),
            allow_changes=self.allow_changes,
        )
        self.checkpointer.config = config_values(self.cfg) | {IGNORE: list(self.ignore)}
        self.checkpointer.apply_new_lr = self.apply_new_lr
        kept, writers = [], []
        for hook in super().build_hooks():
            if isinstance(hook, engine.PreciseBN):  # its loader is never split
                require_even_split(self.cfg.SOLVER.IMS_PER_BATCH, comm.get_world_size())
            if isinstance(hook, engine.EvalHook):
                evaluate = d2compat.evaluation_of(hook)
            elif isinstance(hook, engine.PeriodicWriter):
                given = [w for w in d2compat.writers_of(hook) if type(w) is not JSONWriter]
                writers = [
                    Console(self.max_iter) if type(w) is CommonMetricPrinter else w for w in given
                ]
            elif not isinstance(hook, engine.PeriodicCheckpointer):
                kept.append(hook)
        own = training_hooks(
            self.checkpointer,
            evaluate,
            max_iter=self.max_iter,
            eval_period=self.cfg.TEST.EVAL_PERIOD,
            writers=writers,
            period=self.cfg.SOLVER.CHECKPOINT_PERIOD,
            save_every_s=self.save_every_s,
        )
        return kept + self._undo.enter_context(own)

    def before_train(self) -> None:
        d2compat.stepper_of(self).max_iter = self.max_iter  # which decides whether a trial pays
        super().before_train()

    def resume_or_load(self, resume: bool = True) -> None:
        self.checkpointer.resume_or_load(self.cfg.MODEL.WEIGHTS, resume=resume)
        self.start_iter = self.checkpointer.start_iter

    def state_dict(self) -> dict[str, Any]:
        """detectron2 0.6 leaves the inner trainer, and so the optimizer, out of checkpoints."""
        return {**super().state_dict(), "_trainer": d2compat.stepper_of(self).state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        engine.TrainerBase.load_state_dict(self, state_dict)
        if "_trainer" in state_dict:
            d2compat.stepper_of(self).load_state_dict(state_dict["_trainer"])
