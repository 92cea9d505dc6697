"""Reads the keys that a launch needs from a config, before any rank exists."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import OmegaConf

from d2dist.config.changes import Values, of_the_training
from d2dist.config.loading import apply_overrides, load_config
from d2dist.config.values import config_values
from d2dist.forking import ForkFailed, in_a_fork
from d2dist.settings import SamplerSettings, Settings, read_settings

_AFTER_A_STOP_SIGNAL_S = 2
_KEYS = "d2dist.", "train.device=", "train.output_dir="


@dataclass(frozen=True)
class Preview:
    settings: Settings
    device: str
    output_dir: str | None
    # The texts of the config's files by path, and those of its values that affect the training.
    # Both are None if the config did not load.
    files: dict[str, str] | None = None
    values: Values | None = None


def peek(path: str | None, overrides: Sequence[str], files: Mapping[str, str] = {}) -> Preview:
    """A config's preview, from a throwaway fork.

    This process must not load the config yet: it may ask for the world size, and one that registers
    a dataset cannot be loaded twice. If it does not load, the overrides alone count, and the real
    load will show what is wrong. `files` are as for `load_config`.
    """

    def load() -> Preview | None:
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, 1)
        os.dup2(null, 2)
        try:
            cfg = load_config(path or "", overrides, read := dict(files))
        except Exception:
            return None
        return replace(_preview(cfg), files=read, values=of_the_training(config_values(cfg)))

    alone = [each for each in overrides if each.startswith(_KEYS) and "${" not in each]
    from_overrides = _preview(apply_overrides(OmegaConf.create(), alone))
    with contextlib.suppress(ForkFailed):
        if path and (seen := in_a_fork(load, after_a_stop_signal_s=_AFTER_A_STOP_SIGNAL_S)):
            return seen
    return from_overrides


def _preview(cfg: Any) -> Preview:
    return Preview(
        replace(read_settings(cfg), sampler=SamplerSettings()),  # a callable may not pickle
        str(OmegaConf.select(cfg, "train.device", default="auto")),
        OmegaConf.select(cfg, "train.output_dir"),
    )
