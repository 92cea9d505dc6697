"""The hooks and writers that a config adds to the usual ones."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from detectron2.config import instantiate
from detectron2.data import build_detection_train_loader
from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventWriter
from omegaconf import DictConfig, ListConfig, OmegaConf

from d2dist import d2compat
from d2dist.config import overrides
from d2dist.errors import ConfigError, did_you_mean, require_choice, require_int
from d2dist.hooks.attempt_log import Progress
from d2dist.hooks.bundle import Hooks
from d2dist.hooks.evaluation import BestCheckpoint, EvalHook
from d2dist.hooks.saving import PeriodicCheckpointer
from d2dist.hooks.wandb_writer import WandbWriter, require_wandb
from d2dist.hooks.writers import Writers
from d2dist.loader.build import build_train_loader

_BEST_KEYS = "metric", "mode", "patience"


def check(cfg: DictConfig) -> None:
    """What can be refused before anything is built."""
    _calls_in(cfg, "hooks")
    _calls_in(cfg, "writers")
    best_checkpoint(cfg)
    if OmegaConf.select(cfg, "train.wandb.enabled"):
        require_wandb()


def best_checkpoint(cfg: DictConfig) -> dict[str, Any] | None:
    if (given := overrides.optional(cfg, "train.best_checkpoint")) is None:
        return None
    for key in given if isinstance(given, Mapping) else ():
        if key not in _BEST_KEYS:
            raise ConfigError(
                f"train.best_checkpoint has no key {key!r}.{did_you_mean(key, _BEST_KEYS)} It "
                f"takes {', '.join(_BEST_KEYS)}."
            )
    if not (isinstance(given, Mapping) and isinstance(given.get("metric"), str)):
        raise ConfigError("train.best_checkpoint needs a metric, as in dict(metric='bbox/AP').")
    if (patience := overrides.optional(cfg, "train.best_checkpoint.patience")) is not None:
        require_int("train.best_checkpoint.patience", patience, 1)
    mode = require_choice("train.best_checkpoint.mode", given.get("mode", "max"), ("max", "min"))
    return {"metric": given["metric"], "mode": mode, "patience": patience}


def add_to(hooks: Hooks, cfg: DictConfig, **parts: Any) -> None:
    """`parts` are the run's model and the like, for the hooks that take them as arguments."""
    evaluation, saver = hooks.find(EvalHook), hooks.find(PeriodicCheckpointer)
    hooks.extend(build(cfg, "hooks", HookBase, parts))
    if best := best_checkpoint(cfg):
        hook = BestCheckpoint(evaluation, saver, **best)
        hooks.insert(hooks.index(evaluation) + 1, hook.early_stop)
        hooks.append(hook)
    if not comm.is_main_process():
        return
    hooks.find(Progress).best = best and {key: best[key] for key in ("metric", "mode")}
    writers = d2compat.writers_of(hooks.find(Writers))
    writers += build(cfg, "writers", EventWriter, parts)
    if OmegaConf.select(cfg, "train.wandb.enabled"):
        keys: Any = OmegaConf.to_container(cfg.train.wandb, resolve=True)
        params = keys.get("params") or {}
        writers.append(WandbWriter(saver.checkpointer, evaluation.is_unfinished, params))


def check_writers(cfg: DictConfig, parts: Mapping[str, Any]) -> None:
    """Their arguments, without building them: a writer opens a file or a connection at once."""
    for node in _calls_in(cfg, "writers"):
        if target := overrides.target_of(node):
            names = {*node, *(parts.keys() & overrides.parameters_of(target))} - {"_target_"}
            inspect.signature(target).bind(**dict.fromkeys(names))


def _calls_in(cfg: DictConfig, name: str) -> list:
    calls = overrides.optional(cfg, f"train.{name}")
    if calls is not None and not isinstance(calls, ListConfig):
        raise ConfigError(f"train.{name} must be a list, such as [L(YourClass)(period=10)].")
    return [each for each in calls or () if each is not None]


def build(cfg: DictConfig, name: str, kind: type, parts: Mapping[str, Any]) -> list:
    built = []
    for number, node in enumerate(_calls_in(cfg, name)):
        made = _instantiate(cfg, node, parts)
        if not isinstance(made, kind):
            raise ConfigError(
                f"train.{name}[{number}] gives {made!r}, which is no {kind.__name__} of "
                f"detectron2's. Write it as L(YourClass)(...)."
            )
        built.append(made)
    return built


def _instantiate(cfg: DictConfig, node: Any, parts: Mapping[str, Any]) -> Any:
    """With the run's own part for `${model}` and the like, and for such an argument left out."""
    for name, part in parts.items():
        if node is not None and node is cfg.get(name):
            return part
    if isinstance(node, ListConfig):
        return [_instantiate(cfg, each, parts) for each in node]
    if overrides.calls(node, build_detection_train_loader):  # as for PreciseBN
        node = copy.copy(node)
        node._target_, node.seed = build_train_loader, cfg.train.seed
    if (target := overrides.target_of(node)) in (None, build_train_loader):
        return instantiate(node)
    given = {key: _instantiate(cfg, node[key], parts) for key in node if key != "_target_"}
    wanted = overrides.parameters_of(target)
    return target(
        **given | {k: v for k, v in parts.items() if k in wanted and given.get(k) is None}
    )
