"""The keys in which some runs' configs differ, and which of those make another experiment."""

import json
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from d2dist.config.changes import UNSET, Change, Values, comparable, shown
from d2dist.output_dir.attempts import Attempt

SEEDS = "train.seed", "SEED"
_FOLDERS = "train.output_dir", "OUTPUT_DIR"
# A resume is lenient with the keys that it does not know to matter. A mean cannot be, so only these
# are taken to change no result.
_CHANGE_NO_RESULT = (
    "*workers *.prefetch_factor *.pin_memory *.load_once_per_node train.device model.device "
    "train.log_period *vis_period *.checkpoint_period train.checkpointer* train.wandb* "
    "train.writers* *.output_dir d2dist.launch.* d2dist.preemption.* d2dist.resume.allow_changes "
    "d2dist.split_guard"
)
_UNLESS_IT_STOPS_EARLY = "*.eval_period", "train.best_checkpoint*"


def values_to_compare(config: Values, attempts: list[Attempt]) -> Values:
    """A run's config without its folder. A key that a resume has changed has all of its values."""
    values = {key: comparable(key, value) for key, value in config.items()}
    for key in values.keys() & _FOLDERS:
        folder = str(values.pop(key)).rstrip("/")
        values |= {
            k: f"${{{key}}}{v[len(folder) :]}" for k, v in values.items() if _is_in(folder, k, v)
        }
    for key, history in _histories(attempts).items() if values else ():
        if decides_the_experiment(key, [values]):
            values[key] = {"object": " then ".join(history)}
    return values


def keep_one_seed(configs: Sequence[Values], used: Sequence[int | None]) -> None:
    """Drop the keys that only pass the seed on, and put in the seed that each run has `used`."""

    def source(value: Any) -> Any:  # a value from the environment has a digest for each key
        return value.get("object") if isinstance(value, dict) else value

    for key in {key for each in configs for key in each if "seed" in key} - {*SEEDS}:
        holders = [each for each in configs if key in each]
        if all(source(each[key]) == source(seed_in(each)) for each in holders):
            for each in holders:
                del each[key]
    for config, seed in zip(configs, used, strict=True):
        config |= {key: seed for key in config.keys() & SEEDS if type(seed) is int}


def seed_in(config: Values) -> Any:
    return next((config[key] for key in SEEDS if key in config), None)


def differing_keys(configs: Sequence[Values]) -> list[str]:
    def differs(key: str) -> bool:
        first, *others = (each.get(key, UNSET) for each in configs)
        return any(each != first and json.dumps(each) != json.dumps(first) for each in others)

    return list(filter(differs, dict.fromkeys(key for each in configs for key in each)))


def decides_the_experiment(key: str, configs: Sequence[Values]) -> bool:
    """False for a seed, and for workers, periods and the like."""
    values = [each.get(key) for each in configs]
    is_a_seed = re.search(r"(^|[._])seed$", key.lower()) and bool not in map(type, values)
    stops_early = any(each.get("train.best_checkpoint.patience") for each in configs)
    harmless = [*_CHANGE_NO_RESULT.split(), *(() if stops_early else _UNLESS_IT_STOPS_EARLY)]
    return not (is_a_seed or any(fnmatchcase(key.lower(), each) for each in harmless))


def _is_in(folder: str, key: str, value: Any) -> bool:
    """A bare name that equals the folder's, such as a model's "r50", is no path."""
    if not (isinstance(value, str) and f"{value}/".startswith(f"{folder}/")):
        return False
    return "/" in value or Change(key, value, value).is_a_path_or_a_token


def _histories(attempts: list[Attempt]) -> dict[str, list[str]]:
    """The values of each changed key in turn. An attempt that left no result does not count."""
    histories: dict[str, list[str]] = {}
    for each in (a for a in attempts if a.end_step > a.start_step or a.state == "finished"):
        for key, change in each.changes.items():
            old, new = (shown(comparable(key, value)) for value in change)
            history = histories.setdefault(key, [old])
            history += [new] * (new != history[-1])
    return histories
