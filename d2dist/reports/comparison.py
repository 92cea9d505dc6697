"""Several runs side by side: where their configs differ, and the means over their seeds."""

import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import methodcaller
from pathlib import Path
from typing import Any

from d2dist.cluster.stragglers import describe_data_wait, describe_slow_ranks
from d2dist.config.changes import Values
from d2dist.config.secrets import displayable
from d2dist.errors import D2DistError, first_few
from d2dist.output_dir.record import NAME as RECORD
from d2dist.reports.differing_keys import (
    are_one_experiment,
    decides_the_experiment,
    differing_keys,
    seed_in,
    values_to_compare,
)
from d2dist.reports.queue import Queue
from d2dist.reports.status import VERSION, RunFiles, headline_scores, summarise


@dataclass
class _Run:
    folder: str
    files: RunFiles | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    values: Values = field(default_factory=dict)  # empty if its config is not on record
    code: dict[str, str] = field(default_factory=dict)  # each source file's digest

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

    @property
    def test(self) -> str:
        """The ids of the tests of the training's last evaluation. Empty if they are not known."""
        own = [s for s in (self.files.evaluations if self.files else ()) if not s.checkpoint]
        return " ".join(test["id"] for scored in own[-1:] for test in scored.tests.values())

    def latest(self, name: str) -> Any:
        """A field's value in the last attempt that has it."""
        return next((a[name] for a in self.summary["attempts"][::-1] if a[name] is not None), None)

    def config(self, keys: Iterable[str]) -> Values:
        return {key: displayable(key, self.values[key]) for key in keys if key in self.values}

    def in_turn(self, name: str) -> str:
        """A field's values in the attempts that trained, such as "8 then 4"."""
        trained = [a for a in self.summary.get("attempts", ()) if a["end_step"] > a["start_step"]]
        return " then ".join(dict.fromkeys(str(each[name]) for each in trained if each[name]))


def compare(folders: Sequence[Path]) -> dict[str, Any]:
    """What `d2dist status --json` prints for several folders. docs/sweep.md describes it."""
    distinct = {os.path.realpath(each): each for each in reversed(folders)}.values()
    runs = [_read(each) for each in dict.fromkeys(folders) if each in distinct]
    queue = Queue(each.files.unfinished_job for each in runs if each.files)
    for each in runs:
        if each.files:
            _summarise(each, each.files, queue)
    known = [each for each in runs if each.values]
    configs = [each.values for each in known]
    keys = differing_keys(configs)
    of_the_experiment = [key for key in keys if decides_the_experiment(key, configs)]
    by_data = [_by_data(each) for each in _by_experiment(known, of_the_experiment)]
    groups = [group for each in by_data for group in each]
    notes = [*_unlike_conditions(runs), *_doubts_about(groups), *_without_a_config(runs)]
    for first, *others in (each for each in by_data if each[1:]):
        apart = f"{_folders(first)} and {_folders(others[0])}"
        notes.append(
            f"{apart} have one config but other training data or tests, so they are apart."
        )
    if queue.is_silent:
        notes.append("SLURM did not answer in time, so a queued run may show as stopped or failed.")
    return {
        "version": VERSION,
        "runs": [{"folder": r.folder, **r.summary, "config": r.config(keys)} for r in runs],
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
        run.summary = summary = summarise(files, queue)
        run.values = values_to_compare(files.record.latest, files.attempts, run.latest("seed"))
        run.code = {name: str(each["digest"]) for name, each in files.record.latest.sources.items()}
        # Whatever cannot be shown must spoil this row alone.
        describe_slow_ranks(summary["slow_ranks"])
        if summary["data_wait"]:
            describe_data_wait(summary["data_wait"])
    except Exception as error:
        run.files, run.values, run.code = None, {}, {}
        run.summary = _unreadable(files.folder, error)


def _unreadable(folder: Path, error: Exception) -> dict[str, Any]:
    why = str(error) if isinstance(error, D2DistError) else f"{folder} is damaged: {error!r}."
    return {"version": VERSION, "state": "unreadable", "error": why, "scores": {}, "tests": []}


# The groups.


def _by_experiment(runs: list[_Run], keys: list[str]) -> list[list[_Run]]:
    groups: list[list[_Run]] = []
    for run in runs:
        alike = (group for group in groups if are_one_experiment(group[0].values, run.values, keys))
        if group := next(alike, None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def _by_data(runs: list[_Run]) -> list[list[_Run]]:
    """One config can give two datasets, since a registered name says nothing of its contents."""
    groups = [runs]
    for key in (lambda run: str(run.latest("data") or ""), lambda run: run.test):
        parts = [(group, _by(group, key)) for group in groups]
        groups = [
            g for all_, by in parts for g in (by.values() if len(by.keys() - {""}) > 1 else [all_])
        ]
    return groups


def _group(runs: list[_Run], keys: list[str]) -> dict[str, Any]:
    final = defaultdict(list)
    for name, score in (pair for each in runs for pair in each.final_scores.items()):
        final[name].append(score)
    return {
        "folders": [each.folder for each in runs],
        "config": runs[0].config(keys),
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
    digests: dict[str, set[str]] = defaultdict(set)
    for name, digest in (pair for each in runs for pair in each.code.items()):
        digests[name].add(digest)
    if files := sorted(name for name in digests if len(digests[name]) > 1):
        versions = _by((r for r in runs if r.code), lambda run: str(list(map(run.code.get, files))))
        named = {_name_of_code(n, its): its for n, its in enumerate(versions.values(), 1)}
        notes.append(f"The runs differ in their code, in {first_few(files)}: {_who_has(named)}.")
    if edited := [each for each in runs if each.summary.get("code_changes")]:
        notes.append(f"The code changed in the course of {_folders(edited)}.")
    return notes


def _name_of_code(number: int, runs: list[_Run]) -> str:
    commit = runs[0].summary["commit"]
    return f"version {number}" + (f" (commit {commit[:8]})" if commit else "")


def _doubts_about(groups: list[list[_Run]]) -> list[str]:
    """What a group's mean would hide."""
    notes = []
    for group in groups:
        finished = [each for each in group if each.is_finished]
        seeded = [each for each in finished if seed_in(each.values) not in (None, -1)]
        by_seed = _by(seeded, lambda run: str(seed_in(run.values))).values()
        if twins := [each for same in by_seed if same[1:] for each in same]:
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
