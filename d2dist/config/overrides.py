"""The changes that d2dist makes to a config, as overrides, each with a line in the log."""

import logging
from typing import Any

from detectron2.data import build_detection_train_loader, get_detection_dataset_dicts
from omegaconf import DictConfig, OmegaConf

from d2dist.batching.cost import Padding
from d2dist.config.nodes import calls, require_keys, walk
from d2dist.loader.build import build_train_loader
from d2dist.samplers.endless import LengthGroupedTrainingSampler
from d2dist.settings import Settings

logger = logging.getLogger(__name__)


def change(cfg: DictConfig, key: str, value: Any, why: str = "") -> None:
    OmegaConf.update(cfg, key, value, merge=False)
    logger.info(f"Config: {key}={value}" + (f" ({why})" if why else ""))


def redirect_output(cfg: DictConfig, folder: str) -> None:
    """Have the run and its evaluators write into `folder`."""
    if weights := cfg.train.get("init_checkpoint"):
        cfg.train.init_checkpoint = weights  # resolved now, since it may refer to the real folder
    cfg.train.output_dir = folder
    redirect_evaluators(cfg.dataloader.get("evaluator"), folder)


def redirect_evaluators(evaluators: Any, folder: str) -> None:
    for _, node in walk(evaluators, "evaluator"):
        if isinstance(node, DictConfig) and node.get("output_dir"):
            node.output_dir = folder


def move_to_cpu(cfg: DictConfig) -> None:
    for key in ("train.device", "model.device"):  # detrex's models move tensors themselves
        if OmegaConf.select(cfg, key):
            OmegaConf.update(cfg, key, "cpu")


def adapt_to_cpu(cfg: DictConfig) -> None:
    """Replace what needs a GPU, if the config's device is none."""
    if str(OmegaConf.select(cfg, "train.device", default="cuda")).startswith("cuda"):
        return
    dtype = OmegaConf.select(cfg, "train.amp.dtype", default="float16")
    if OmegaConf.select(cfg, "train.amp.enabled") and dtype == "float16":
        change(cfg, "train.amp.enabled", False, "float16 needs CUDA")
    for key, value in list(walk(cfg.get("model"), "model")):
        if isinstance(value, str) and value in ("SyncBN", "nnSyncBN"):
            change(cfg, key, "naiveSyncBN", "SyncBN needs CUDA")


def reason_to_keep_the_loader(cfg: DictConfig, settings: Settings) -> str | None:
    """Why `dataloader.train` stays as it is, or None if `build_train_loader` is to build it."""
    require_keys(cfg, "dataloader.train")
    if calls(node := cfg.dataloader.train, build_train_loader):
        return None
    if "_target_" in node and not calls(node, build_detection_train_loader):
        return (
            "dataloader.train has its own _target_, so it is left untouched. To plan its batches, "
            "set dataloader.train._target_=d2dist.build_train_loader."
        )
    is_grouped = calls(node.get("sampler"), LengthGroupedTrainingSampler)
    if settings.sampler.group_by == "stock" or is_grouped:
        return "dataloader.train is left untouched, as the config asks."
    return None


def wire_loader(cfg: DictConfig, settings: Settings) -> None:
    """Have `build_train_loader` build `dataloader.train`, with d2dist's settings."""
    node, wanted = cfg.dataloader.train, settings.sampler
    if not calls(node, build_train_loader):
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
