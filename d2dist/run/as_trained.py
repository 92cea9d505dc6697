"""Gives a checkpoint the config that it was trained with, beneath what the user types now."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from d2dist import d2compat
from d2dist.checkpoint.trained import Trained, is_a_value
from d2dist.config import overrides
from d2dist.config.changes import UNSET, Change, differences, has_new_source, listed, with_role
from d2dist.config.loading import apply_overrides, load_config, typed_keys
from d2dist.config.roles import Role, role_of
from d2dist.config.unread import is_read_directly
from d2dist.config.values import config_values
from d2dist.errors import ConfigError
from d2dist.output_dir import code_copy
from d2dist.output_dir.record import Command
from d2dist.user_code import Code, digest

logger = logging.getLogger(__name__)

_WHY = "as the checkpoint was trained"
_USE_THE_AVERAGE = "train.model_ema.use_ema_weights_for_eval_only"


@contextlib.contextmanager
def config_of(
    trained: Trained, config_file: str | None, typed: Sequence[str]
) -> Iterator[DictConfig]:
    """The config from `config_file`, or else from the run's folder, with the code that it needs."""
    command, code = trained.command, Code()
    beside = Path(trained.path).resolve().with_name("config.yaml")
    with contextlib.ExitStack() as stack:
        if config_file:
            path = config_file
        elif command and command.config_file:
            path, code = command.config_file, code_copy.read(beside.parent, command)
            stack.enter_context(_in_its_directory(command.directory or ".", path))
            stack.enter_context(code.importing())
        elif command and trained.config and _is_whole(beside):
            path = str(beside)
        else:
            raise ConfigError(
                f"{trained.path} lies in no run's folder that has its config. Add --config-file."
            )
        try:
            with d2compat.registering_datasets_again():
                cfg = load_config(path, [], code.config_texts)
        except Exception as error:
            if config_file:
                raise
            raise ConfigError(
                f"The config of {trained.path} cannot be rebuilt here ({error!r}). Run this where "
                f"its imports and files are found, or add --config-file."
            ) from None
        apply(cfg, code.config_texts, trained, typed)
        yield cfg


def _is_whole(saved_config: Path) -> bool:
    return saved_config.exists() and not saved_config.with_suffix(".yaml.pkl").exists()


def apply(
    cfg: DictConfig, texts: Mapping[str, str], trained: Trained, typed: Sequence[str]
) -> None:
    """`cfg` has just been loaded from `texts`, with no overrides."""
    if "d2dist.resume.allow_changes=true" not in map(str.lower, typed):
        command, own = trained.command or Command(), {digest(t.encode()) for t in texts.values()}
        if command.config_file and own <= {entry["digest"] for entry in command.sources.values()}:
            for override in filter(_bears_on_a_score, command.overrides or ()):
                apply_overrides(cfg, [override])
                logger.info(f"Config: {override.partition('=')[0]} is typed {_WHY}")
        _restore_the_model(cfg, trained, typed_keys(typed))
        if trained.has_average:  # its score is the one that the run logged
            OmegaConf.update(cfg, "train.model_ema.enabled", True)
            overrides.change(cfg, _USE_THE_AVERAGE, True, "the run scored the moving average")
    apply_overrides(cfg, typed)


def _bears_on_a_score(override: str) -> bool:
    key = override.partition("=")[0]
    is_of_the_run = is_read_directly(key) and not key.startswith(("model", "dataloader"))
    return key.startswith("d2dist.eval.") or not (is_of_the_run or role_of(key) is Role.LOCATION)


def _restore_the_model(cfg: DictConfig, trained: Trained, typed: list[str]) -> None:
    """A function whose source alone differs is the user's edit of the same model."""
    changes = [
        change
        for change in with_role(differences(trained.config, config_values(cfg)), Role.TRAINING)
        if change.key.startswith("model.") and not has_new_source(change)
        if not any(f"{change.key}.".startswith(f"{key}.") for key in typed)
    ]
    if lost := [each for each in changes if not _can_be_restored(each)]:
        raise ConfigError(
            f"{trained.path} was trained with another model: {listed(lost)}. Give its "
            f"own config, or set d2dist.resume.allow_changes=true to use this one as it is."
        )
    for each in changes:
        if each.old == UNSET:
            parent, _, name = each.key.rpartition(".")
            OmegaConf.select(cfg, parent).pop(name, None)
            logger.info(f"Config: {each.key} is unset ({_WHY})")
        else:
            overrides.change(cfg, each.key, each.old, _WHY)


def _can_be_restored(change: Change) -> bool:
    if not is_a_value(f"{change.key}={change.old}"):
        return False
    return not isinstance(change.old, dict) or (
        change.old == UNSET and not isinstance(change.new, dict)
    )


@contextlib.contextmanager
def _in_its_directory(directory: str, config_file: str) -> Iterator[None]:
    """A config's relative paths are from where it was trained, unless this is a copy of that."""
    here, relative = Path.cwd(), os.path.relpath(config_file, directory)
    is_a_copy = not relative.startswith("..") and Path(relative).is_file()
    if not is_a_copy and Path(directory).is_dir() and Path(directory) != here:
        logger.info(f"Relative paths in the config and its overrides are from {directory}.")
        os.chdir(directory)
    sys.path.append(str(Path.cwd()))
    try:
        yield
    finally:
        sys.path.remove(str(Path.cwd()))
        os.chdir(here)
