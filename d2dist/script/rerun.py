"""Runs a folder's copy of a script up to its training, so that it builds the model in its way."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import TrainerBase
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from detectron2.utils.logger import setup_logger

from d2dist.checkpoint.trained import Trained
from d2dist.compat import patched
from d2dist.config.changes import Change, differences, listed
from d2dist.config.preview import Preview
from d2dist.config.roles import INITIAL_WEIGHTS, Role
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.errors import ConfigError
from d2dist.loader.depth import refuse_clipping
from d2dist.output_dir import code_copy
from d2dist.output_dir.record import NAME as RECORD
from d2dist.run.as_trained import directory_of, working_in
from d2dist.script import replacements
from d2dist.script.configs import config_of
from d2dist.script.parts import Parts
from d2dist.script.program import Script, is_d2dists
from d2dist.script.write_guard import WouldDestroy, sparing

_OF_THE_MODEL = "model.", "MODEL.", "INPUT."


def with_its_trainer(trained: Trained, typed: Sequence[str], seen: Preview, work: Callable) -> Any:
    """The result of `work(parts, config, trainer)`, where the script would train that run."""
    script = _script_of(trained, list(filter(is_d2dists, typed)))
    typed = [_from_here(word) for word in typed if not is_d2dists(word)]
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        parts = _Rerun(script, trained, work, (typed, seen.device), scratch)
        stack.enter_context(working_in(Path(script.directory)))
        stack.enter_context(replacements.installed(parts))
        freeze = CfgNode.freeze
        stack.enter_context(patched(CfgNode, freeze=lambda cfg: parts.before(freeze, cfg)))
        stack.enter_context(
            patched(
                TrainerBase,
                train=lambda trainer, *_, **__: parts.work_if_it_is_the_runs(trainer),
                before_train=lambda trainer: parts.work_or_refuse(trainer),
            )
        )
        try:
            with parts.guard:
                parts.guard.enter_context(sparing(parts.must_spare))
                script.execute()
        except _Done as done:
            return done.args[0]
        except WouldDestroy as error:
            raise ConfigError(
                f"{script.path} would remove or overwrite {error} on its way to this run's "
                f"training, so d2dist does not run it. Score with the script's own --eval-only."
            ) from None
        raise parts.refusal()


class _Done(BaseException):
    """Ends the script where it would train. Its handlers of an `Exception` let this through."""


class _Rerun(Parts):
    """The parts of a script that writes into `scratch`, and has what the user types now."""

    is_only_scored = True

    def __init__(
        self, script: Script, trained: Trained, work: Callable, edits: tuple, scratch: str
    ) -> None:
        super().__init__(script)
        self._trained, self._work, self._edits, self._scratch = trained, work, edits, scratch
        self._changes: list[Change] = []  # of the last training that was passed over
        self.guard = contextlib.ExitStack()
        self.spelling.separator, self.has_begun_to_train = "=", True

    def note_config(self, cfg: Any) -> None:
        if config := config_of(cfg):
            config.edit_for_scoring(*self._edits)
            config.redirect_output(self._scratch)
        super().note_config(cfg)

    def before(self, freeze: Callable, cfg: CfgNode) -> None:
        """A script may use its folder ahead of `default_setup`, or have a copy of that function."""
        if not self.config:
            self.note_config(cfg)
        freeze(cfg)

    def must_spare(self, path: Path) -> bool:
        """Any run's files, and the project's once the script has a model that is not trained."""
        is_of_a_run = any((folder / RECORD).exists() for folder in (path, *path.parents))
        holds_the_run = Path(self._trained.path).resolve().is_relative_to(path)
        is_at_risk = bool(self._changes) and path.is_relative_to(self.script.directory)
        return (is_of_a_run or holds_the_run or is_at_risk) and not path.is_relative_to(
            self._scratch
        )

    def work_if_it_is_the_runs(self, trainer: Any) -> None:
        """A script may train several runs, as in a cross-validation."""
        typed, is_late = [word.partition("=")[0] for word in self._edits[0]], not self.config
        self.note_config_of(trainer)
        if not self.config or (is_late and typed):
            raise ConfigError(
                f"{self.script.path} builds its model before d2dist can change its config. Score "
                f"it with the script's own --eval-only."
            )
        self._changes = on_main_rank(lambda: self._changes_apart_from([*typed, *INITIAL_WEIGHTS]))
        if self._changes and not self.settings.resume.allow_changes:
            return
        self.guard.close()
        if not logging.getLogger("detectron2").handlers:
            setup_logger(distributed_rank=comm.get_rank())
        refuse_clipping("images" not in self.settings.checks.skip)
        with EventStorage(self._trained.iteration or 0) as trainer.storage:
            raise _Done(self._work(self, self.config, trainer))

    def work_or_refuse(self, trainer: Any) -> None:
        self.work_if_it_is_the_runs(trainer)
        raise self.refusal()

    def refusal(self) -> ConfigError:
        if not self._changes:
            return ConfigError(f"{self.script.path} has ended before it built a trainer.")
        return ConfigError(
            f"{self.script.path} does not build what {self._trained.path} was trained with: "
            f"{listed(self._changes)}. Type the values that you mean, as KEY=VALUE."
        )

    def _changes_apart_from(self, keys: Sequence[str]) -> list[Change]:
        return [
            change
            for change in differences(self._trained.config, self.values)
            if change.role is Role.SCORING
            or (change.role is Role.TRAINING and change.key.startswith(_OF_THE_MODEL))
            if not f"{change.key}.".startswith((*(f"{key}." for key in keys), "d2dist."))
        ]


def _script_of(trained: Trained, keys: list[str]) -> Script:
    """It sees `--resume`, so that it does not clear its folder for a new run."""
    command, folder = trained.command, Path(trained.path).resolve().parent
    assert command and command.script
    code = code_copy.read(folder, command)
    directory = directory_of(command, folder).resolve()
    for path, text in list(code.config_texts.items()):  # the project may have moved
        moved = directory / os.path.relpath(path, command.directory)
        code.config_texts.setdefault(os.path.normpath(moved), text)
    return Script([*command.script, *keys], str(directory), code, has_saved=True)


def _from_here(override: str) -> str:
    """Have a typed path count from where the user stands."""
    key, _, value = override.partition("=")
    is_there = os.path.isfile(value) or ("/" in value and os.path.exists(value))
    return f"{key}={os.path.abspath(value)}" if is_there else override
