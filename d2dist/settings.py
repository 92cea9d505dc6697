"""The keys under a config's `d2dist` node: their defaults and their checks."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from d2dist.cluster import launchers
from d2dist.errors import (
    ConfigError,
    did_you_mean,
    require_auto_or_int,
    require_choice,
    require_int,
)

BACKENDS = ("auto", "nccl", "gloo")
GROUPINGS = ("shape", "length", "stock")
SPEEDUPS = ("fold_norms", "sparse_rpn", "channels_last", "merge_levels", "mask_targets", "prefetch")
# The checks that a user may overrule. run/checks/declared.py lists them all.
CHECKS = (
    *("weights", "classes", "annotations", "images", "schedule", "layers", "rates"),
    *("evaluation", "files", "memory"),
)

Node = TypeVar("Node")


def _key(default: Any, check: Callable, *, takes_null: bool = False, **limits: Any) -> Any:
    metadata = {"check": partial(check, **limits), "takes_null": takes_null or default is None}
    return field(default=default, metadata=metadata)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be true or false, but it is {value!r}.")
    return value


def _auto_or_flag(name: str, value: Any) -> bool | str:
    if not isinstance(value, bool) and value != "auto":
        raise ConfigError(f"{name} must be auto, true or false, but it is {value!r}.")
    return value


def _auto_or_speedups(name: str, value: Any) -> tuple[str, ...] | str:
    if isinstance(value, str) and value == "auto":
        return value
    if isinstance(value, str) or not isinstance(value, Sequence | Set):
        raise ConfigError(
            f"{name} must be auto, or a list such as [] or [{','.join(SPEEDUPS)}], but it is "
            f"{value!r}."
        )
    return tuple(require_choice(name, each, SPEEDUPS) for each in value)


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"{name} must be a number of seconds above 0, but it is {value!r}.")
    return value


def _patterns(name: str, value: Any) -> tuple[str, ...]:
    is_a_list = isinstance(value, Sequence) and not isinstance(value, str)
    if not (is_a_list and all(isinstance(pattern, str) for pattern in value)):
        raise ConfigError(f"{name} must be a list such as [model.token], but it is {value!r}.")
    return tuple(value)


def _names_of_checks(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise ConfigError(f"{name} must be a list such as [classes], but it is {value!r}.")
    return tuple(require_choice(name, each, CHECKS) for each in value)


def _key_or_function(name: str, value: Any) -> Any:
    if not (isinstance(value, str) or callable(value) or "_target_" in _as_mapping(value)):
        raise ConfigError(f"{name} must be a dataset-dict key or a callable, but it is {value!r}.")
    return value


def _as_mapping(value: Any) -> Mapping:
    return value if isinstance(value, Mapping) else {}


@dataclass(frozen=True)
class LaunchSettings:
    launcher: str = _key("auto", require_choice, choices=launchers.choices())
    backend: str = _key("auto", require_choice, choices=BACKENDS)
    startup_timeout_s: float = _key(300, _seconds)
    timeout_s: float = _key(1800, _seconds)
    eval_timeout_s: float = _key(14400, _seconds)
    port: int | None = _key(None, require_int, low=1, high=65535)
    quiet_ranks: bool = _key(False, _flag)


@dataclass(frozen=True)
class SamplerSettings:
    group_by: str = _key("shape", require_choice, choices=GROUPINGS)
    length: Any = _key(None, _key_or_function)
    window_steps: int | None = _key(None, require_int, low=1)
    load_once_per_node: bool = _key(True, _flag)


@dataclass(frozen=True)
class DataSettings:
    max_bad_samples: int = _key(0, require_int, low=0)


@dataclass(frozen=True)
class CheckSettings:
    skip: Sequence[str] = _key((), _names_of_checks)


@dataclass(frozen=True)
class StepSettings:
    micro_batch_size: int | str = _key("auto", require_auto_or_int)
    speedups: Sequence[str] | str = _key("auto", _auto_or_speedups)
    trial: bool | str = _key("auto", _auto_or_flag)

    @classmethod
    def checked(cls, **given: Any) -> "StepSettings":
        """The settings from a trainer's arguments."""
        checks = {each.name: each.metadata["check"] for each in dataclasses.fields(cls)}
        return cls(**{name: checks[name](name, value) for name, value in given.items()})

    @property
    def size(self) -> int | None:
        """The micro-batch size if one is given, or None for `auto`."""
        return self.micro_batch_size if isinstance(self.micro_batch_size, int) else None


@dataclass(frozen=True)
class EvalSettings:
    evaluator: str = _key("auto", require_choice, choices=("auto", "stock"))
    match_classes: bool = _key(True, _flag)


@dataclass(frozen=True)
class PreemptionSettings:
    requeue: bool = _key(True, _flag)
    margin_s: float | None = _key(None, _seconds)
    max_stalled_attempts: int = _key(3, require_int, low=1)
    save_every_s: float | None = _key(600, _seconds, takes_null=True)


@dataclass(frozen=True)
class ResumeSettings:
    allow_changes: bool = _key(False, _flag)
    ignore: Sequence[str] = _key((), _patterns)
    apply_new_lr: bool = _key(True, _flag)
    fixed_buckets: bool | None = _key(None, _flag)
    optimize_jit: bool | None = _key(None, _flag)


@dataclass(frozen=True)
class Settings:
    launch: LaunchSettings = LaunchSettings()
    sampler: SamplerSettings = SamplerSettings()
    data: DataSettings = DataSettings()
    checks: CheckSettings = CheckSettings()
    step: StepSettings = StepSettings()
    eval: EvalSettings = EvalSettings()
    preemption: PreemptionSettings = PreemptionSettings()
    resume: ResumeSettings = ResumeSettings()
    split_guard: bool = _key(True, _flag)


def read_settings(cfg: Mapping) -> Settings:
    """The settings in a config, which need not have any. An unknown key or value is refused."""
    return _read(Settings(), cfg.get("d2dist", {}), "d2dist")


def all_keys(node: Any = None, path: str = "d2dist") -> Iterator[tuple[str, Any]]:
    """Each key's full name and default."""
    for name, value in vars(node or Settings()).items():
        if dataclasses.is_dataclass(value):
            yield from all_keys(value, f"{path}.{name}")
        else:
            yield f"{path}.{name}", value


def _read(defaults: Node, given: Any, path: str) -> Node:
    if not isinstance(given, Mapping):
        example, _ = next(all_keys(defaults, path))
        raise ConfigError(f"{path} holds keys such as {example}, but it is set to {given!r}.")
    fields = {each.name: each for each in dataclasses.fields(defaults)}  # type: ignore[arg-type]
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = f"{path}.{key}"
        if key not in fields:
            raise _unknown(name, value)
        default = fields[key].default
        if dataclasses.is_dataclass(default):
            values[key] = _read(default, value, name)
        elif value is None and fields[key].metadata["takes_null"]:
            values[key] = None
        else:
            values[key] = fields[key].metadata["check"](name, value)
    return dataclasses.replace(defaults, **values)  # type: ignore[type-var]


def _unknown(name: str, value: Any) -> ConfigError:
    while _as_mapping(value):  # a misspelt group: the key inside it shows what was meant
        key, value = next(iter(value.items()))
        name = f"{name}.{key}"
    keys = [key for key, _ in all_keys()]
    misplaced = [key for key in keys if key.rpartition(".")[2] == name.rpartition(".")[2]]
    hint = f" Did you mean {misplaced[0]}?" if misplaced else did_you_mean(name, keys, "{}")
    return ConfigError(f"{name} is not a key of d2dist.{hint or ' docs/config.md lists them.'}")
