"""What both training and evaluation build from a config."""

from pathlib import Path

from detectron2.config import instantiate
from omegaconf import DictConfig, OmegaConf
from torch import nn

from d2dist.errors import ConfigError
from d2dist.training.moving_average import MovingAverage


def build_model(cfg: DictConfig) -> nn.Module:
    return instantiate(cfg.model).to(cfg.train.device)


def moving_average(cfg: DictConfig, model: nn.Module) -> MovingAverage | None:
    if not OmegaConf.select(cfg, "train.model_ema.enabled"):
        return None
    keys = cfg.train.model_ema
    return MovingAverage(model, keys.get("decay", 0.999), keys.get("device"))


def existing(path: str) -> str:
    """`path`, which is the value of train.init_checkpoint."""
    if path and "://" not in path and not Path(path.partition("?")[0]).is_file():
        raise ConfigError(
            f"train.init_checkpoint={path} does not exist. Correct it, or start from random "
            f"weights with train.init_checkpoint=''."
        )
    return path
