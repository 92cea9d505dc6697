"""Saves and restores all that makes a resumed run the same as an uninterrupted one."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import LRScheduler
from detectron2.utils import comm

from d2dist import d2compat
from d2dist.checkpoint import optimizer_settings
from d2dist.checkpoint.format import Recipe, RunState, SavedRank, restore_types, warn_if_unloadable
from d2dist.checkpoint.plain_types import plain, to_plain
from d2dist.checkpoint.rank_state import RankState
from d2dist.checkpoint.resume_point import ResumePoint, find_resume_point
from d2dist.checkpoint.writer_thread import BackgroundWriter
from d2dist.config.changes import (
    Change,
    Values,
    differences,
    hidden_as_in,
    require_same_training,
    require_steps,
)
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import CheckpointError, first_few
from d2dist.launcher import lifecycle
from d2dist.loader.lookahead import PlannedBatches
from d2dist.loader.planned import PlannedLoader
from d2dist.loader.unplanned import batches_after
from d2dist.output_dir.attempts import too_large_since
from d2dist.output_dir.filesystem import reading, retrying
from d2dist.output_dir.last_checkpoint import is_a_checkpoint_to_resume_from
from d2dist.output_dir.previous import relocated
from d2dist.output_dir.run_folder import RunFolder

logger = logging.getLogger(__name__)

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Checkpointer(DetectionCheckpointer):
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
    recipe: Recipe | None = None
    classes: Any = None
    apply_new_lr = True
    files: Mapping[str, bytes] = {}  # written into the folder when training begins, by name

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
        super().__init__(model, save_dir, trainer=trainer, **checkpointables)
        self.folder = RunFolder(save_dir)
        self.start_iter = 0
        self.continues = False  # whether this run continues another, even one that saved nothing
        self.evaluated_at = -1  # the last iteration after which an evaluation ran to its end
        self.scores: dict[int, dict[str, float]] = {}  # each evaluation's, by iteration
        self.saved_steps = 0  # how many steps the newest checkpoint that it wrote holds
        self._trainer = trainer
        models = {k: v for k, v in checkpointables.items() if isinstance(v, torch.nn.Module)}
        self._rank_state = RankState({"model": self.model, **models}, trainer)
        self._allow_changes = allow_changes
        self.train_seed = train_seed
        self.writer = BackgroundWriter()
        self._point: ResumePoint | None = None
        self._will_begin = False  # as a run, and not as a script that converts a file
        self._changes: list[Change] = []
        self.changed_settings: dict[str, list] = {}  # old and new, without paths and tokens
        self._as_built = optimizer_settings.settings_of(trainer)
        self.has_begun = False  # whether it has taken the folder over
        self._never_finite = set(self._non_finite(self.model.state_dict()))

    def resume_or_load(self, path: str, *, resume: bool = True) -> dict[str, Any]:
        """Continue if `resume` is set or SLURM has requeued this job, or else load `path`.

        Every rank must call this, after the hooks are registered.
        """
        return self.continue_from(find_resume_point(self.folder, resume), path, resume)

    def continue_from(
        self, point: ResumePoint | None, initial_weights: str, resume: bool = False
    ) -> dict[str, Any]:
        is_requeued = on_main_rank(lambda: self._check_the_requeue(point))
        self._as_built = optimizer_settings.settings_of(self._trainer)
        if point is None:
            weights = relocated(initial_weights, self.folder.path)
            rest = reading(weights, lambda: self.load(weights, checkpointables=[]))
        else:
            schedules = optimizer_settings.Schedules(self._trainer)
            rest = retrying(point.path, lambda: self.load(str(point.path)))
            self.start_iter = max(self._trainer.iter, rest.get("iteration", 0)) + 1
            state = RunState.take_from(rest, point.path)
            self._restore(state, point)
            self._compare(state)
            self._take_new_settings(state, schedules, is_requeued)
        self.continues = point is not None or is_requeued
        if self._loader and (self.continues or resume):  # it may have failed before its first save
            since = partial(too_large_since, self.folder.path, self.start_iter)
            self._loader.too_large = on_main_rank(lambda: retrying(self.folder.path, since))
        self._point, self._will_begin, self.has_begun = point, True, False
        self._never_finite = set(self._non_finite(self.model.state_dict()))
        return rest

    def begin_training(self) -> None:
        """Refuse a resume that cannot train, and take the folder over. Every rank must call this.

        Until then, or until the first save, the folder stays as it was: the script may only
        be evaluating.
        """
        if self._point is not None and not self.has_begun:
            require_steps(self._point.path, self.start_iter, self._trainer.max_iter, self._counted)
            if any(getattr(each, "is_out_of_patience", False) for each in self._hooks):
                self.refuse_an_early_stop_of_another_config()
            self.advise_to_resume()
        elif not (self._will_begin or self.has_begun):  # `resume_or_load` was not called
            self.start_iter = self._trainer.start_iter
            self.continues, self._will_begin = self.start_iter > 0, self.start_iter == 0
        on_main_rank(self._take_folder)
        self._will_begin, self.has_begun = False, True

    def note_first_step(self) -> None:
        """A resumed run is this config's only once it trains. Every rank must call this."""
        if self._point is not None:
            on_main_rank(lambda: self.folder.note_training(self.start_iter, self.files))

    @property
    def has_other_test_settings(self) -> bool:
        """Whether this attempt's scores cannot be compared with those before the resume."""
        return any(each.affects_scores for each in self._changes)

    def refuse_an_early_stop_of_another_config(self) -> None:
        if self._point is not None:
            why = f"{self._point.path} has used up train.best_checkpoint.patience"
            require_same_training(why, self._counted)

    def advise_to_resume(self) -> None:
        lifecycle.advice = (
            f"To continue from the last checkpoint in {self.folder.path}, run the same command "
            f"with --resume."
        )

    def save(self, name: str, **kwargs: Any) -> None:
        """Save as stock does, for a hook on the main rank alone. Other ranks' state is left out."""
        if self.save_to_disk:
            self.write(name, self._contents([self._rank_state.alone()]) | plain(kwargs))

    def save_together(self, name: str) -> None:
        """Save with every rank's own state. Every rank must call this."""
        contents = self.snapshot()
        on_main_rank(lambda: self.write(name, contents))
        self.advise_to_resume()

    def snapshot(self) -> dict[str, Any]:
        """What a checkpoint would hold now, on the main rank. Every rank must call this."""
        ranks = self._rank_state.gather()
        return self._contents(ranks) if comm.is_main_process() else {}

    def write(self, name: str, contents: dict[str, Any]) -> None:
        self.writer.wait()
        path = self.folder.path / f"{name}.pth"
        # A side file, such as BestCheckpointer's, must not become the point to resume from.
        best = [d2compat.best_file_of(each)[0] for each in self._hooks if d2compat.metric_of(each)]
        is_in_series = is_a_checkpoint_to_resume_from(path.name) and path not in best
        if is_in_series or retrying(path, path.exists):
            self._require_finite(contents["model"], path)
        logger.info(f"Saving checkpoint to {path}")
        if is_in_series:
            self._take_folder()
            self.folder.add_checkpoint(f"{name}.pth", lambda file: torch.save(contents, file))
            self.saved_steps = contents["iteration"] + 1
        else:
            self.folder.write(f"{name}.pth", lambda file: torch.save(contents, file))
        retrying(path, lambda: warn_if_unloadable(path))

    def _load_file(self, filename: str) -> dict[str, Any]:
        loaded = super()._load_file(filename)
        restore_types(loaded, [*self._hooks, *self.checkpointables.values()])
        return loaded

    def _take_folder(self) -> None:
        if self._will_begin:
            path = self._point.path if self._point else None
            self.folder.begin(path, self.config, is_fresh=not self.continues)
            if path is None:
                self.folder.note_training(0, self.files)
            self._will_begin, self.has_begun = False, True

    def _require_finite(self, weights: Mapping[str, Any], path: Path) -> None:
        if names := [name for name in self._non_finite(weights) if name not in self._never_finite]:
            raise CheckpointError(
                f"{path.name} is not saved, since {first_few(names)} became NaN or infinite. "
                f"Earlier checkpoints are intact. Lower the learning rate, or look for a loss "
                f"whose gradient is not finite."
            )

    def _non_finite(self, weights: Mapping[str, Any]) -> list[str]:
        """The names of spoilt weights. A buffer may hold an infinity, as a mask does."""
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        return [
            name
            for name, each in weights.items()
            if type(each) is torch.Tensor and each.dtype in _FLOATS and not each.is_sparse
            if not each.sum().isfinite()  # quick, but it can overflow
            if (each.isnan() if name in buffers else ~each.isfinite()).any()
        ]

    def _contents(self, ranks: list[SavedRank]) -> dict[str, Any]:
        if loader := self._loader.state_dict() if self._loader else None:
            # A hook may have iterated the same loader, so the trainer's own count goes first.
            batches = d2compat.batches_in_use(self._trainer)
            if isinstance(batches, PlannedBatches) and batches.next_step:
                loader["step"] = batches.next_step
        schedulers = [each.state_dict() for each in self._unsaved_schedulers()]
        others = {key: to_plain(each.state_dict()) for key, each in self.checkpointables.items()}
        config, point = self.config, self._point
        if config and point and point.config and self._trainer.iter < self.start_iter:
            config = hidden_as_in(config, point.config)  # the new one has trained no step
        state = RunState(
            *(self.train_seed, loader, ranks, schedulers, self.evaluated_at, config),
            annotations=self._loader.annotations if self._loader else None,
            scores=self.scores,
            optimizer_settings=self._as_built,
            recipe=self.recipe,
            classes=self.classes,
            types={key: types for key, (_, types) in others.items()},
        )
        states = {key: values for key, (values, _) in others.items()}
        own = {"iteration": plain(self._trainer.iter), **state.as_entry()}
        return {"model": self.model.state_dict(), **states, **own}

    def _check_the_requeue(self, point: ResumePoint | None) -> bool:
        """Whether this is a requeue. Nobody has asked one to go on with another config."""
        if not self.folder.is_requeued_here():
            return False
        old = self.folder.config_before_the_requeue() or (point and point.config)
        changes = differences(old, self.config) if old and self.config else []
        if (found := [c for c in changes if c.affects_training]) and not self._allow_changes:
            raise CheckpointError(
                f"This job was requeued, and its config is no longer that of the run in "
                f"{self.folder.path}: {first_few(found, 8, '; ')}. The run is intact. Continue it "
                f"in a new job with --resume, with the old config or with the new one."
            )
        return True

    def _compare(self, state: RunState | None) -> None:
        """Log what differs from the saved run."""
        saved = state.config if state else None
        # The main rank compares, since a value may depend on the rank.
        self._changes = on_main_rank(
            lambda: differences(saved, self.config) if saved and self.config else []
        )
        self.changed_settings = {
            each.key: [hidden_as_in({each.key: each.new}, {each.key: each.old})[each.key], each.new]
            for each in self._changes
            if each.affects_training or not each.is_a_path_or_a_token
        }
        old, new = state and state.annotations, self._loader and self._loader.annotations
        if old and new and old != new:
            self._changes.append(Change("the annotations' digest", old, new))
        if self._changes:
            lines = "".join(f"\n  {each}" for each in self._changes)
            logger.warning(f"This run differs from the one that it resumes:{lines}")

    def _take_new_settings(
        self, state: RunState | None, schedules: optimizer_settings.Schedules, is_requeued: bool
    ) -> None:
        """Apply the optimizer's settings that the user has changed, or say why it does not."""
        is_edited = state is None or any(each.is_in_optimizer for each in self._changes)
        old = state and state.optimizer_settings
        old = old or optimizer_settings.guessed_from_loaded(self._trainer, is_edited)
        if not (new := optimizer_settings.new_settings(self._trainer, old, self._as_built)):
            return
        first = {each.name: each.as_change() for each in reversed(new)}
        changes = [change for name, change in first.items() if name != "base_lrs"]
        if self.apply_new_lr or not (state and state.config and self.config):
            self._changes += changes
        has_trained = is_requeued and on_main_rank(lambda: self.folder.command.saved_at >= 0)
        if self.apply_new_lr and (self._allow_changes or not has_trained):
            optimizer_settings.apply(new, schedules)
            logger.warning(f"The optimizer's new settings apply: {first_few(changes, 8, '; ')}.")
        else:
            self._as_built = old
            why = "this job was requeued" if self.apply_new_lr else "apply_new_lr is false"
            logger.warning(
                f"The optimizer's new settings are ignored, since {why}: "
                f"{first_few(changes, 8, '; ')}."
            )

    def _restore(self, state: RunState | None, point: ResumePoint) -> None:
        self._restore_loader((state and state.loader) or {}, point)
        if state is None:
            logger.warning(f"d2dist did not write {point.path}, so this resume is not exact.")
            self.evaluated_at = self.start_iter - 1
            return
        self.evaluated_at, self.scores = state.evaluated_at, state.scores
        for scheduler, saved in zip(self._unsaved_schedulers(), state.schedulers, strict=False):
            scheduler.load_state_dict(saved)
        if len(state.ranks) != comm.get_world_size():
            logger.info(
                f"The checkpoint holds the random state of {len(state.ranks)} ranks, and there "
                f"are {comm.get_world_size()}. The batches stay the same, but the weights won't."
            )
        if state.ranks:  # 0.1.0 stored none when the main rank saved alone
            self._rank_state.restore(state.ranks)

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
            self._loader.load_state_dict(state, allow_changes=self._allow_changes)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot resume from {point.path}. {error}") from None

    @property
    def _loader(self) -> PlannedLoader | None:
        loader = getattr(self._trainer, "data_loader", None)
        return loader if isinstance(loader, PlannedLoader) else None

    @property
    def _hooks(self) -> list[Any]:
        return d2compat.hooks_of(self._trainer)

    @property
    def _counted(self) -> list[Change]:
        return [] if self._allow_changes else self._changes

    def _unsaved_schedulers(self) -> list[Any]:
        """The schedulers whose hook saves nothing, as detectron2 0.6's does with torch's own."""
        hooks = [hook for hook in self._hooks if isinstance(hook, LRScheduler)]
        found = [hook.scheduler for hook in hooks if not hook.state_dict()]
        return [each for each in found if hasattr(each, "state_dict")]
