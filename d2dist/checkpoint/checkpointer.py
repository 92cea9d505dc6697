"""Saves and restores all that makes a resumed run the same as an uninterrupted one."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import LRScheduler
from detectron2.utils import comm

from d2dist import d2compat
from d2dist.checkpoint import optimizer_settings
from d2dist.checkpoint.format import RunState, SavedRank, restore_types, trained_layers_in
from d2dist.checkpoint.plain_types import plain, to_plain, unloadable_in
from d2dist.checkpoint.progress import Progress
from d2dist.checkpoint.rank_state import RankState
from d2dist.checkpoint.trained_layers import layers_in, require_the_same
from d2dist.checkpoint.weights import load_weights
from d2dist.checkpoint.writer_thread import BackgroundWriter
from d2dist.config.changes import Change, listed
from d2dist.config.secrets import without_text
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import CheckpointError, first_few
from d2dist.launcher import lifecycle
from d2dist.loader.lookahead import PlannedBatches
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.unplanned import batches_after
from d2dist.output_dir.attempts import too_large_since
from d2dist.output_dir.filesystem import retrying
from d2dist.output_dir.previous import relocated
from d2dist.start.plan import Mode, ResumePoint
from d2dist.start.takeover import Takeover

logger = logging.getLogger(__name__)

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


class RunCheckpointer(DetectionCheckpointer):
    """detectron2's checkpointer, with atomic files and an exact resume.

    Attributes:
        start_iter: the iteration to start from, once the planned checkpoint is loaded.
        unseen_changes: those since that checkpoint that show only in the data or the optimizer.
        checked: what the checks of the start have found, for the attempt's record.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        takeover: Takeover,
        *,
        trainer: Any,
        train_seed: int | None = None,
        apply_new_lr: bool = True,
        classes: Any = None,
        checked: Mapping[str, Any] | None = None,
        **checkpointables: Any,
    ) -> None:
        super().__init__(model, str(takeover.folder.path), trainer=trainer, **checkpointables)
        self.takeover, self.folder = takeover, takeover.folder
        self.train_seed, self.apply_new_lr, self._classes = train_seed, apply_new_lr, classes
        self.checked = {} if checked is None else checked
        self._saved_layers: list[str] | None = None  # of the file that was loaded last
        self.start_iter = 0
        self.saved_steps = 0  # how many steps the newest checkpoint that it wrote holds
        self.progress = Progress()
        self.unseen_changes: list[Change] = []
        self.writer = BackgroundWriter()
        self._trainer = trainer
        models = {k: v for k, v in checkpointables.items() if isinstance(v, torch.nn.Module)}
        self._rank_state = RankState({"model": self.model, **models}, trainer)
        self._as_built = optimizer_settings.settings_of(trainer)
        self._never_finite = set(self._non_finite(self.model.state_dict()))

    @property
    def runs_users_code(self) -> bool:
        """Whether `write` does, and so must not run in the background."""
        return False

    def load_as_planned(self, initial_weights: str | None) -> dict[str, Any]:
        """Load the plan's checkpoint, or else `initial_weights`. Returns the entries left over.

        Every rank must call this, after the hooks are registered. None leaves the model as it is.
        """
        plan = self.takeover.plan
        self._as_built = optimizer_settings.settings_of(self._trainer)
        if point := plan.checkpoint:
            schedules = optimizer_settings.Schedules(self._trainer)
            with self._requiring_the_same_layers(point.path):
                rest = retrying(point.path, partial(d2compat.load_anew, self, str(point.path)))
            self.start_iter = max(self._trainer.iter, rest.get("iteration", 0)) + 1
            state = RunState.take_from(rest, point.path)
            self._restore(state, point)
            self._take_new_settings(state, schedules)
        elif initial_weights:
            weights = relocated(initial_weights, self.folder.path)
            rest = load_weights(self, weights, checkpointables=[]).rest
        else:
            rest = {} if initial_weights is None else self.load("")
        # It may have failed before its first save.
        if self._loader and (plan.mode is not Mode.FRESH or plan.asked_to_resume):
            since = partial(too_large_since, self.folder.path, self.start_iter)
            self._loader.too_large = on_main_rank(lambda: retrying(self.folder.path, since))
        self._never_finite = set(self._non_finite(self.model.state_dict()))
        return rest

    def begin_training(self) -> None:
        """Take the folder over, unless the plan refuses. Every rank must call this."""
        plan = self.takeover.plan

        def begin() -> None:
            if not self.takeover.has_begun:
                plan.require_steps(self._trainer.max_iter, self.unseen_changes)
                if any(getattr(hook, "is_out_of_patience", False) for hook in hooks):
                    self.refuse_an_early_stop_of_another_config()
            self.takeover.begin()

        hooks = d2compat.hooks_of(self._trainer)
        on_main_rank(begin)
        if plan.checkpoint:
            self.advise_to_resume()

    def rewind_generators(self) -> None:
        """Undo the draws since the resume, as of a `before_train` that the run has had before."""
        if self._trainer.start_iter == self.start_iter:
            self._rank_state.restore_generators()

    def refuse_an_early_stop_of_another_config(self) -> None:
        why = "has used up train.best_checkpoint.patience"
        self.takeover.plan.require_same_training(why, self.unseen_changes)

    def advise_to_resume(self) -> None:
        lifecycle.advice = (
            f"To continue from the last checkpoint in {self.folder.path}, run the same command "
            f"with --resume."
        )

    def save(self, name: str, **kwargs: Any) -> None:
        """Save as stock does, for a hook on the main rank alone. Other ranks' state is left out.

        So no resume takes the file, and `max_to_keep` does not remove it.
        """
        if self.save_to_disk:
            contents = self.snapshot_alone() | plain(kwargs)
            self._prepare_to_write(name, contents, (self.folder.path / f"{name}.pth").exists())
            self.folder.write(f"{name}.pth", partial(torch.save, contents))

    def save_together(self, name: str) -> None:
        """Save a checkpoint to resume from. Every rank must call this."""
        contents = self.snapshot()
        on_main_rank(lambda: self.write(name, contents))
        self.advise_to_resume()

    def snapshot(self) -> dict[str, Any]:
        """What a checkpoint would hold now, on the main rank. Every rank must call this."""
        ranks = self._rank_state.gather()
        return self._contents(ranks) if comm.is_main_process() else {}

    def snapshot_alone(self) -> dict[str, Any]:
        return self._contents([self._rank_state.alone()])

    def write(self, name: str, contents: dict[str, Any], *, is_provisional: bool = False) -> None:
        """Write a snapshot to resume from. If it `is_provisional`, the next one replaces it."""
        self._prepare_to_write(name, contents, must_be_finite=True)
        save = partial(torch.save, contents)
        if self.folder.add_checkpoint(f"{name}.pth", save, is_provisional=is_provisional):
            self.takeover.note_save()
        self.saved_steps = contents["iteration"] + 1

    def _prepare_to_write(self, name: str, contents: dict[str, Any], must_be_finite: bool) -> None:
        self.writer.wait()
        spoilt = self._non_finite(contents["model"]) if must_be_finite else []
        if spoilt := [key for key in spoilt if key not in self._never_finite]:
            raise CheckpointError(
                f"{name}.pth is not saved, since {first_few(spoilt)} became NaN or infinite. "
                f"Earlier checkpoints are intact. Lower the learning rate, or look for a loss "
                f"whose gradient is not finite."
            )
        logger.info(f"Saving checkpoint to {self.folder.path / name}.pth")
        if problem := unloadable_in(contents):
            logger.warning(f"{name}.pth holds {problem}")

    def _requiring_the_same_layers(self, path: Path) -> contextlib.AbstractContextManager:
        """Compare as the optimizer loads, since a hook may add layers to it as it loads itself."""
        if (optimizer := getattr(self._trainer, "optimizer", None)) is None:
            return contextlib.nullcontext()

        def load(usual: Callable, saved: dict[str, Any]) -> Any:
            require_the_same(optimizer, self.model, saved, self._saved_layers, path)
            return usual(saved)

        return d2compat.wrapping(optimizer, "load_state_dict", load)

    def _load_file(self, filename: str) -> dict[str, Any]:
        loaded = super()._load_file(filename)
        restore_types(loaded, [*d2compat.hooks_of(self._trainer), *self.checkpointables.values()])
        self._saved_layers = trained_layers_in(loaded)
        return loaded

    def _non_finite(self, weights: Mapping[str, Any]) -> list[str]:
        """The names of spoilt weights. A buffer may hold an infinity, as a mask does."""
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        return [
            name
            for name, tensor in weights.items()
            if type(tensor) is torch.Tensor and tensor.dtype in _FLOATS and not tensor.is_sparse
            if not tensor.sum().isfinite()  # quick, but it can overflow
            if (tensor.isnan() if name in buffers else ~tensor.isfinite()).any()
        ]

    def _contents(self, ranks: list[SavedRank]) -> dict[str, Any]:
        if loader := self._loader.state_dict() if self._loader else None:
            # A hook may have iterated the same loader, so the trainer's own count goes first.
            batches = d2compat.batches_in_use(self._trainer)
            is_in_use = self._loader is self._trainer.data_loader
            if is_in_use and isinstance(batches, PlannedBatches) and batches.next_step:
                loader["step"] = batches.next_step
        others = {key: to_plain(part.state_dict()) for key, part in self.checkpointables.items()}
        command, config = self.takeover.trained_by
        state = RunState(
            train_seed=self.train_seed,
            loader=loader,
            ranks=ranks,
            schedulers=[scheduler.state_dict() for scheduler in self._unsaved_schedulers()],
            progress=self.progress,
            command=command,
            config=config and without_text(config),
            annotations=self._loader.annotations if self._loader else None,
            optimizer_settings=self._as_built,
            classes=self._classes,
            trained_layers=layers_in(getattr(self._trainer, "optimizer", None), self.model),
            types={key: types for key, (_, types) in others.items()},
        )
        states = {key: values for key, (values, _) in others.items()}
        own = {"iteration": plain(self._trainer.iter), **state.as_entry()}
        return {"model": self.model.state_dict(), **states, **own}

    def _take_new_settings(
        self, state: RunState | None, schedules: optimizer_settings.Schedules
    ) -> None:
        """Apply the optimizer's settings that the user has changed, or say why it does not."""
        plan, old = self.takeover.plan, state and state.optimizer_settings
        is_edited = state is None or any(map(optimizer_settings.is_a_setting, plan.changes))
        old = old or optimizer_settings.guessed_from_loaded(self._trainer, is_edited)
        if not (new := optimizer_settings.new_settings(self._trainer, old, self._as_built)):
            return
        first = {setting.name: setting.as_change() for setting in reversed(new)}
        changes = [change for name, change in first.items() if name != "base_lrs"]
        if self.apply_new_lr or not (state and state.config and self.takeover.config):
            self.unseen_changes += changes
        if self.apply_new_lr and (plan.allow_changes or not plan.command.has_saved):
            optimizer_settings.apply(new, schedules)
            logger.warning(f"The optimizer's new settings apply: {listed(changes)}.")
        else:
            self._as_built = old
            why = "this job was requeued" if self.apply_new_lr else "apply_new_lr is false"
            logger.warning(
                f"The optimizer's new settings are ignored, since {why}: {listed(changes)}."
            )

    def _restore(self, state: RunState | None, point: ResumePoint) -> None:
        self._restore_loader((state and state.loader) or {}, point)
        if state is None:
            logger.warning(f"d2dist did not write {point.path}, so this resume is not exact.")
            self.progress = Progress(evaluated_at=self.start_iter - 1)
            return
        self.progress = state.progress
        for scheduler, saved in zip(self._unsaved_schedulers(), state.schedulers, strict=False):
            scheduler.load_state_dict(saved)
        if len(state.ranks) != comm.get_world_size():
            logger.info(
                f"The checkpoint holds the random state of {len(state.ranks)} ranks, and there "
                f"are {comm.get_world_size()}. The batches stay the same, but the weights won't."
            )
        if state.ranks:  # 0.1.0 stored none when the main rank saved alone
            self._rank_state.restore(state.ranks)
        old, new = state.annotations, self._loader and self._loader.annotations
        if old and new and old != new:
            self.unseen_changes.append(change := Change("the annotations' digest", old, new))
            logger.warning(f"This run differs from the one that it resumes: {change}.")

    def _restore_loader(self, saved: dict[str, Any], point: ResumePoint) -> None:
        if self._loader is None:
            if (loader := getattr(self._trainer, "data_loader", None)) is not None:
                logger.warning(
                    f"This loader is not planned, so it skips {self.start_iter} batches. The "
                    f"resume is not exact."
                )
                stepper = d2compat.stepper_of(self._trainer)
                d2compat.replace_batches(stepper, batches_after(loader, self.start_iter))
            return
        try:
            state = {"step": self.start_iter} | saved
            self._loader.load_state_dict(state, allow_changes=self.takeover.plan.allow_changes)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot resume from {point.path}. {error}") from None

    @property
    def _loader(self) -> PlannedLoader | None:
        loader = getattr(self._trainer, "data_loader", None)
        return loader if isinstance(loader, PlannedLoader) else None

    def _unsaved_schedulers(self) -> list[Any]:
        """The schedulers whose hook saves nothing, as detectron2 0.6's does with torch's own."""
        hooks = [hook for hook in d2compat.hooks_of(self._trainer) if isinstance(hook, LRScheduler)]
        found = [hook.scheduler for hook in hooks if not hook.state_dict()]
        return [scheduler for scheduler in found if hasattr(scheduler, "state_dict")]
