"""detectron2's `DefaultTrainer`, for yacs configs, with d2dist in it."""

import weakref
from typing import Any

from detectron2 import engine
from detectron2.data import build_detection_train_loader
from detectron2.utils.events import JSONWriter

from d2dist import d2compat
from d2dist.checkpoint.checkpointer import Checkpointer
from d2dist.loader.build import build_train_loader
from d2dist.loader.planned import PlannedLoader
from d2dist.training.ddp import create_ddp_model
from d2dist.training.hooks import training_hooks


class DefaultTrainer(engine.DefaultTrainer):
    """A drop-in with planned batches, DDP on any device, preemption and exact resume.

    Attributes:
        allow_changes: resume even if the dataset, seed, batch size or window has changed.
    """

    allow_changes = False

    def __init__(self, cfg: Any) -> None:
        with d2compat.default_trainer_wrapping_with(create_ddp_model):
            super().__init__(cfg)
        if cfg.SEED < 0 and isinstance(self.data_loader, PlannedLoader):
            self.data_loader.seed_was_drawn = True  # by the sampler

    @classmethod
    def build_train_loader(cls, cfg: Any, **parts: Any) -> Any:
        """The planned loader. An override can pass its own `mapper`, `dataset` or `sampler`."""
        return build_train_loader(**build_detection_train_loader.from_config(cfg, **parts))

    def build_hooks(self) -> list[Any]:
        self.checkpointer = Checkpointer(
            self.model,
            self.cfg.OUTPUT_DIR,
            trainer=weakref.proxy(self),
            allow_changes=self.allow_changes,
        )
        kept, writers = [], []
        for hook in super().build_hooks():
            if isinstance(hook, engine.EvalHook):
                evaluate = d2compat.evaluation_of(hook)
            elif isinstance(hook, engine.PeriodicWriter):
                writers = [
                    each for each in d2compat.writers_of(hook) if type(each) is not JSONWriter
                ]
            elif not isinstance(hook, engine.PeriodicCheckpointer):
                kept.append(hook)
        return kept + training_hooks(
            self.checkpointer,
            evaluate,
            max_iter=self.max_iter,
            eval_period=self.cfg.TEST.EVAL_PERIOD,
            writers=writers,
            period=self.cfg.SOLVER.CHECKPOINT_PERIOD,
        )

    def resume_or_load(self, resume: bool = True) -> None:
        self.checkpointer.resume_or_load(self.cfg.MODEL.WEIGHTS, resume=resume)
        self.start_iter = self.checkpointer.start_iter

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_trainer": d2compat.stepper_of(self).state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        engine.TrainerBase.load_state_dict(self, state_dict)
        if "_trainer" in state_dict:
            d2compat.stepper_of(self).load_state_dict(state_dict["_trainer"])
