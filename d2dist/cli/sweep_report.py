"""The text that `d2dist status` prints for several runs."""

import csv
import io
import json
import statistics
import textwrap
from collections import Counter, defaultdict
from typing import Any

from tabulate import tabulate

from d2dist.cli.run_report import progress, table_of_tests
from d2dist.cluster.stragglers import describe_data_wait, describe_slow_ranks
from d2dist.config.changes import shown
from d2dist.errors import first_few, printable
from d2dist.reports.status import headline_scores, iteration_scored

Row = dict[str, Any]

_MOST_KEYS, _MOST_MEANS, _LONGEST_VALUE = 6, 2, 40


def report(sweep: dict[str, Any]) -> str:
    runs, groups = sweep["runs"], sweep["groups"]
    keys = _keys_to_show(sweep)
    columns, metric = keys[:_MOST_KEYS], main_metric(runs)
    parts = [_table_of_runs(runs, columns, metric)]
    if any(each["folders"][1:] for each in groups):
        of_groups = [key for key in columns if any(key in each["config"] for each in groups)]
        parts.append(_table_of_groups(groups, of_groups, metric))
    parts.append(table_of_tests(runs))
    notes = [each["error"] for each in runs if "error" in each] + sweep["notes"]
    if more := keys[_MOST_KEYS:]:
        notes.append(f"The runs also differ in {first_few(more)}. --json has their values.")
    notes += _slowdowns(runs)
    whole_words: Any = {"break_long_words": False, "break_on_hyphens": False}
    lines = (textwrap.fill(printable(n), 100, subsequent_indent="  ", **whole_words) for n in notes)
    return "\n\n".join(filter(None, [*parts, "\n".join(lines)]))


def as_csv(sweep: dict[str, Any]) -> str:
    """A row for each run and test. A run with no score in scores.jsonl has its latest ones."""
    rows = []
    for run in sweep["runs"]:
        latest = {name: score["latest"] for name, score in run["scores"].items()}
        config = {key: _in_full(key, value) for key, value in run["config"].items()}
        for test in run["tests"] or [
            {"test_set": "", "test": None, "iteration": None, "scores": latest}
        ]:
            iteration = test["iteration"] and iteration_scored(test["iteration"], run)
            facts = {"folder": run["folder"], "test_set": test["test_set"], "test": test["test"]}
            rows.append(
                (facts | {"state": run["state"], "iteration": iteration}, config, test["scores"])
            )
    columns = dict.fromkeys(
        key for parts in zip(*rows, strict=True) for part in parts for key in part
    )
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(_no_formula, columns))
    for facts, config, scores in rows:
        writer.writerow(_no_formula((scores | config | facts).get(column)) for column in columns)
    return text.getvalue().removesuffix("\n")


def _no_formula(cell: Any) -> Any:
    """A spreadsheet would run a text that starts as a formula does."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)


def main_metric(runs: list[Row]) -> str | None:
    """The score that most finished runs put first. A younger run may have only a hook's scalar."""
    finished = [each for each in runs if each["state"] == "finished" and each["scores"]]
    firsts = Counter(name for each in finished or runs for name in list(each["scores"])[:1])
    return max(firsts, key=firsts.__getitem__, default=None)


def named_groups(sweep: dict[str, Any]) -> list[tuple[str, list[Row]]]:
    """Each group's runs, under a name for a legend. A run that is in no group stands alone."""
    runs = {each["folder"]: each for each in sweep["runs"] if "error" not in each}
    keys, named = _keys_to_show(sweep), []
    for group in sweep["groups"]:
        own = [f"{key}={_cell(group['config'], key)}" for key in keys if key in group["config"]]
        name = first_few(own, 3) if own else first_few(group["folders"], 3)
        named.append((printable(name), [runs.pop(each) for each in group["folders"]]))
    return named + [(printable(folder), [run]) for folder, run in runs.items()]


def _slowdowns(runs: list[Row]) -> list[str]:
    """Runs that wait for data share a note, if they get the same advice."""
    notes, waiting = [], defaultdict(list)
    for run in runs:
        if run.get("slow_ranks"):
            notes.append(f"{run['folder']}: {describe_slow_ranks(run['slow_ranks'])}")
        if run.get("data_wait"):
            waiting[run["data_wait"]["advice"]].append(run)
    for advice, own in waiting.items():
        wait = {"share": statistics.median(r["data_wait"]["share"] for r in own), "advice": advice}
        notes.append(f"{first_few([r['folder'] for r in own], 2)}: {describe_data_wait(wait)}")
    return notes


def _keys_to_show(sweep: dict[str, Any]) -> list[str]:
    """The keys that differ, first those that tell groups apart, and those that all runs have."""
    configs = [each["config"] for each in sweep["runs"]]
    counts = Counter(key for each in configs for key in each)
    of_groups = {key for each in sweep["groups"] for key in each["config"]}
    keys = sorted(counts, key=lambda key: (key not in of_groups, -counts[key]))
    if len(keys) <= _MOST_KEYS:
        return keys
    # One setting may reach many keys, through interpolations. Those after the first can wait.
    columns = {key: json.dumps([each.get(key) for each in configs]) for key in keys}
    first = {column: key for key, column in reversed(columns.items())}
    return sorted(keys, key=lambda key: first[columns[key]] != key)


def _table_of_runs(runs: list[Row], keys: list[str], metric: str | None) -> str:
    rows = []
    for run in runs:
        score = run["scores"].get(metric, {})
        scores = [_number(score.get(which)) for which in ("latest", "best")] if metric else []
        done = ["-", "-"] if "error" in run else [progress(run), len(run["attempts"])]
        rows.append(
            [run["folder"], run["state"], *done, *(_cell(run["config"], k) for k in keys), *scores]
        )
    scored = [f"latest {metric}", "best"] if metric else []
    return _table(["folder", "state", "steps", "attempts", *keys, *scored], rows)


def _table_of_groups(groups: list[Row], keys: list[str], metric: str | None) -> str:
    found = [name for each in groups for name in each["scores"]]
    names = headline_scores([metric, *found] if metric else found)[:_MOST_MEANS]
    rows = []
    for group in groups:
        means = [_mean(group["scores"].get(name)) for name in names]
        own = [_cell(group["config"], key) for key in keys]
        rows.append([*own, len(group["folders"]), *means])
    return _table([*keys, "runs", *(f"{name}: mean ± sd (n)" for name in names)], rows)


def _table(columns: list[str], rows: list[list[Any]]) -> str:
    cells = [[printable(each) for each in row] for row in [columns, *rows]]
    return tabulate(cells[1:], cells[0], disable_numparse=True)


def _in_full(key: str, value: Any) -> Any:
    if not isinstance(value, dict):
        return json.dumps(value) if isinstance(value, list | bool) else value
    digest = value.get("digest") or value.get("source")
    return shown(key, value) + (f" #{digest[:8]}" if digest else "")


def _cell(config: dict[str, Any], key: str) -> str:
    value = _in_full(key, config.get(key, "-"))
    text, half = value if isinstance(value, str) else json.dumps(value), _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[: half - 3]}...{text[-half:]}"


def _mean(score: dict[str, Any] | None) -> str:
    if score is None:
        return "- (0)"
    mean, sd = _number(score["mean"]), score["sd"]
    style = ".2g" if "e" in mean else f".{len(mean.partition('.')[2])}f"  # the mean's decimals
    return f"{mean}{'' if sd is None else f' ± {sd:{style}}'} ({score['n']})"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:#.4g}"
