"""The keys in which some runs' configs differ, and which of those make another experiment."""

from collections.abc import Sequence
from typing import Any

from d2dist.config.changes import Values, differences, shown
from d2dist.config.roles import IGNORE, OUTPUT_DIRS, SEEDS, Role, role_of
from d2dist.output_dir.attempts import Attempt
from d2dist.output_dir.record import Command

# Where detectron2's loader and d2dist's take a seed, which need not be the run's.
_SEEDS_OF_THE_ORDER = "dataloader.train.seed", "dataloader.train.sampler.seed"
_DECIDE_AN_EARLY_STOP = "train.eval_period", "train.best_checkpoint"


def values_to_compare(command: Command, attempts: list[Attempt], seed: int | None) -> Values:
    """A run's config with the `seed` that it used, without its folder and what passes the seed on.

    A key that a resume has changed has all of its values.
    """
    left_out = {*OUTPUT_DIRS, *command.seed_keys} - {*SEEDS}
    values = {key: value for key, value in (command.config or {}).items() if key not in left_out}
    values |= {key: seed for key in values.keys() & SEEDS if type(seed) is int}
    for key, history in _histories(attempts).items() if values else ():
        if decides_the_experiment(key, [values]):
            values[key] = {"object": " then ".join(history)}
    return values


def seed_in(config: Values) -> Any:
    return next((config[key] for key in SEEDS if key in config), None)


def differing_keys(configs: Sequence[Values]) -> list[str]:
    """Data that has only moved is no difference."""
    changes = (change for config in configs[1:] for change in differences(configs[0], config))
    return list(dict.fromkeys(change.key for change in changes if change.role is not Role.LOCATION))


def decides_the_experiment(key: str, configs: Sequence[Values]) -> bool:
    """False for a seed, and for workers, periods and the like."""
    stops_early = any(config.get("train.best_checkpoint.patience") for config in configs)
    if stops_early and key.startswith(_DECIDE_AN_EARLY_STOP):
        return True
    ignored = [pattern for config in configs for pattern in config.get(IGNORE) or ()]
    return key not in (*SEEDS, *_SEEDS_OF_THE_ORDER) and role_of(key, ignored).decides_a_result


def are_one_experiment(one: Values, other: Values, keys: Sequence[str]) -> bool:
    """Whether two configs agree in `keys`."""
    changes = differences(one, other, keys)
    return not any(change.role is not Role.LOCATION for change in changes)


def _histories(attempts: list[Attempt]) -> dict[str, list[str]]:
    """The values of each changed key in turn. An attempt that left no result does not count."""
    histories: dict[str, list[str]] = {}
    for attempt in (a for a in attempts if a.end_step > a.start_step or a.state == "finished"):
        for key, (old, new) in attempt.changes.items():
            history = histories.setdefault(key, [shown(key, old)])
            if history[-1] != shown(key, new) or not history[1:]:  # an edit may keep a name
                history.append(shown(key, new))
    return histories
