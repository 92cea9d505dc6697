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
from d2dist.config.loading import SCORE_BY_ITS_SCRIPT, apply_overrides, load_config, typed_keys
from d2dist.config.roles import OUTPUT_DIRS, Role, role_of
from d2dist.config.unread import is_read_directly
from d2dist.config.values import config_values
from d2dist.errors import ConfigError
from d2dist.output_dir import code_copy
from d2dist.output_dir.metrics import contents_of
from d2dist.output_dir.record import Command
from d2dist.user_code import Code, digest

logger = logging.getLogger(__name__)

_WHY = "as the checkpoint was trained"
_USE_THE_AVERAGE = "train.model_ema.use_ema_weights_for_eval_only"


@contextlib.contextmanager
def config_of(
    trained: Trained, config_file: str | None, typed: Sequence[str]
) -> Iterator[tuple[DictConfig, Code]]:
    """The config from `config_file`, or else from the run's folder, with the code that it needs."""
    command, code, here = trained.command, Code(), Path.cwd()
    beside = Path(trained.path).resolve().with_name("config.yaml")
    with contextlib.ExitStack() as stack:
        if config_file:
            path = config_file
        elif command and command.config_file:
            path, code = command.config_file, code_copy.read(beside.parent, command)
            stack.enter_context(working_in(directory_of(command, beside.parent)))
            stack.enter_context(code.importing())
        elif "OUTPUT_DIR" in (trained.config or {}) or b"\nOUTPUT_DIR:" in contents_of(beside):
            raise ConfigError(
                f"{trained.path} is from a yacs script, of which its folder has no copy. "
                f"{SCORE_BY_ITS_SCRIPT}"
            )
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
        if Path.cwd() != here:
            _anchor_typed_paths(cfg, typed_keys(typed), here)
        yield cfg, code


def _is_whole(saved_config: Path) -> bool:
    return saved_config.exists() and not saved_config.with_suffix(".yaml.pkl").exists()


def apply(
    cfg: DictConfig, texts: Mapping[str, str], trained: Trained, typed: Sequence[str]
) -> None:
    """`cfg` has just been loaded from `texts`, with no overrides."""
    if "d2dist.resume.allow_changes=true" not in map(str.lower, typed):
        command, own = trained.command or Command(), {digest(t.encode()) for t in texts.values()}
        then = {entry["digest"] for entry in command.sources.values() if not entry.get("module")}
        is_built_on_it = bool(then) and then <= own  # it is the run's config, or imports that
        for override in (
            filter(_bears_on_a_score, command.overrides or ()) if is_built_on_it else ()
        ):
            apply_overrides(cfg, [override])
            logger.info(f"Config: {override.partition('=')[0]} is typed {_WHY}")
        changes = _changes_to_the_model(cfg, trained, typed_keys(typed))
        if is_built_on_it and own != then:
            for change in changes:
                logger.warning(
                    f"The model is not as it was trained, since the config says so: {change}."
                )
        else:
            _restore_the_model(cfg, trained, changes)
        if trained.has_average:  # its score is the one that the run logged
            OmegaConf.update(cfg, "train.model_ema.enabled", True)
            overrides.change(cfg, _USE_THE_AVERAGE, True, "the run scored the moving average")
    apply_overrides(cfg, typed)


def _bears_on_a_score(override: str) -> bool:
    """False for what only the training read, and for what spared it an evaluation."""
    key, _, value = override.partition("=")
    if key in ("dataloader.evaluator", "dataloader.test") and value in ("None", "null", "{}", "[]"):
        return False
    is_of_the_run = is_read_directly(key) and not key.startswith(("model", "dataloader"))
    return key.startswith("d2dist.eval.") or not (is_of_the_run or role_of(key) is Role.LOCATION)


def _changes_to_the_model(cfg: DictConfig, trained: Trained, typed: list[str]) -> list[Change]:
    """A function whose source alone differs is the user's edit of the same model."""
    return [
        change
        for change in with_role(differences(trained.config, config_values(cfg)), Role.TRAINING)
        if change.key.startswith("model.") and not has_new_source(change)
        if not any(f"{change.key}.".startswith(f"{key}.") for key in typed)
    ]


def _restore_the_model(cfg: DictConfig, trained: Trained, changes: list[Change]) -> None:
    if lost := [each for each in changes if not _can_be_restored(each)]:
        raise ConfigError(
            f"{trained.path} was trained with another model: {listed(lost)}. Give its "
            f"own config, or set d2dist.resume.allow_changes=true to use this one as it is."
        )
    for change in changes:
        logger.warning(f"{change}. The old value counts, {_WHY}. To use the new one, type it.")
        if change.old == UNSET:
            parent, _, name = change.key.rpartition(".")
            OmegaConf.select(cfg, parent).pop(name, None)
        else:
            OmegaConf.update(cfg, change.key, change.old, merge=False)


def _can_be_restored(change: Change) -> bool:
    if not is_a_value(f"{change.key}={change.old}"):
        return False
    return not isinstance(change.old, dict) or (
        change.old == UNSET and not isinstance(change.new, dict)
    )


def directory_of(command: Command, folder: Path) -> Path:
    """From where the run's relative paths count: where it was trained, or a copy that holds it.

    Failing those, it is the run's folder, in which a path leads to no other project's data.
    """
    trained_in, config = Path(command.directory or "."), command.config or {}
    main_file = str(command.script[0] if command.script else command.config_file)
    kept = [entry["digest"] for entry in command.sources.values() if entry["path"] == main_file]
    is_there = os.access(trained_in, os.X_OK)

    def has_the_config(place: Path) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return digest((place / Path(main_file).relative_to(trained_in)).read_bytes()) in kept
        return False

    output_dir = next(filter(None, map(config.get, OUTPUT_DIRS)), None)
    named = Path(os.path.relpath(trained_in / str(output_dir), trained_in))
    if named.parts and folder.parts[-len(named.parts) :] == named.parts:
        around = folder.parents[len(named.parts) - 1]
        if not is_there or has_the_config(around):
            return around
    if is_there:
        return trained_in
    return Path.cwd() if has_the_config(Path.cwd()) else folder


@contextlib.contextmanager
def working_in(directory: Path) -> Iterator[None]:
    here = Path.cwd()
    if directory.resolve() != here:
        logger.info(f"Relative paths in the run's config are from {directory}.")
    os.chdir(directory)
    sys.path.append(own := str(Path.cwd()))
    try:
        yield
    finally:
        sys.path.remove(own)
        os.chdir(here)


def _anchor_typed_paths(cfg: DictConfig, typed: list[str], here: Path) -> None:
    """Have a typed path count from where the user stands, if it is there or is to be made."""
    for key in typed:
        if isinstance(value := OmegaConf.select(cfg, key), str) and "://" not in value:
            is_there = os.path.isfile(here / value) or (
                "/" in value and os.path.exists(here / value)
            )
            if is_there or role_of(key) is Role.LOCATION:
                OmegaConf.update(cfg, key, str(here / value))
