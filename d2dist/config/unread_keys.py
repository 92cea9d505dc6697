"""Warns of keys that look as if they had an effect, and have none or another."""

import logging
import re
import sys
from itertools import pairwise
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from d2dist import d2compat
from d2dist.config.nodes import target_of, walk
from d2dist.errors import did_you_mean

logger = logging.getLogger(__name__)

# A key that ends in a dot stands for all below it, which are passed on as arguments.
_TRAIN_KEYS = [
    *("max_iter", "eval_period", "log_period", "device", "init_checkpoint", "amp.enabled"),
    *("amp.dtype", "max_epochs", "hooks.", "writers.", "best_checkpoint."),
    *("wandb.enabled", "wandb.params."),
    *("ddp.", "checkpointer.", "clip_grad.enabled", "clip_grad.params."),
    *("model_ema.enabled", "model_ema.decay", "model_ema.device"),
    "model_ema.use_ema_weights_for_eval_only",
]
# The folders in detrex's projects/ whose train_net.py builds an optimizer of its own.
_PROJECTS_WITH_OWN_RATES = {
    *("co_mot", "deformable_detr", "deta", "dino", "dino_eva", "h_deformable_detr"),
}


def warn_of_unread_keys(cfg: DictConfig) -> None:
    read = [*_TRAIN_KEYS, *d2compat.train_keys_of_default_setup()]
    raw = str(OmegaConf.to_container(cfg, resolve=False))
    interpolated = {name for path in re.findall(r"\$\{([^{}]*)\}", raw) for name in path.split(".")}
    passed_on = tuple(key for key in read if key.endswith("."))
    unread: list[str] = []
    for key, _ in walk(cfg.train, ""):
        holds_one_read = any(f"{each}.".startswith(f"{key}.") for each in read)
        if not holds_one_read and not key.startswith((*passed_on, *(f"{k}." for k in unread))):
            unread.append(key)
    for key in unread:
        if not interpolated & set(key.split(".")):
            logger.warning(
                f"Nothing reads train.{key}, so it has no effect."
                + did_you_mean(key, [each.rstrip(".") for each in read], "train.{}")
            )


def warn_of_a_projects_own_rates(cfg: DictConfig, config_file: str) -> None:
    """Warn if the config or its model is from a project whose script ignores `cfg.optimizer`."""
    module = sys.modules.get(getattr(target_of(cfg.model), "__module__", ""))
    files = filter(None, [config_file, getattr(module, "__file__", None)])
    folders = {pair for each in files for pair in pairwise(Path(each).absolute().parts)}
    for name in sorted(_PROJECTS_WITH_OWN_RATES):
        if ("projects", name) in folders:
            logger.warning(
                f"This config comes from detrex's projects/{name}, whose own train_net.py ignores "
                f"cfg.optimizer and sets other learning rates. d2dist uses the config's. For the "
                f"published results, put the script's rates into optimizer.lr and "
                f"optimizer.params.lr_factor_func."
            )
