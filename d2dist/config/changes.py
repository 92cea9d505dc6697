"""A config as flat values that can be stored, and what differs between two such."""

import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from d2dist.errors import CheckpointError, first_few

Values = dict[str, Any]

_LAZY_ROOTS = ("model", "optimizer", "lr_multiplier", "dataloader", "train", "d2dist")
# An object's address, and the random name under which detectron2 loads a config file.
_VARIES = re.compile(r" at 0x[0-9a-f]+|detectron2\._cfg_loader\w*\.(\w[\w-]*\.py\.)?")
_NO_EFFECT_ON_TRAINING = re.compile(
    r"(?i)^dataloader\.(?!train\.)|^d2dist\.(data|launch|preemption|resume|split_guard)"
    r"|^train\.(checkpointer|best_checkpoint|wandb|writers|ddp\.(?!fp16))|(^|[._])test([._]|$)|eval_only$|load_once_per_node$|max_bad_samples$"
    r"|(^|[._])(workers|prefetch_factor|pin_memory|device|cudnn_benchmark)$"
    r"|(^|\.)(eval|log|vis|checkpoint)_period$"
)
_NAMES_A_PATH = re.compile(r"(?i)(^|[._])(dir|folder|root|path|file)$")
_IS_A_PATH = re.compile(r"\.{0,2}/|.*://|.*/.*\.[a-z]+$")  # unlike a name such as "timm/resnet50"
_INITIAL_WEIGHTS = "train.init_checkpoint", "MODEL.WEIGHTS"


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    @property
    def affects_training(self) -> bool:
        """Paths, workers, periods and what only an evaluation reads do not."""
        texts = [each for each in (self.old, self.new) if isinstance(each, str)]
        if self.key in _INITIAL_WEIGHTS:  # they may have moved, or be left out on a resume
            return bool(self.new in texts and self.new) and _name(self.old) != _name(self.new)
        is_path = texts and (_NAMES_A_PATH.search(self.key) or all(map(_IS_A_PATH.match, texts)))
        return not (is_path or _NO_EFFECT_ON_TRAINING.search(self.key))

    @property
    def is_in_optimizer(self) -> bool:
        return bool(
            re.match(
                r"optimizer\.|lr_multiplier\.|SOLVER\.(BASE_LR|MOMENTUM|WEIGHT_DECAY)", self.key
            )
        )

    def __str__(self) -> str:
        return f"{self.key} was {_shown(self.old)} and is now {_shown(self.new)}"


UNSET = {"object": "unset"}


def config_values(cfg: Any) -> Values:
    """Each leaf of a LazyConfig or a yacs config by its key, in JSON's types.

    A value that JSON cannot hold becomes {"object": a description}. A list of such values
    becomes {"items": its length}, and each item has a key of its own.
    """
    roots = [key for key in _LAZY_ROOTS if key in cfg] if isinstance(cfg, DictConfig) else cfg
    return {key: value for root in roots for key, value in _leaves(_child(cfg, root), root)}


def differences(old: Values, new: Values) -> list[Change]:
    pairs = ((key, old.get(key, UNSET), new.get(key, UNSET)) for key in old | new)
    return [Change(*pair) for pair in pairs if not _is_equal(*pair[1:])]


def require_steps(checkpoint: Path, done: int, max_iter: int, changes: list[Change]) -> None:
    """Refuse a resume that would pass a finished run's result off as this config's."""
    if done > max_iter:
        raise CheckpointError(
            f"max_iter is {max_iter}, but {checkpoint} has already trained for {done} steps. Raise "
            f"it, or choose another train.output_dir for a shorter run."
        )
    if done == max_iter and (found := [each for each in changes if each.affects_training]):
        raise CheckpointError(
            f"{checkpoint} leaves no step to train, and was trained differently: "
            f"{first_few(found, 8, '; ')}. Choose another train.output_dir for a new experiment, "
            f"or set d2dist.resume.allow_changes=true to evaluate that checkpoint."
        )


def _name(path: Any) -> str:
    return str(path).rpartition("/")[2]


def _is_equal(one: Any, other: Any) -> bool:
    return one == other or json.dumps(one) == json.dumps(other)  # the second for NaN


def _leaves(node: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, Mapping):
        for name in node:
            yield from _leaves(_child(node, name), f"{key}.{name}")
    elif isinstance(node, list | tuple | ListConfig):
        items = [list(_leaves(_child(node, n), f"{key}.{n}")) for n in range(len(node))]
        if all(_is_plain(leaves, f"{key}.{n}") for n, leaves in enumerate(items)):
            yield key, [leaves[0][1] for leaves in items]
        else:
            yield key, {"items": len(node)}
            yield from (leaf for leaves in items for leaf in leaves)
    elif key.endswith("._target_") and isinstance(node, str):
        yield key, {"object": _VARIES.sub("", node)}
    elif node is None or type(node) in (bool, int, float, str):
        yield key, node
    else:
        yield key, {"object": _VARIES.sub("", _describe(node))}


def _is_plain(leaves: list[tuple[str, Any]], key: str) -> bool:
    return [name for name, value in leaves if not isinstance(value, dict)] == [key]


def _child(node: Any, key: Any) -> Any:
    try:
        return node[key]
    except OmegaConfBaseException:  # a value that a script fills in later, or that nothing uses
        return OmegaConf.to_container(node, resolve=False)[key]  # type: ignore[index]


def _describe(value: Any) -> str:
    if isinstance(value, functools.partial):
        return f"partial({_describe(value.func)}, {value.args}, {value.keywords})"
    if hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    if isinstance(value, set | frozenset):
        return str(sorted(map(repr, value)))
    text = repr(value.tolist() if isinstance(value, np.ndarray) else value)
    if len(text := _VARIES.sub("", text)) > 200:
        return f"{type(value).__name__} {hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"
    return text


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return value.get("object") or f"a list of {value['items']}"
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
