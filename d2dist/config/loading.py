"""Finds a LazyConfig, and loads it with its overrides."""

import itertools
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import LazyConfig
from detectron2.utils.file_io import PathManager
from omegaconf import DictConfig

from d2dist import d2compat
from d2dist.errors import ConfigError, did_you_mean

logger = logging.getLogger(__name__)

_LAZY_KEY_OF = {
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


def load_config(path: str, overrides: Sequence[str]) -> DictConfig:
    d2compat.silence_iopath()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "pkg_resources is deprecated")  # detectron2's own import
        cfg = LazyConfig.load(path)
    if "MODEL" in cfg or "_BASE_" in cfg:
        raise ConfigError(
            f"{path} is a yacs config, and this program takes LazyConfigs. For yacs, start from "
            f"examples/yacs_train_net.py."
        )
    known = [*map(str, cfg), "d2dist"]
    apply_overrides(cfg, overrides)
    for key in cfg.keys() - known:
        typed = next((o.partition("=")[0] for o in overrides if o.startswith(str(key))), "")
        hint = f" Did you mean {_LAZY_KEY_OF[typed]}?" if typed in _LAZY_KEY_OF else ""
        logger.warning(
            f"An override created the top-level key {key!r}, which nothing reads."
            f"{hint or did_you_mean(key, known)}"
        )
    return cfg


def apply_overrides(cfg: Any, overrides: Sequence[str]) -> Any:
    for override, following in itertools.zip_longest(overrides, overrides[1:], fillvalue="VALUE"):
        if override.startswith("-"):
            raise ConfigError(f"{override} comes after an override. Put all flags first.")
        if "=" not in override:
            raise ConfigError(
                f"The override {override!r} has no value. Write key=value, unlike with yacs: "
                f"{_LAZY_KEY_OF.get(override, override.lower())}={following}"
            )
        try:
            LazyConfig.apply_overrides(cfg, [override])
        except Exception as error:
            raise ConfigError(
                f"The override {override!r} cannot be applied: {str(error).splitlines()[0]}. Write "
                f"key=value, and quote a value with odd characters: 'key=\"a value\"'."
            ) from None
    return cfg
