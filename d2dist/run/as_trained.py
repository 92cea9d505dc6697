"""Gives a checkpoint the config that it was trained with, beneath what the user types now."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from d2dist import d2compat
from d2dist.checkpoint.trained import Trained
from d2dist.config import overrides
from d2dist.config.changes import UNSET, Change, differences
from d2dist.config.loading import apply_overrides, load_config, typed_keys
from d2dist.config.unread import is_read_directly
from d2dist.config.values import config_values
from d2dist.errors import ConfigError, first_few

logger = logging.getLogger(__name__)

_WHY = "as the checkpoint was trained"
_USE_THE_AVERAGE = "train.model_ema.use_ema_weights_for_eval_only"


@contextlib.contextmanager
def config_of(
    trained: Trained, config_file: str | None, typed: Sequence[str]
) -> Iterator[DictConfig]:
    """The config from `config_file`, or else from the checkpoint, in the directory it needs."""
    recipe, files = trained.recipe, {}
    beside = Path(trained.path).with_name("config.yaml")
    with contextlib.ExitStack() as stack:
        if config_file:
            path = config_file
        elif recipe:
            path, files = recipe["config_file"], dict(recipe["files"])
            stack.enter_context(_in_its_directory(recipe["directory"], path))
        elif trained.config and beside.exists() and not beside.with_suffix(".yaml.pkl").exists():
            path = str(beside)
        else:
            raise ConfigError(
                f"{trained.path} holds no config that can be rebuilt. Add --config-file."
            )
        try:
            with d2compat.registering_datasets_again():
                cfg = load_config(path, [], files)
        except Exception as error:
            if config_file:
                raise
            raise ConfigError(
                f"The config of {trained.path} cannot be rebuilt here ({error!r}). Run this where "
                f"its imports and files are found, or add --config-file."
            ) from None
        apply(cfg, files, trained, typed, is_trusted=not config_file)
        yield cfg


def apply(
    cfg: DictConfig,
    files: Mapping[str, str],
    trained: Trained,
    typed: Sequence[str],
    *,
    is_trusted: bool = False,
) -> None:
    """`cfg` has just been loaded from `files`, with no overrides.

    Unless the checkpoint `is_trusted`, it gives only values, and nothing to call or to look up.
    """
    if "d2dist.resume.allow_changes=true" not in map(str.lower, typed):
        recipe = trained.recipe
        if recipe and sorted(recipe["files"].values()) == sorted(files.values()):
            for each in filter(_bears_on_a_score, recipe["overrides"]):
                if is_trusted or _is_only_a_value(each):
                    apply_overrides(cfg, [each])
                    logger.info(f"Config: {each} ({_WHY})")
        if trained.config:
            _restore_the_model(cfg, trained, typed_keys(typed))
        if trained.has_average:  # its score is the one that the run logged
            OmegaConf.update(cfg, "train.model_ema.enabled", True)
            overrides.change(cfg, _USE_THE_AVERAGE, True, "the run scored the moving average")
    apply_overrides(cfg, typed)


def _bears_on_a_score(override: str) -> bool:
    key = override.partition("=")[0]
    is_of_the_run = is_read_directly(key) and not key.startswith(("model", "dataloader"))
    return key.startswith("d2dist.eval.") or not (is_of_the_run or key.endswith("output_dir"))


def _restore_the_model(cfg: DictConfig, trained: Trained, typed: list[str]) -> None:
    changes = [
        each
        for each in differences(trained.config or {}, config_values(cfg))
        if each.key.startswith("model.") and each.affects_training
        if not any(f"{each.key}.".startswith(f"{key}.") for key in typed)
    ]
    if lost := [each for each in changes if not _can_be_restored(each)]:
        raise ConfigError(
            f"{trained.path} was trained with another model: {first_few(lost, 8, '; ')}. Give its "
            f"own config, or set d2dist.resume.allow_changes=true to use this one as it is."
        )
    for each in changes:
        if each.old == UNSET:
            parent, _, name = each.key.rpartition(".")
            OmegaConf.select(cfg, parent).pop(name, None)
            logger.info(f"Config: {each.key} is unset ({_WHY})")
        else:
            overrides.change(cfg, each.key, each.old, _WHY)


def _is_only_a_value(text: str) -> bool:
    return "_target_" not in text and "$" not in text


def _can_be_restored(change: Change) -> bool:
    if not _is_only_a_value(f"{change.key}={change.old}"):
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
