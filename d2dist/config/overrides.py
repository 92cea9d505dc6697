"""The changes that d2dist makes to a config, as overrides, each with a line in the log."""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from detectron2.data import build_detection_train_loader, get_detection_dataset_dicts
from detectron2.utils.registry import locate
from omegaconf import DictConfig, ListConfig, OmegaConf

from d2dist import d2compat
from d2dist.batching.cost import Padding
from d2dist.errors import ConfigError, did_you_mean, require_choice
from d2dist.loader.build import build_train_loader
from d2dist.loader.catalog import require_registered
from d2dist.samplers.endless import LengthGroupedTrainingSampler
from d2dist.settings import Settings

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


def change(cfg: DictConfig, key: str, value: Any, why: str = "") -> None:
    OmegaConf.update(cfg, key, value, merge=False)
    logger.info(f"Config: {key}={value}" + (f" ({why})" if why else ""))


def target_of(node: Any) -> Any:
    """What a LazyCall calls, whether it is named or given."""
    target = node.get("_target_") if isinstance(node, DictConfig) else None
    try:
        return locate(target) if isinstance(target, str) else target
    except (ImportError, ValueError):  # `instantiate` reports it, if the node is ever used
        return None


def parameters_of(target: Any) -> list[str]:
    try:
        return list(inspect.signature(target).parameters)
    except (TypeError, ValueError):  # a builtin
        return []


def calls(node: Any, function: Callable) -> bool:
    return target_of(node) is function


def optional(cfg: DictConfig, key: str) -> Any:
    """None if it is unset. An override's None is a string."""
    value = OmegaConf.select(cfg, key)
    return None if isinstance(value, str) and value == "None" else value


def require_keys(cfg: DictConfig, *keys: str) -> None:
    missing = object()
    for key in keys:
        if OmegaConf.select(cfg, key, default=missing) is missing:
            raise ConfigError(
                f"The config has no {key}. It needs what detectron2's lazyconfig_train_net.py "
                f"needs; configs/demo.py is a small example."
            )


def check_datasets(cfg: DictConfig, *, training: bool, testing: bool = True) -> None:
    """Refuse an unknown dataset now, and not at the first evaluation, hours from now."""
    parts = ["train"] * training + ["test"] * (testing and "evaluator" in cfg.dataloader)
    for part in parts + ["val_loss"] * (training and testing):
        for _, node in walk(cfg.dataloader.get(part), part):
            if calls(node, get_detection_dataset_dicts):
                require_registered(node.names)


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
    """Some of detrex's projects train with a script that ignores the config's optimizer."""
    module = sys.modules.get(getattr(target_of(cfg.model), "__module__", ""))
    files = [
        Path(each).absolute() for each in (config_file, getattr(module, "__file__", "")) if each
    ]
    folders = [each for file in files for each in file.parents if each.parent.name == "projects"]
    for script in dict.fromkeys(each / "train_net.py" for each in folders):
        code = script.read_text(errors="replace") if script.is_file() else ""
        if re.search(r"(?m)^[^#\n]*torch\.optim\.[A-Z]\w*\(", code):
            logger.warning(
                f"This config comes from a project whose own script, {script}, ignores "
                f"cfg.optimizer and sets other learning rates. d2dist uses the config's. For the "
                f"published results, put the script's rates into optimizer.lr and "
                f"optimizer.params.lr_factor_func."
            )


def amp_options(cfg: DictConfig) -> dict[str, Any]:
    """`Trainer`'s arguments for `train.amp`."""
    name = OmegaConf.select(cfg, "train.amp.dtype", default="float16")
    precision = getattr(torch, require_choice("train.amp.dtype", name, ("float16", "bfloat16")))
    return {"amp": bool(OmegaConf.select(cfg, "train.amp.enabled")), "precision": precision}


def adapt_to_cpu(cfg: DictConfig) -> None:
    """Replace what needs a GPU, so that a config can be tried without one."""
    if amp_options(cfg) == {"amp": True, "precision": torch.float16}:
        change(cfg, "train.amp.enabled", False, "float16 needs CUDA")
    for key, value in list(walk(cfg.model, "model")):
        if isinstance(value, str) and value in ("SyncBN", "nnSyncBN"):
            change(cfg, key, "naiveSyncBN", "SyncBN needs CUDA")


def wire_loader(cfg: DictConfig, settings: Settings) -> None:
    """Put `build_train_loader` in the place of the stock builder."""
    node, wanted = cfg.dataloader.train, settings.sampler
    if not calls(node, build_train_loader):
        if not calls(node, build_detection_train_loader):
            logger.info(
                "dataloader.train has its own _target_, so it is left untouched. To plan its "
                "batches, set dataloader.train._target_=d2dist.build_train_loader."
            )
            return
        if wanted.group_by == "stock" or calls(node.get("sampler"), LengthGroupedTrainingSampler):
            logger.info("dataloader.train is left untouched, as the config asks.")
            return
        change(cfg, "dataloader.train._target_", "d2dist.build_train_loader")

    defaults = Settings()
    for key in ("group_by", "length", "window_steps"):
        if getattr(wanted, key) != getattr(defaults.sampler, key):
            change(cfg, f"dataloader.train.{key}", f"${{d2dist.sampler.{key}}}")
    if settings.data.max_bad_samples:
        change(cfg, "dataloader.train.max_bad_samples", "${d2dist.data.max_bad_samples}")
    if not settings.split_guard:
        change(cfg, "dataloader.train.split_guard", False)
    sampler = node.get("sampler") if isinstance(node.get("sampler"), DictConfig) else {}
    if (node.get("seed"), sampler.get("seed"), sampler.get("seed_shuffle")) == (None, None, None):
        change(cfg, "dataloader.train.seed", "${train.seed}")
    if wanted.load_once_per_node and calls(node.get("dataset"), get_detection_dataset_dicts):
        change(cfg, "dataloader.train.dataset._target_", "d2dist.get_shared_dataset_dicts")
        if node.get("group_by", "shape") != "shape":
            change(cfg, "dataloader.train.dataset.read_headers", False)


def wire_padding(cfg: DictConfig, padding: Padding) -> None:
    node = cfg.dataloader.train
    if calls(node, build_train_loader):
        sizes = {"size_divisibility": padding.divisibility, "square_size": padding.square}
        for key, value in sizes.items():
            if value and key not in node:
                change(cfg, f"dataloader.train.{key}", value, "from the model")


def walk(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Every key at or below `node`, with its value. Interpolations are not followed."""
    if path:
        yield path, node
    if isinstance(node, DictConfig | ListConfig):
        keys: Any = list(node) if isinstance(node, DictConfig) else range(len(node))
        for key in keys:
            plain = not (OmegaConf.is_interpolation(node, key) or OmegaConf.is_missing(node, key))
            yield from walk(node[key] if plain else None, f"{path}.{key}" if path else str(key))
