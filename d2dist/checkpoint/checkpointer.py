"""Saves and restores all that makes a resumed run the same as an uninterrupted one."""

import copy
import logging
import re
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import LRScheduler
from detectron2.utils import comm

from d2dist import d2compat
from d2dist.checkpoint.format import RunState, SavedRank, plain, warn_if_unloadable
from d2dist.checkpoint.rank_state import RankState
from d2dist.checkpoint.resume_point import ResumePoint, find_resume_point
from d2dist.checkpoint.run_folder import RunFolder
from d2dist.distributed.together import on_main_rank
from d2dist.errors import CheckpointError
from d2dist.loader.planned import PlannedLoader

logger = logging.getLogger(__name__)


class Checkpointer(DetectionCheckpointer):
    """detectron2's checkpointer, with atomic files, a fallback, and an exact resume.

    Args:
        trainer: d2dist's `Trainer` or `DefaultTrainer`, or one of detectron2's.
        allow_changes: resume even if the dataset, seed, batch size or window has changed.
        train_seed: stored, so that a run that drew its seed can have it back.

    Attributes:
        start_iter: the iteration to start from, once `resume_or_load` has run.
        continues: whether this run continues an earlier one, even one that saved nothing.
        evaluated_at: the last iteration after which an evaluation ran to its end.
    """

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
        self.continues = False
        self.evaluated_at = -1
        self._trainer = trainer
        models = {k: v for k, v in checkpointables.items() if isinstance(v, torch.nn.Module)}
        self._rank_state = RankState({"model": self.model, **models})
        self._allow_changes = allow_changes
        self._train_seed = train_seed

    def resume_or_load(self, path: str, *, resume: bool = True) -> dict[str, Any]:
        """Continue if `resume` is set or SLURM has requeued this job, or else load `path`.

        Every rank must call this, after the hooks are registered.
        """
        return self.continue_from(find_resume_point(self.save_dir, resume), path)

    def continue_from(self, point: ResumePoint | None, initial_weights: str) -> dict[str, Any]:
        if point is None:
            rest = self.load(initial_weights, checkpointables=[])
        else:
            rest = self.load(str(point.path))
            self.start_iter = max(self._trainer.iter, rest.get("iteration", 0)) + 1
            self._restore(RunState.take_from(rest, point.path), point)
        self.continues = point is not None or on_main_rank(self.folder.is_requeued_here)
        on_main_rank(lambda: self.folder.begin(point.path.name if point else None))
        return rest

    def save(self, name: str, **kwargs: Any) -> None:
        """As stock, for hooks that run on the main rank alone. It lacks the other ranks' state."""
        if self.save_to_disk:
            self.write(name, self._contents([]) | plain(kwargs))

    def save_together(self, name: str) -> None:
        """Save with every rank's own state. Every rank must call this."""
        contents = self.snapshot()
        on_main_rank(lambda: self.write(name, contents))

    def snapshot(self, *, copy_weights: bool = False) -> dict[str, Any]:
        """What a checkpoint would hold now, on the main rank. Every rank must call this."""
        ranks = self._rank_state.gather()
        if not comm.is_main_process():
            return {}
        contents = self._contents(ranks)
        if copy_weights:
            weights = contents["model"] = copy.copy(contents["model"])
            weights |= {k: v.to("cpu", copy=True) for k, v in weights.items() if torch.is_tensor(v)}
        return contents

    def write(self, name: str, contents: dict[str, Any]) -> None:
        logger.info(f"Saving checkpoint to {self.folder.path / name}.pth")
        with self.folder.writing(f"{name}.pth") as file:
            torch.save(contents, file)
        # A side file, such as BestCheckpointer's, must not become the point to resume from.
        if re.search(r"_(\d+|final)$", name):
            self.folder.record(f"{name}.pth")
        warn_if_unloadable(self.folder.path / f"{name}.pth")

    def _contents(self, ranks: list[SavedRank]) -> dict[str, Any]:
        if loader := self._loader.state_dict() if self._loader else None:
            del loader["step"]
        schedulers = [each.state_dict() for each in self._unsaved_schedulers()]
        state = RunState(self._train_seed, loader, ranks, schedulers, self.evaluated_at)
        others = {key: each.state_dict() for key, each in self.checkpointables.items()}
        others |= {"iteration": self._trainer.iter, **state.as_entry()}
        return {"model": self.model.state_dict(), **plain(others)}

    def _restore(self, state: RunState | None, point: ResumePoint) -> None:
        self._restore_loader((state and state.loader) or {}, point)
        if state is None:
            logger.warning(f"d2dist did not write {point.path}, so this resume is not exact.")
            self.evaluated_at = self.start_iter - 1
            return
        self.evaluated_at = state.evaluated_at
        for scheduler, saved in zip(self._unsaved_schedulers(), state.schedulers, strict=False):
            scheduler.load_state_dict(saved)
        if len(state.ranks) != comm.get_world_size():
            logger.info(
                f"The checkpoint holds the random state of {len(state.ranks)} ranks, and there "
                f"are {comm.get_world_size()}. The batches stay the same, but the weights won't."
            )
        if comm.get_rank() < len(state.ranks):
            self._rank_state.restore(state.ranks[comm.get_rank()])

    def _restore_loader(self, saved: dict[str, Any], point: ResumePoint) -> None:
        if self._loader is None:
            logger.warning("This loader is not planned, so its data order starts again.")
            return
        try:
            state = saved | {"step": self.start_iter}
            self._loader.load_state_dict(state, allow_changes=self._allow_changes)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot resume from {point.path}. {error}") from None

    @property
    def _loader(self) -> PlannedLoader | None:
        loader = getattr(self._trainer, "data_loader", None)
        return loader if isinstance(loader, PlannedLoader) else None

    def _unsaved_schedulers(self) -> list[Any]:
        """Those that their hook leaves out, as 0.6's does with torch's own."""
        mine = d2compat.hooks_of(self._trainer)
        found = [h.scheduler for h in mine if isinstance(h, LRScheduler) and not h.state_dict()]
        return [each for each in found if hasattr(each, "state_dict")]
