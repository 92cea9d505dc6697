"""Several runs side by side: where their configs differ, and the means over their seeds."""

import json
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import methodcaller
from pathlib import Path
from typing import Any

from d2dist.config.changes import UNSET, Change, Values, comparable
from d2dist.errors import D2DistError, first_few
from d2dist.output_dir.record import NAME as RECORD
from d2dist.reports.queue import Queue
from d2dist.reports.status import VERSION, RunFiles, headline_scores, summarise

_SEEDS = "train.seed", "SEED"
_FOLDERS = "train.output_dir", "OUTPUT_DIR"


@dataclass
class _Run:
    folder: str
    files: RunFiles | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    values: Values = field(default_factory=dict)  # empty if its config is not on record

    @property
    def seed(self) -> Any:
        return next((self.values[key] for key in _SEEDS if key in self.values), None)

    @property
    def is_finished(self) -> bool:
        return self.summary["state"] == "finished"

    @property
    def final_scores(self) -> dict[str, float]:
        """Those of a finished run's last weights. An earlier score never stands in for one."""
        return {
            name: score["latest"]
            for name, score in (self.summary["scores"].items() if self.is_finished else ())
            if score["latest"] is not None and score["latest_at"] >= self.summary["steps"] - 1
        }

    def in_turn(self, name: str) -> str:
        """A field's values in the attempts that trained, such as "8 then 4"."""
        trained = [a for a in self.summary.get("attempts", ()) if a["end_step"] > a["start_step"]]
        return " then ".join(dict.fromkeys(str(each[name]) for each in trained if each[name]))


def compare(folders: Sequence[Path]) -> dict[str, Any]:
    """What `d2dist status --json` prints for several folders. docs/status.md describes it."""
    distinct = {os.path.realpath(each): each for each in reversed(folders)}.values()
    runs = [_read(each) for each in dict.fromkeys(folders) if each in distinct]
    queue = Queue(each.files.unfinished_job for each in runs if each.files)
    for each in runs:
        if each.files:
            _summarise(each, each.files, queue)
    known = [each for each in runs if each.values]
    _keep_one_seed(known)
    keys = _differing_keys(known)
    of_the_experiment = [key for key in keys if _decides_the_experiment(key)]
    groups = list(
        _by(known, lambda run: _text([_value(run, k) for k in of_the_experiment])).values()
    )
    notes = [*_unlike_conditions(runs), *_doubts_about(groups), *_without_a_config(runs)]
    if queue.is_silent:
        notes.append("SLURM did not answer in time, so a queued run may show as stopped or failed.")
    return {
        "version": VERSION,
        "runs": [{"folder": r.folder, **r.summary, "config": _config(r, keys)} for r in runs],
        "groups": [_group(each, of_the_experiment) for each in groups],
        "notes": notes,
    }


def _read(folder: Path) -> _Run:
    try:
        return _Run(str(folder), RunFiles.read(folder))
    except Exception as error:  # another program's files may hold anything
        return _Run(str(folder), summary=_unreadable(folder, error))


def _summarise(run: _Run, files: RunFiles, queue: Queue) -> None:
    try:
        run.summary, run.values = summarise(files, queue), _own_values(files.config)
    except Exception as error:
        run.files, run.summary = None, _unreadable(files.folder, error)


def _unreadable(folder: Path, error: Exception) -> dict[str, Any]:
    why = str(error) if isinstance(error, D2DistError) else f"{folder} is damaged: {error!r}."
    return {"version": VERSION, "state": "unreadable", "error": why, "scores": {}}


# The configs.


def _own_values(config: Values) -> Values:
    """A run's config without its folder, in which any two runs differ."""
    config = {key: comparable(key, value) for key, value in config.items()}
    for key in config.keys() & _FOLDERS:
        folder = re.compile(rf"^{re.escape(str(config.pop(key)).rstrip('/'))}(?=/|$)")
        config |= {k: folder.sub(f"${{{key}}}", v) for k, v in config.items() if isinstance(v, str)}
    return config


def _keep_one_seed(runs: list[_Run]) -> None:
    """Drop the keys that only pass the seed on, and show a seed that came from the environment."""

    def source(value: Any) -> Any:
        return value.get("object") if isinstance(value, dict) else value

    for key in {key for each in runs for key in each.values if "seed" in key} - {*_SEEDS}:
        holders = [each for each in runs if key in each.values]
        if all(source(each.values[key]) == source(each.seed) for each in holders):
            for each in holders:
                del each.values[key]
    for each in runs:
        for used in (a["seed"] for a in each.summary["attempts"] if a["seed"] is not None):
            each.values |= dict.fromkeys(each.values.keys() & _SEEDS, used)


def _differing_keys(runs: list[_Run]) -> list[str]:
    def differs(key: str) -> bool:
        first = _value(runs[0], key)
        return any(v != first and _text(v) != _text(first) for v in (_value(r, key) for r in runs))

    return list(filter(differs, dict.fromkeys(key for each in runs for key in each.values)))


def _decides_the_experiment(key: str) -> bool:
    """False for a seed, and for workers, periods and the like."""
    if key in _SEEDS or key.endswith("seed"):
        return False
    # Unlike a resume, this counts a path: two runs may have had different data or weights.
    change = Change(key, None, None)
    return change.may_affect_training or change.affects_scores or key.endswith(".patience")


def _config(run: _Run, keys: Iterable[str]) -> Values:
    return {key: run.values[key] for key in keys if key in run.values}


def _value(run: _Run, key: str) -> Any:
    return run.values.get(key, UNSET)


def _text(value: Any) -> str:
    return json.dumps(value)


# The groups.


def _group(runs: list[_Run], keys: list[str]) -> dict[str, Any]:
    final = defaultdict(list)
    for name, score in (pair for each in runs for pair in each.final_scores.items()):
        final[name].append(score)
    return {
        "folders": [each.folder for each in runs],
        "config": _config(runs[0], keys),
        "scores": {name: _statistics(values) for name, values in final.items()},
    }


def _statistics(values: list[float]) -> dict[str, Any]:
    sd = statistics.stdev(values) if values[1:] else None
    return {"mean": statistics.fmean(values), "sd": sd, "n": len(values)}


# The notes.


def _unlike_conditions(runs: list[_Run]) -> list[str]:
    """Where the runs differ in what no config shows."""
    notes = []
    for name, fact in [("number of ranks", "ranks"), ("micro-batch size", "micro_batch_size")]:
        found = _by(runs, methodcaller("in_turn", fact))
        found.pop("", None)
        if len(found) > 1:
            notes.append(f"The runs differ in their {name}: {_who_has(found)}.")
    records = [(each, each.files.record) for each in runs if each.files]
    digests: dict[str, set[str]] = defaultdict(set)
    for name, source in (pair for _, record in records for pair in record.sources.items()):
        digests[name].add(source["digest"])
    if files := sorted(name for name in digests if len(digests[name]) > 1):
        versions = _by(
            (run for run, record in records if record.sources), lambda r: _code(r, files)
        )
        named = {_name_of_code(n, its): its for n, its in enumerate(versions.values(), 1)}
        notes.append(f"The runs differ in their code, in {first_few(files)}: {_who_has(named)}.")
    if edited := [run for run, record in records if record.code_changes]:
        notes.append(f"The code changed in the course of {_folders(edited)}.")
    return notes


def _code(run: _Run, files: list[str]) -> str:
    sources = run.files.record.sources if run.files else {}
    return _text([sources.get(name, {}).get("digest") for name in files])


def _name_of_code(number: int, runs: list[_Run]) -> str:
    commit = runs[0].summary["commit"]
    return f"version {number}" + (f" (commit {commit[:8]})" if commit else "")


def _doubts_about(groups: list[list[_Run]]) -> list[str]:
    """What a group's mean would hide."""
    notes = []
    for group in groups:
        finished = [each for each in group if each.is_finished]
        seeds = Counter(_text(each.seed) for each in finished if each.seed not in (None, -1))
        if twins := [each for each in finished if seeds[_text(each.seed)] > 1]:
            notes.append(f"{_folders(twins)} repeat a config and seed. Each counts in the mean.")
        for name in headline_scores(n for each in finished for n in each.summary["scores"])[:1]:
            if lacking := [each for each in finished if name not in each.final_scores]:
                notes.append(
                    f"The mean leaves out {_folders(lacking)}, which ended with no {name}."
                )
    return notes


def _without_a_config(runs: list[_Run]) -> list[str]:
    unknown = _by((r for r in runs if r.files and not r.values), _why_unknown)
    return [f"{_folders(its)}: in no group, since {why}." for why, its in unknown.items()]


def _why_unknown(run: _Run) -> str:
    is_damaged = run.files and run.files.record.is_damaged
    return f"{RECORD} is damaged" if is_damaged else "no config is on record"


def _by(runs: Iterable[_Run], key: Callable[[_Run], str]) -> dict[str, list[_Run]]:
    found = defaultdict(list)
    for each in runs:
        found[key(each)].append(each)
    return found


def _who_has(found: dict[str, list[_Run]]) -> str:
    rarest_first = sorted(found.items(), key=lambda pair: len(pair[1]))
    return first_few([f"{value} in {_folders(runs)}" for value, runs in rarest_first], 6, "; ")


def _folders(runs: list[_Run]) -> str:
    return first_few([each.folder for each in runs], 3)
