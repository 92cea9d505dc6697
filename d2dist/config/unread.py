"""Finds the keys of a config that nothing reads, and refuses an override of one."""

import copy
import difflib
import functools
import inspect
import logging
from typing import Any

import torch
from detectron2.data import build_detection_train_loader
from omegaconf import DictConfig, OmegaConf
from torch.nn.parallel import DistributedDataParallel

from d2dist import d2compat
from d2dist.config.nodes import parameters_of, target_of, walk
from d2dist.config.values import unhidden_values
from d2dist.errors import ConfigError, did_you_mean
from d2dist.settings import all_keys

logger = logging.getLogger(__name__)

# What d2dist reads, each with all that is below it.
_READ = [
    *("model", "optimizer", "lr_multiplier", "d2dist"),
    *(f"dataloader.{key}" for key in ("train", "test", "evaluator", "val_loss")),
    *(f"train.{key}" for key in ("max_iter", "max_epochs", "eval_period", "log_period", "device")),
    *(f"train.{key}" for key in ("init_checkpoint", "amp.enabled", "amp.dtype", "ddp")),
    *(f"train.{key}" for key in ("hooks", "writers", "checkpointer", "best_checkpoint")),
    *(f"train.{group}.{key}" for group in ("wandb", "clip_grad") for key in ("enabled", "params")),
    *(f"train.model_ema.{key}" for key in ("enabled", "decay", "device")),
    "train.model_ema.use_ema_weights_for_eval_only",
]
_WITH_A_SWITCH = "train.amp", "train.clip_grad", "train.model_ema", "train.wandb"
LAZY_KEY_OF = {
    "SOLVER.MAX_ITER": "train.max_iter",
    "SOLVER.BASE_LR": "optimizer.lr",
    "SOLVER.WEIGHT_DECAY": "optimizer.weight_decay",
    "SOLVER.IMS_PER_BATCH": "dataloader.train.total_batch_size",
    "SOLVER.CHECKPOINT_PERIOD": "train.checkpointer.period",
    "SOLVER.AMP.ENABLED": "train.amp.enabled",
    "DATALOADER.NUM_WORKERS": "dataloader.train.num_workers",
    "DATASETS.TRAIN": "dataloader.train.dataset.names",
    "DATASETS.TEST": "dataloader.test.dataset.names",
    "MODEL.WEIGHTS": "train.init_checkpoint",
    "MODEL.DEVICE": "train.device",
    "MODEL.ROI_HEADS.NUM_CLASSES": "model.roi_heads.num_classes",
    "MODEL.RETINANET.NUM_CLASSES": "model.num_classes",
    "TEST.EVAL_PERIOD": "train.eval_period",
    "OUTPUT_DIR": "train.output_dir",
    "SEED": "train.seed",
}


def require_effects(cfg: DictConfig, typed: list[str]) -> None:
    for key in typed:
        require_an_effect(cfg, key, typed)


def require_an_effect(cfg: DictConfig, key: str, typed: list[str]) -> None:
    """Refuse `key`, one of those that were `typed`. It leaves `cfg`, for `doctor` to go on."""
    parts = key.split(".")
    try:
        if not _is_read(cfg, key):
            raise ConfigError(
                f"The override of {key} would have no effect, since nothing reads that key."
                + (_suggestion(cfg, key) or f" To use it, refer to it as ${{{key}}}.")
            )
        for depth in range(1, len(parts)):
            _require_argument(cfg, ".".join(parts[:depth]), parts[depth])
        _require_enabled(cfg, key, typed)
    except ConfigError:
        parent = OmegaConf.select(cfg, ".".join(parts[:-1]))
        if isinstance(parent, DictConfig) and parts[-1] != "_target_":
            parent.pop(parts[-1], None)
        raise


def warn_of_unread_train_keys(cfg: DictConfig) -> None:
    """A config may hold keys for another script, as detrex's do. So these are not refused."""
    unread: list[str] = []
    for key, _ in walk(cfg.train, "train"):
        if not any(_is_within(key, each) for each in unread) and not _is_read(cfg, key):
            unread.append(key)
            hint = did_you_mean(key, _read_keys(), "{}")
            logger.warning(f"Nothing reads {key}, so it has no effect.{hint}")


@functools.cache
def _read_keys() -> list[str]:
    return [*_READ, *(f"train.{key}" for key in sorted(d2compat.train_keys_of_default_setup()))]


def _is_within(key: str, node: str) -> bool:
    return f"{key}.".startswith(f"{node}.")


def is_read_directly(key: str) -> bool:
    return any(_is_within(key, each) or _is_within(each, key) for each in _read_keys())


def _is_read(cfg: DictConfig, key: str) -> bool:
    """Whether d2dist reads `key`, or another value of it would change anything that d2dist reads.

    That is how it reaches a user's own code: through an interpolation, of itself or of a parent.
    """
    if is_read_directly(key):
        return True
    old, other = unhidden_values(cfg), copy.deepcopy(cfg)
    for value in ("another value", False):  # a resolver may only ask whether it is true
        OmegaConf.update(other, key, value, merge=False)
        new = unhidden_values(other)
        if any(str(old.get(k)) != str(new.get(k)) for k in old | new if is_read_directly(k)):
            return True
    return False


def _require_enabled(cfg: DictConfig, key: str, typed: list[str]) -> None:
    for feature in _WITH_A_SWITCH:
        switch = f"{feature}.enabled"
        is_off = switch not in typed and not OmegaConf.select(cfg, switch)
        if key.startswith(f"{feature}.") and is_off:
            raise ConfigError(f"The override of {key} would have no effect. Add {switch}=true.")


def _require_argument(cfg: DictConfig, call: str, name: str) -> None:
    node = OmegaConf.select(cfg, call, throw_on_resolution_failure=False)
    if (arguments := _arguments_of(call, node)) is None:
        return
    for each in node if name == "_target_" else [name]:
        if each not in (*arguments, "_target_"):
            hint = did_you_mean(each, arguments, f"{call}.{{}}")
            raise ConfigError(
                f"The override of {call}.{name} cannot work, since {call} takes no argument "
                f"{each!r}.{hint or _suggestion(cfg, f'{call}.{each}')} It takes "
                f"{', '.join(arguments) or 'none'}."
            )


def _arguments_of(key: str, node: Any) -> list[str] | None:
    """The names that `node` may pass on. None if it is no call, or if any name may be right."""
    if key == "train.clip_grad.params":
        return _names_in(torch.nn.utils.clip_grad_norm_)
    if key == "train.ddp":
        return ["fp16_compression", "fixed_buckets", *parameters_of(DistributedDataParallel)[1:]]
    if (target := target_of(node)) is build_detection_train_loader:
        return None  # d2dist's loader takes its place, and checks its own arguments
    return _names_in(target)


def _names_in(target: Any) -> list[str] | None:
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):  # no call, or a builtin
        return None
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return [each.name for each in parameters if each.kind is not each.VAR_POSITIONAL]


def _suggestion(cfg: DictConfig, key: str) -> str:
    """The nearest real key, as a sentence. One of the same name comes first."""
    if key in LAZY_KEY_OF:
        return f" Did you mean {LAZY_KEY_OF[key]}?"
    present = [each for each, _ in walk(cfg, "") if each != key and is_read_directly(each)]
    real = list(dict.fromkeys([*present, *_read_keys(), *dict(all_keys())]))
    same_name = [each for each in real if each.rpartition(".")[2] == key.rpartition(".")[2]]
    if nearest := difflib.get_close_matches(key, same_name, 1, cutoff=0):
        return f" Did you mean {nearest[0]}?"
    return did_you_mean(key, real, "{}")
