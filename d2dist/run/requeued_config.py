"""Gives a requeued job the config values that it started with, even if the file was edited."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf

from d2dist.config.changes import UNSET, Change, Values, differences
from d2dist.config.values import config_values
from d2dist.distributed.shared_errors import on_main_rank
from d2dist.output_dir.filesystem import retrying
from d2dist.output_dir.run_folder import RunFolder

logger = logging.getLogger(__name__)

_NAME = "d2dist_config.json"
_VERSION = 1


def keep_starting_values(cfg: DictConfig, command: Sequence[str]) -> dict[str, bytes]:
    """Undo the edits in `cfg`. Returns the file in which this job is to keep its values.

    `command` is the config file and the overrides, since one job may run several.
    """
    folder, now = RunFolder(cfg.train.output_dir), config_values(cfg)
    if folder.job is None:
        return {}
    # Values may follow from the number of ranks, and differ from rank to rank.
    ranks = comm.get_world_size()
    run = {"version": _VERSION, "job": folder.job.name, "command": [*command], "ranks": ranks}
    changes = on_main_rank(lambda: differences(_stored(folder, run) or now, now))
    _restore(cfg, [each for each in changes if now.get(each.key, UNSET) == each.new])
    values = {k: v for k, v in (now | {c.key: c.old for c in changes}).items() if v != UNSET}
    return {_NAME: json.dumps({**run, "values": values}, indent=1).encode()}


def _stored(folder: RunFolder, run: dict) -> Values | None:
    if folder.job is None or not folder.job.restarts:
        return None
    try:
        record = json.loads(retrying(folder.path, (folder.path / _NAME).read_bytes))
        if all(record[key] == value for key, value in run.items()):
            return record["values"]
    except (OSError, ValueError, KeyError, TypeError):
        pass
    logger.warning(
        f"This job was requeued, but {folder.path} does not hold the values that this command "
        f"started with on as many ranks. It uses the config as it is now, its output_dir included."
    )
    return None


def _restore(cfg: DictConfig, changes: list[Change]) -> None:
    # Below a call of something else, or in a list of another length, a key has a new meaning.
    rebuilt = [
        each.key.removesuffix("._target_") + "."
        for each in changes
        if each.key.endswith("._target_") or _has_items(each.old) or _has_items(each.new)
    ]
    kept, lost = [], []
    for change in sorted(changes, key=lambda each: each.old != UNSET):  # new keys go first
        if change.key.startswith(("d2dist.launch.", *rebuilt)) or not _can_be_set(change):
            lost.append(change)
            continue
        if change.old == UNSET:
            parent, _, name = change.key.rpartition(".")
            OmegaConf.select(cfg, parent).pop(name, None)
        else:
            OmegaConf.update(cfg, change.key, change.old, merge=False)
        kept.append(change)
    edited = "The config has changed since this job started"
    if kept:
        logger.warning(f"{edited}. The job keeps the values that it started with:{_listed(kept)}")
    if lost:
        logger.warning(f"{edited}. These changes cannot be undone, and apply:{_listed(lost)}")


def _has_items(value: object) -> bool:
    return isinstance(value, dict) and "items" in value


def _can_be_set(change: Change) -> bool:
    """Whether the old value is usable: an object is not stored, and a path may have gone."""
    is_gone = isinstance(change.old, str) and os.path.isabs(change.old)
    is_gone = is_gone and not Path(change.old).exists()
    return (change.old == UNSET or not isinstance(change.old, dict)) and not is_gone


def _listed(changes: list[Change]) -> str:
    return "".join(f"\n  {each}" for each in sorted(changes, key=str))
