"""Finds the checkpointer of a script's trainer, and has it save all that a resume needs."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import PeriodicCheckpointer
from fvcore.common.checkpoint import Checkpointer

from d2dist import d2compat
from d2dist.checkpoint.checkpointer import RunCheckpointer
from d2dist.checkpoint.plain_types import plain
from d2dist.compat import load_checkpoint
from d2dist.config.roles import SEEDS
from d2dist.distributed.shared_errors import on_each_rank, on_main_rank
from d2dist.errors import ConfigError
from d2dist.hooks.boundary import StepBoundary
from d2dist.loader.lookahead import Lookahead
from d2dist.loader.planned import PlannedLoader
from d2dist.output_dir.last_checkpoint import is_numbered_or_final
from d2dist.output_dir.run_folder import RunFolder
from d2dist.script.mixing import mix_in
from d2dist.script.parts import Parts
from d2dist.start.plan import StartPlan
from d2dist.start.takeover import Takeover
from d2dist.training.ddp import bare

_OF_A_STEP = "optimizer", "grad_scaler"


def checkpointer_of(parts: Parts, trainer: Any) -> Any:
    """The one that the main rank saves with, or its like on this rank. Every rank must call this.

    A script that has none gets one. Returns None if it names no folder either.
    """
    model = bare(trainer.model)
    found: list[Any] = [
        *(
            h.checkpointer
            for h in d2compat.hooks_of(trainer)
            if isinstance(h, PeriodicCheckpointer)
        ),
        getattr(trainer, "checkpointer", None),
        *(c for c in [*parts.checkpointers][::-1] if c.model is model and c.checkpointables),
    ]
    found = [c for c in found if isinstance(c, Checkpointer) and c.save_dir]
    named = parts.config and parts.config.output_dir
    folder, keys = on_main_rank(
        lambda: (str(found[0].save_dir), {*found[0].checkpointables}) if found else (named, set())
    )

    def own() -> Any:
        if alike := [c for c in found if {*c.checkpointables} == keys]:
            alike[0].save_dir = folder  # whose name may hold the time
            return alike[0]
        if others := sorted(keys - {"trainer", "optimizer", "scheduler"}):
            raise ConfigError(
                f"Only the main rank has a checkpointer of {', '.join(others)}, so no other could "
                f"resume. Have the script build and load it on every rank."
            )
        held = {key: getattr(trainer, key) for key in keys - {"trainer"} if hasattr(trainer, key)}
        return DetectionCheckpointer(model, folder, **held)

    return on_each_rank(own) if folder else None


def take_over(
    parts: Parts, checkpointer: Any, trainer: Any, plan: StartPlan, checked: Mapping[str, Any]
) -> None:
    """Make `checkpointer` a `RunCheckpointer`, beneath any methods of the script's own."""
    parts.remove_early_files()
    parts.folders.add(Path(checkpointer.save_dir).resolve())
    values, folder = parts.values, RunFolder(checkpointer.save_dir)
    files = parts.config.files if parts.config and parts.is_unchanged else {}  # or stock wrote them
    seed = next((values[key] for key in SEEDS if type(values.get(key)) is int), -1)
    held = {key: part for key, part in checkpointer.checkpointables.items() if key != "trainer"}
    trainer.state_dict = partial(_whole_state, trainer, trainer.state_dict)
    trainer.load_state_dict = partial(load_whole_state, trainer, trainer.load_state_dict)
    mix_in(
        checkpointer,
        _Beneath,
        [type(checkpointer), _Beneath],
        checkpointer.model,
        Takeover(plan, folder, parts.script.code, values, files),
        trainer=trainer,
        train_seed=seed if seed >= 0 else None,
        apply_new_lr=parts.settings.resume.apply_new_lr,
        classes=parts.classes,
        checked=checked,
        **held | {"d2dist_loaders": _OtherLoaders(parts, getattr(trainer, "data_loader", None))},
    )


def resume_other_loaders(parts: Parts, trainer: Any) -> None:
    """Those inside the trainer's own loader get to their steps as that one is read past."""
    built = _other_loaders(parts, getattr(trainer, "data_loader", None))
    saved = [(built[n], parts.saved_loaders.pop(n)) for n in built if n in parts.saved_loaders]
    allowed, batches = parts.settings.resume.allow_changes, d2compat.batches_in_use(trainer)
    for loader, state in saved:
        loader.load_state_dict(state | {"step": 0}, allow_changes=allowed)
    if saved and batches and not isinstance(batches, Lookahead):
        d2compat.replace_batches(d2compat.stepper_of(trainer), ahead := Lookahead(batches))
        ahead.peek()
    for loader, state in saved:
        if loader.state_dict()["step"] == 0:
            loader.load_state_dict(state, allow_changes=allowed)


class _Beneath(RunCheckpointer):
    """What the script saves under a checkpoint's name joins that checkpoint."""

    _scripts_file: str | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._first_loader = super()._loader

    @property
    def _loader(self) -> PlannedLoader | None:
        """The one that a resume begins with, even if a hook has given the trainer another."""
        return self._first_loader

    @property
    def runs_users_code(self) -> bool:
        return type(self).save is not _Beneath.save

    def save(self, name: str, **kwargs: Any) -> None:
        """After the training, as on an early stop, a numbered or a final file is the newest."""
        hooks = d2compat.hooks_of(self._trainer)
        has_ended = self.takeover.has_begun and not any(isinstance(h, StepBoundary) for h in hooks)
        if has_ended and self.save_to_disk and is_numbered_or_final(f"{name}.pth"):
            super().write(name, self.snapshot_alone() | plain(kwargs))
        else:
            super().save(name, **kwargs)
        self._scripts_file = name

    def write(self, name: str, contents: dict[str, Any], *, is_provisional: bool = False) -> None:
        if self.runs_users_code:
            self.save(name, iteration=contents["iteration"])
        path = self.folder.path / f"{name}.pth"
        if (self.runs_users_code or self._scripts_file == name) and path.exists():
            contents = load_checkpoint(path) | contents
            if path.name not in self.folder.record().checkpoints:
                path.unlink()
        super().write(name, contents, is_provisional=is_provisional)


def _whole_state(trainer: Any, usual: Callable) -> dict[str, Any]:
    """detectron2 0.6 leaves out a `DefaultTrainer`'s optimizer, and many a script its scaler."""
    state, stepper = usual(), d2compat.stepper_of(trainer)
    inner = state if stepper is trainer else state.setdefault("_trainer", stepper.state_dict())
    for name in _OF_A_STEP:
        if name not in inner and hasattr(getattr(stepper, name, None), "state_dict"):
            inner[name] = getattr(stepper, name).state_dict()
    return state


def load_whole_state(trainer: Any, usual: Callable, state: dict[str, Any]) -> None:
    inner, stepper = state, d2compat.stepper_of(trainer)
    if stepper is not trainer:
        stepper.load_state_dict(inner := state.get("_trainer") or stepper.state_dict())
    usual(state if stepper is trainer else state | {"_trainer": inner})
    for name in _OF_A_STEP:
        if inner.get(name) and hasattr(getattr(stepper, name, None), "load_state_dict"):
            getattr(stepper, name).load_state_dict(inner[name])


def _other_loaders(parts: Parts, own: Any) -> dict[int, PlannedLoader]:
    planned = ((data.number, loader) for loader, data in parts.loaders.items() if loader is not own)
    return {number: loader for number, loader in planned if isinstance(loader, PlannedLoader)}


class _OtherLoaders(NamedTuple):
    """The planned loaders that a hook, a second stream of data or a wrapper reads."""

    parts: Parts
    own: Any  # the trainer's first loader

    def state_dict(self) -> dict[int, Any]:
        built = {n: loader.state_dict() for n, loader in _other_loaders(*self).items()}
        return self.parts.saved_loaders | built

    def load_state_dict(self, states: Mapping[int, Any]) -> None:
        self.parts.saved_loaders = dict(states)
