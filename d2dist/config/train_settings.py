"""The keys under a config's `train` node, checked and typed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from d2dist.config.nodes import optional, require_keys
from d2dist.errors import ConfigError, did_you_mean, require_choice, require_int

_UNTIL_THE_DATASET_IS_LOADED = 10**6


@dataclass(frozen=True)
class AverageSettings:
    decay: float
    device: str | None
    use_for_eval_only: bool


@dataclass(frozen=True)
class ModelSettings:
    """How the model is run. `ddp` and `clip_grad` hold arguments, and None turns a feature off."""

    device: str = "cpu"
    init_checkpoint: str = ""
    amp: bool = False
    precision: torch.dtype = torch.float16
    ddp: dict[str, Any] = field(default_factory=dict)
    clip_grad: dict[str, Any] | None = None
    average: AverageSettings | None = None


@dataclass(frozen=True)
class BestSettings:
    metric: str
    mode: str
    patience: int | None


@dataclass(frozen=True)
class LoopSettings:
    """What only a training needs. `checkpointer` and `wandb` hold arguments."""

    max_iter: int
    max_epochs: float | None
    eval_period: int
    log_period: int
    checkpointer: dict[str, Any]
    best: BestSettings | None
    wandb: dict[str, Any] | None


def read_model_settings(cfg: DictConfig) -> ModelSettings:
    dtype = OmegaConf.select(cfg, "train.amp.dtype", default="float16")
    average = None
    if OmegaConf.select(cfg, "train.model_ema.enabled"):
        keys = cfg.train.model_ema
        for_eval = bool(keys.get("use_ema_weights_for_eval_only"))
        average = AverageSettings(keys.get("decay", 0.999), keys.get("device"), for_eval)
    return ModelSettings(
        device=OmegaConf.select(cfg, "train.device", default="cuda"),
        init_checkpoint=OmegaConf.select(cfg, "train.init_checkpoint") or "",
        amp=bool(OmegaConf.select(cfg, "train.amp.enabled")),
        precision=getattr(torch, require_choice("train.amp.dtype", dtype, ("float16", "bfloat16"))),
        ddp=dict(OmegaConf.select(cfg, "train.ddp") or {}),
        clip_grad=_params_if_enabled(cfg, "train.clip_grad"),
        average=average,
    )


def read_loop_settings(cfg: DictConfig) -> LoopSettings:
    """Under `train.max_epochs`, this gives `train.max_iter` a stand-in, for keys that need one."""
    if (epochs := optional(cfg, "train.max_epochs")) is not None:
        if type(epochs) not in (int, float) or not 0 < epochs < math.inf:
            raise ConfigError(f"train.max_epochs must be a number above 0, but it is {epochs!r}.")
        cfg.train.max_iter = _UNTIL_THE_DATASET_IS_LOADED
    return reread_loop_settings(cfg)


def reread_loop_settings(cfg: DictConfig) -> LoopSettings:
    require_keys(cfg, "train.max_iter", "train.eval_period", "train.log_period")
    require_keys(cfg, "train.checkpointer.period")
    saving = dict(cfg.train.checkpointer)
    require_known(
        "train.checkpointer", saving, ("period", "max_to_keep", "file_prefix", "max_iter")
    )
    saving.pop("max_iter", None)
    return LoopSettings(
        max_iter=require_int("train.max_iter", cfg.train.max_iter, 0),
        max_epochs=optional(cfg, "train.max_epochs"),
        eval_period=cfg.train.eval_period,
        log_period=require_int("train.log_period", cfg.train.log_period, 1),
        checkpointer=saving,
        best=_read_best(cfg),
        wandb=_params_if_enabled(cfg, "train.wandb"),
    )


def require_known(name: str, given: Iterable, known: Iterable[str]) -> None:
    for key in given:
        if key not in known:
            raise ConfigError(
                f"{name} has no key {key!r}.{did_you_mean(key, known)} It takes {', '.join(known)}."
            )


def _read_best(cfg: DictConfig) -> BestSettings | None:
    name = "train.best_checkpoint"
    if (given := optional(cfg, name)) is None:
        return None
    given = given if isinstance(given, Mapping) else {}
    require_known(name, given, ("metric", "mode", "patience"))
    if not isinstance(given.get("metric"), str):
        raise ConfigError(f"{name} needs a metric, as in dict(metric='bbox/AP').")
    if (patience := optional(cfg, f"{name}.patience")) is not None:
        require_int(f"{name}.patience", patience, 1)
    mode = require_choice(f"{name}.mode", given.get("mode", "max"), ("max", "min"))
    return BestSettings(given["metric"], mode, patience)


def _params_if_enabled(cfg: DictConfig, name: str) -> Any:
    """The `params` of a node in detrex's style, as a plain dict, or None if it is not `enabled`."""
    if not OmegaConf.select(cfg, f"{name}.enabled"):
        return None
    params = OmegaConf.select(cfg, f"{name}.params")
    return OmegaConf.to_container(params, resolve=True) if params else {}
