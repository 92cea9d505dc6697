"""Finds a LazyConfig, and loads it with its overrides."""

import itertools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import LazyConfig
from detectron2.utils.file_io import PathManager
from omegaconf import DictConfig, OmegaConf

from d2dist import d2compat
from d2dist.config.changes import differences
from d2dist.config.nodes import walk
from d2dist.config.overrides import change
from d2dist.config.unread import LAZY_KEY_OF
from d2dist.config.values import config_values
from d2dist.errors import ConfigError
from d2dist.loader.taken_names import taken_names_explained

SCORE_BY_ITS_SCRIPT = (
    "To score weights, use `d2dist run train_net.py --config-file CONFIG --eval-only MODEL.WEIGHTS "
    "FILE`."
)
_UNTIL_THE_EPOCHS_ARE_COUNTED = 10**6  # for the keys that refer to train.max_iter
# A quoted text, or a bare None that is a value of its own in a list or a dict.
_NONE_AS_AN_ITEM = re.compile(
    r"""("(?:\\.|[^"])*"|'(?:\\.|[^'])*')|(?<=[\[,:])\s*None(?=\s*[],}])"""
)


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # Inside the package when it is installed, and beside it in a checkout.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def find_config(name: str) -> str:
    """The path for `--config-file`, which is a file or the name of a shipped config."""
    d2compat.silence_iopath()
    if name and PathManager.isfile(name):
        if not name.endswith((".py", ".yaml", ".yml")):
            raise ConfigError(f"--config-file {name} must be a LazyConfig: a .py or a .yaml file.")
        return name
    shipped = shipped_configs()
    if name in shipped:
        return str(shipped[name])
    problem = f"--config-file {name} does not exist" if name else "--config-file is missing"
    raise ConfigError(f"{problem}. Give a LazyConfig's path, or one of: {', '.join(shipped)}.")


def load_config(
    path: str, overrides: Sequence[str], files: dict[str, str] | None = None
) -> DictConfig:
    """The config with its overrides.

    Args:
        files: texts by path, which stand in for those files. Any other that is read is added.
    """
    d2compat.silence_iopath()
    with warnings.catch_warnings(), d2compat.reading_configs_from({} if files is None else files):
        warnings.filterwarnings("ignore", "pkg_resources is deprecated")  # detectron2's own import
        with taken_names_explained():
            cfg = LazyConfig.load(path)
    if "MODEL" in cfg or "_BASE_" in cfg:
        raise ConfigError(
            f"{path} is a yacs config, and this command takes LazyConfigs. Train it with "
            f"its project's script: `d2dist run train_net.py --config-file {path}`. "
            f"{SCORE_BY_ITS_SCRIPT}"
        )
    apply_overrides(cfg, overrides)
    typed = typed_keys(overrides)
    if "train.max_iter" in typed and "train.max_epochs" not in typed:
        _unset_max_epochs(cfg)
    if OmegaConf.select(cfg, "train.max_epochs") is not None:
        cfg.train.max_iter = _UNTIL_THE_EPOCHS_ARE_COUNTED
    return cfg


def apply_overrides(cfg: Any, overrides: Sequence[str]) -> Any:
    for override, following in itertools.zip_longest(overrides, overrides[1:], fillvalue="VALUE"):
        if override.startswith("-"):
            raise ConfigError(f"{override} comes after an override. Put all flags first.")
        if "=" not in override:
            raise ConfigError(
                f"The override {override!r} has no value. Write key=value, unlike with yacs: "
                f"{LAZY_KEY_OF.get(override, override.lower())}={following}"
            )
        try:
            LazyConfig.apply_overrides(cfg, [_with_null_for_none(override)])
        except Exception as error:
            raise ConfigError(
                f"The override {override!r} cannot be applied: {str(error).splitlines()[0]}. Write "
                f"key=value, and quote a value with odd characters: 'key=\"a value\"'."
            ) from None
    return cfg


def _with_null_for_none(override: str) -> str:
    key, _, value = override.partition("=")
    if value.startswith(("[", "{")):
        value = _NONE_AS_AN_ITEM.sub(lambda found: found[1] or "null", value)
    return f"{key}={'null' if value == 'None' else value}"


def typed_keys(overrides: Sequence[str]) -> list[str]:
    return [key for each in overrides for key in _keys_set_by(each)]


def _keys_set_by(override: str) -> list[str]:
    """Its key, or the keys inside the dict that it gives."""
    keys = [key for key, _ in walk(apply_overrides(OmegaConf.create(), [override]), "")]
    return [key for key in keys if not any(each.startswith(f"{key}.") for each in keys)]


def _unset_max_epochs(cfg: DictConfig) -> None:
    if OmegaConf.select(cfg, "train.max_epochs") is not None:
        before = config_values(cfg)
        change(cfg, "train.max_epochs", None, "train.max_iter is typed")
        for each in differences(before, config_values(cfg)):  # what refers to it keeps its value
            if each.key != "train.max_epochs" and not isinstance(each.old, dict):
                OmegaConf.update(cfg, each.key, each.old)
