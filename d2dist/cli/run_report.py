"""The text that `d2dist status` prints for one run."""

from datetime import datetime, timedelta
from typing import Any

from tabulate import tabulate

from d2dist.cluster.stragglers import describe_data_wait, describe_slow_ranks
from d2dist.errors import first_few, printable
from d2dist.reports.status import headline_scores, iteration_scored

_ACTIVITIES = {"data": "waiting for data"}


def report(run: dict[str, Any]) -> str:
    facts = [f"{progress(run)} steps"]
    if run["epoch"] is not None:
        facts.append(f"epoch {run['epoch']:.1f}")
    if run["seconds_left"] is not None:
        facts.append(f"{_duration(run['seconds_left'])} of training left")
    job = f" (job {run['job']})" if run["job"] else ""
    parts = [f"{run['state']}{job}: {', '.join(facts)}, {run['steps_lost']} steps lost"]
    if run["attempts"]:
        parts.append(tabulate([_row(*each) for each in enumerate(run["attempts"], 1)], "keys"))
    if total := sum(run["seconds"].values()):
        spent = (f"{_ACTIVITIES.get(k, k)} {v / total:.0%}" for k, v in run["seconds"].items())
        parts.append(f"time: {_duration(total)}, of which {', '.join(spent)}")
    parts.append("\n".join(_slowdowns(run)))
    parts.append("\n".join(f"warning: {printable(text)}" for text in run["warnings"]))
    if names := headline_scores(run["scores"]):
        rows = [_score_row(name, run) for name in names]
        columns = ["score", "latest", "at iteration", "best", "at iteration"]
        parts.append(tabulate(rows, columns, floatfmt=".4g", missingval="-", disable_numparse=[0]))
    parts.append(table_of_tests([run]))
    code = [f"code: commit {run['commit'][:12]}"] if run["commit"] else []
    for each in run["code_changes"]:
        code.append(f"code changed before iteration {each['step']}: {first_few(each['files'], 8)}")
    return "\n\n".join(filter(None, [*parts, "\n".join(code)]))


def table_of_tests(runs: list[dict[str, Any]]) -> str:
    """Each run on each test. Empty if that would only repeat the training's one test."""
    tests = [(run, test) for run in runs for test in run["tests"] if test["test_set"] != "val_loss"]
    if not any(test["checkpoint"] for _, test in tests) and len(tests) <= len(runs):
        return ""
    names = headline_scores(name for _, test in tests for name in test["scores"])
    rows = [
        {
            **({"folder": printable(run["folder"])} if "folder" in run else {}),
            "test set": printable(test["test_set"] or "-"),
            "test": (test["test"] or "-")[:8],
            "iteration": iteration_scored(test["iteration"], run),
            **{printable(name): test["scores"].get(name) for name in names},
        }
        for run, test in tests
    ]
    texts = list(range(len(rows[0]) - len(names) - 1))
    return tabulate(rows, "keys", floatfmt=".4g", missingval="-", disable_numparse=texts)


def progress(run: dict[str, Any]) -> str:
    return f"{run['steps']} of {run['max_iter']}" if run["max_iter"] else str(run["steps"])


def _slowdowns(run: dict[str, Any]) -> list[str]:
    slow = [describe_slow_ranks(run["slow_ranks"])] if run["slow_ranks"] else []
    return slow + ([describe_data_wait(run["data_wait"])] if run["data_wait"] else [])


def _score_row(name: str, run: dict[str, Any]) -> list[Any]:
    score = run["scores"][name]
    latest_at, best_at = (iteration_scored(score[key], run) for key in ("latest_at", "best_at"))
    return [printable(name), score["latest"], latest_at, score["best"], best_at]


def _row(number: int, attempt: dict[str, Any]) -> dict[str, Any]:
    started, reason = attempt["started"], attempt["reason"]
    first, last = attempt["start_step"], attempt["end_step"] - 1
    return {
        "attempt": number,
        "started": started and f"{datetime.fromtimestamp(started):%m/%d %H:%M:%S}",
        "nodes": ",".join(attempt["nodes"]),
        "iterations": f"{first}-{last}" if last >= first else "none",
        "lost": attempt["steps_lost"],
        "end": attempt["state"] + (f": {printable(reason[:100])}" if reason else ""),
    }


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
