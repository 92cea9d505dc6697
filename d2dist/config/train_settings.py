"""The keys under a config's `train` node, checked and typed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from omegaconf import DictConfig, OmegaConf

from d2dist.config.nodes import require_keys
from d2dist.errors import ConfigError, did_you_mean, require_choice, require_int


class AverageSettings(NamedTuple):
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


class BestSettings(NamedTuple):
    metric: str
    mode: str | None  # None is the metric's usual one
    patience: int | None  # how many evaluations in a row that are no better end the run


class LoopSettings(NamedTuple):
    """What only a training needs. `checkpointer` holds arguments."""

    max_iter: int
    max_epochs: float | None
    eval_period: int
    log_period: int
    checkpointer: dict[str, Any]
    best: BestSettings | None
    wandb: bool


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
        clip_grad=params_if_enabled(cfg, "train.clip_grad"),
        average=average,
    )


def given_seed(cfg: DictConfig) -> int | None:
    seed = OmegaConf.select(cfg, "train.seed")
    return None if seed is None or require_int("train.seed", seed, -1, 2**32 - 2**16) < 0 else seed


def read_loop_settings(cfg: DictConfig) -> LoopSettings:
    epochs = OmegaConf.select(cfg, "train.max_epochs")
    if epochs is not None and not (type(epochs) in (int, float) and 0 < epochs < math.inf):
        raise ConfigError(f"train.max_epochs must be a number above 0, but it is {epochs!r}.")
    require_keys(cfg, "train.max_iter", "train.eval_period", "train.log_period")
    require_keys(cfg, "train.checkpointer.period")
    saving = {str(key): value for key, value in cfg.train.checkpointer.items() if key != "max_iter"}
    require_known("train.checkpointer", saving, ("period", "max_to_keep", "file_prefix"))
    require_int("train.checkpointer.period", int(saving["period"]), 1)
    if saving.get("max_to_keep") is not None:
        require_int("train.checkpointer.max_to_keep", saving["max_to_keep"], 1)
    if not isinstance(period := cfg.train.eval_period, int | float):  # stock takes 5e3 too
        raise ConfigError(f"train.eval_period must be a number of steps, but it is {period!r}.")
    return LoopSettings(
        max_iter=require_int("train.max_iter", cfg.train.max_iter, 0),
        max_epochs=epochs,
        eval_period=int(period),
        log_period=require_int("train.log_period", cfg.train.log_period, 1),
        checkpointer=saving,
        best=_read_best(cfg),
        wandb=bool(OmegaConf.select(cfg, "train.wandb.enabled")),
    )


def require_known(name: str, given: Iterable, known: Iterable[str]) -> None:
    for key in given:
        if key not in known:
            raise ConfigError(
                f"{name} has no key {key!r}.{did_you_mean(key, known)} It takes {', '.join(known)}."
            )


def _read_best(cfg: DictConfig) -> BestSettings | None:
    name = "train.best_checkpoint"
    if (given := OmegaConf.select(cfg, name)) is None:
        return None
    given = given if isinstance(given, Mapping) else {}
    require_known(name, given, ("metric", "mode", "patience"))
    if not isinstance(given.get("metric"), str):
        raise ConfigError(f"{name} needs a metric, as in dict(metric='bbox/AP').")
    if (patience := OmegaConf.select(cfg, f"{name}.patience")) is not None:
        require_int(f"{name}.patience", patience, 1)
    if (mode := given.get("mode")) is not None:
        require_choice(f"{name}.mode", mode, ("max", "min"))
    return BestSettings(given["metric"], mode, patience)


def params_if_enabled(cfg: DictConfig, name: str) -> Any:
    """The `params` of a node in detrex's style, as a plain dict, or None if it is not `enabled`."""
    if not OmegaConf.select(cfg, f"{name}.enabled"):
        return None
    params = OmegaConf.select(cfg, f"{name}.params")
    return OmegaConf.to_container(params, resolve=True) if params else {}
