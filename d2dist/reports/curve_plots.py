"""The pictures of `status --plot`."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from d2dist.errors import printable
from d2dist.output_dir.metrics import Curves, read_curves
from d2dist.reports.figures import figure_saved_to
from d2dist.reports.status import headline_scores, iteration_scored

_LOSS = "total_loss"
_POINTS = 250  # of a long run's loss, which is about what a panel can show
_MOST_NAMED_ATTEMPTS = 8
_COLOURS, _STYLES = 10, ("-", "--", "-.", ":")
_LEGEND_ROW = 0.22  # inches


def draw_progress(run: dict[str, Any], folder: Path, path: str) -> None:
    """Draw a run's loss and scores, with its attempts shaded."""
    curves = _curves_of(folder, run)
    with figure_saved_to(path, height=3.8) as figure:
        losses, scores = figure.subplots(1, 2, sharex=True)
        for name in filter(curves.get, dict.fromkeys([_LOSS, *headline_scores(run["scores"])])):
            style = {"marker": "o" * (name in run["scores"]), "markersize": 3, "label": name}
            (losses if "loss" in name else scores).plot(*np.transpose(curves[name]), **style)
        for name, score in list(run["scores"].items())[:1]:
            if score["best"] is None:
                continue
            point = iteration_scored(score["best_at"], run), score["best"]
            panel = losses if "loss" in name else scores
            panel.plot(*point, "k*", markersize=11, label=f"best {name}")
        for panel, title in [(losses, "loss"), (scores, "scores")]:
            _shade_attempts(panel, run["attempts"])
            panel.set(xlabel="iteration", ylabel=title, xlim=(0, 1.02 * max(1, run["steps"])))
            if panel.lines:
                where = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16)}
                labels = [printable(each.get_label()) for each in panel.lines]
                panel.legend(panel.lines, labels, frameon=False, ncols=3, **where)


def draw_groups(
    groups: list[tuple[str, list[dict[str, Any]]]], metric: str | None, path: str
) -> None:
    """Draw the loss and `metric` of each named group of runs, in one colour.

    Each run is a faint line, and the mean of a group's finished runs is a bold one.
    """
    columns = max(1, min(4, 120 // max((len(name) + 8 for name, _ in groups), default=1)))
    names, handles = [_LOSS, *filter(None, [metric])], []
    with figure_saved_to(path, 3.6 + _LEGEND_ROW * math.ceil(len(groups) / columns)) as figure:
        panels = figure.subplots(1, len(names), sharex=True, squeeze=False)[0]
        for number, (_, runs) in enumerate(groups):
            style = _STYLES[number // _COLOURS % len(_STYLES)]
            line: Any = {"color": f"C{number % _COLOURS}", "linestyle": style, "markersize": 3}
            curves = [_curves_of(Path(each["folder"]), each) for each in runs]
            finished = [c for c, r in zip(curves, runs, strict=True) if r["state"] == "finished"]
            for panel, name in zip(panels, names, strict=True):
                marker = "o" * (name == metric)
                for each in filter(None, (each.get(name) for each in curves)):
                    faint = {"alpha": 0.3 if finished else 0.7, "linewidth": 0.8, "marker": marker}
                    panel.plot(*np.transpose(each), **faint, **line)
                mean = _mean([each[name] for each in finished if each.get(name)])
                bold = panel.plot(*mean, marker=marker, lw=2, **line)
                panel.set(xlabel="iteration", ylabel=printable(name))
            handles += bold
        labels = [name for name, _ in groups]
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)


def _curves_of(folder: Path, run: dict[str, Any]) -> Curves:
    curves = read_curves(folder, run["scores"].__contains__, _POINTS)
    for name in headline_scores(run["scores"]):
        curves[name] = [
            (iteration_scored(at, run) or 0, value) for at, value in curves.get(name, ())
        ]
    return curves


def _mean(curves: list[list[tuple[int, float]]]) -> tuple[Any, Any]:
    """The mean at the first curve's iterations, as far as all of the curves reach."""
    if not curves:
        return [], []
    first, last = max(each[0][0] for each in curves), min(each[-1][0] for each in curves)
    shared = [at for at, _ in curves[0] if first <= at <= last]
    return shared, np.mean([np.interp(shared, *np.transpose(each)) for each in curves], axis=0)


def _shade_attempts(panel: Any, attempts: list[dict[str, Any]]) -> None:
    for number, attempt in enumerate(attempts, 1):
        start, end = attempt["start_step"], attempt["end_step"]
        panel.axvspan(start, end, color="0.5", alpha=0.07 + 0.1 * (number % 2), linewidth=0)
        if len(attempts) <= _MOST_NAMED_ATTEMPTS:
            where = {"transform": panel.get_xaxis_transform(), "ha": "center", "size": 8}
            panel.text((start + end) / 2, 1.01, f"attempt {number}", **where)
