"""`d2dist.Checkpointer`, with which a script of the user's gets its start from `plan_start`."""

import sys
from dataclasses import replace
from typing import Any

import torch

from d2dist import d2compat
from d2dist.checkpoint.checkpointer import RunCheckpointer
from d2dist.checkpoint.plain_types import plain
from d2dist.config.changes import Values
from d2dist.hooks.saving import Saver
from d2dist.output_dir.last_checkpoint import is_numbered_or_final
from d2dist.output_dir.record import Command
from d2dist.output_dir.run_folder import RunFolder
from d2dist.run import start
from d2dist.start.plan import Mode, StartPlan
from d2dist.start.takeover import Takeover
from d2dist.user_code import Code


class Checkpointer(RunCheckpointer):
    """detectron2's checkpointer, with atomic files, a fallback, and an exact resume.

    Args:
        trainer: d2dist's `Trainer` or `DefaultTrainer`, or one of detectron2's.
        allow_changes: resume even if the dataset, seed, batch size or window has changed.
        train_seed: stored, so that a run that drew its seed can have it back.

    Attributes:
        start_iter: the iteration to start from, once `resume_or_load` has run.
        config: set it to `config_values(cfg)`, to have a resume show what has changed.
        apply_new_lr: unset it to have a resume keep the checkpoint's optimizer settings.
    """

    config: Values | None = None

    def __init__(
        self,
        model: torch.nn.Module,
        save_dir: str,
        *,
        trainer: Any,
        allow_changes: bool = False,
        train_seed: int | None = None,
        **checkpointables: Any,
    ) -> None:
        folder, self._code, self._allow_changes = RunFolder(save_dir), Code(), allow_changes
        words = [word for word in sys.argv if word != "--resume"]
        self._unplanned = StartPlan(folder.path.resolve(), Mode.FRESH, Command(overrides=words))
        takeover = Takeover(self._unplanned, folder, self._code, None)
        super().__init__(model, takeover, trainer=trainer, train_seed=train_seed, **checkpointables)

    def resume_or_load(self, path: str, *, resume: bool = True) -> dict[str, Any]:
        """Continue if `resume` is set or SLURM has requeued this job, or else load `path`.

        Every rank must call this, after the hooks are registered. The folder stays as it was until
        the training begins or saves, since the script may only be evaluating.
        """
        command = Command(overrides=self._unplanned.command.overrides, config=self.config)
        allowed = self._allow_changes
        plan = start.decide(self.save_dir, command, self._code, resume, allow_changes=allowed)
        self.takeover = Takeover(plan, self.folder, self._code, self.config)
        return self.load_as_planned(path)

    def begin_training(self) -> None:
        if self.takeover.plan is self._unplanned:  # the script has loaded a file itself, or none
            self.start_iter = self._trainer.start_iter
            plan = replace(self._unplanned, mode=Mode.RESUME if self.start_iter else Mode.FRESH)
            self.takeover = Takeover(plan, self.folder, self._code, self.config)
        super().begin_training()

    def save(self, name: str, **kwargs: Any) -> None:
        """Without d2dist's hooks, a numbered or a final file is one to resume from, as in stock."""
        has_a_saver = any(isinstance(hook, Saver) for hook in d2compat.hooks_of(self._trainer))
        if has_a_saver or not is_numbered_or_final(f"{name}.pth"):
            super().save(name, **kwargs)
        elif self.save_to_disk:
            self.write(name, self.snapshot_alone() | plain(kwargs))

    def write(self, name: str, contents: dict[str, Any], *, is_provisional: bool = False) -> None:
        if self.takeover.plan is not self._unplanned:  # a script that converts a file begins no run
            self.takeover.begin()
        super().write(name, contents, is_provisional=is_provisional)
