"""Reads the keys that a launch needs from a config, before any rank exists."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import OmegaConf

from d2dist.config.loading import apply_overrides, load_config
from d2dist.forking import ForkFailed, in_a_fork
from d2dist.settings import SamplerSettings, Settings, read_settings
from d2dist.user_code import Code

_AFTER_A_STOP_SIGNAL_S = 2
_KEYS = "d2dist.", "train.device=", "train.output_dir="


@dataclass(frozen=True)
class Preview:
    settings: Settings
    device: str
    output_dir: str | None


def peek(path: str | None, overrides: Sequence[str], code: Code | None = None) -> Preview:
    """A config's preview, from a throwaway fork.

    This process must not load the config yet: it may ask for the world size, and one that registers
    a dataset cannot be loaded twice. If it does not load, the overrides alone count, and the real
    load will show what is wrong. `code` stands in for the user's files.
    """

    code = code or Code()

    def load() -> Preview | None:
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, 1)
        os.dup2(null, 2)
        try:
            with code.importing():
                cfg = load_config(path or "", overrides, code.config_texts)
        except Exception:
            return None
        return _preview(cfg)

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
