"""The pictures of `plan --plot` and `status --plot`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from d2dist.errors import ConfigError
from d2dist.output_dir.metrics import Curves
from d2dist.reports.status import headline_scores

if TYPE_CHECKING:  # `status` must not import torch
    from d2dist.reports.forecast import Forecast, Schedule

_STEPS = 6
_MOST_RANKS = 16
_COLOURS = {
    "real pixels": "#2f6fb0",
    "padding": "#f0a030",
    "waiting for the slowest rank": "#d3d3d3",
}


def draw_steps(result: "Forecast", path: str) -> None:
    """Draw a few steps as a timeline for each rank, with padding and waiting shaded."""
    figure, shown = _figure(height=3.3), [each for each in (result.stock, result.chosen) if each]
    panels = figure.subplots(1, len(shown), sharex=True, sharey=True, squeeze=False)[0]
    for panel, schedule in zip(panels, shown, strict=True):
        _timeline(panel, schedule)
        name = "stock detectron2" if schedule is result.stock else f"d2dist, {schedule.name}"
        panel.set_title(f"{name}: useful share {schedule.share:.2f}")
    panels[0].set_ylabel("rank")
    panels[0].invert_yaxis()
    bars = panels[0].containers[:3]
    figure.legend(bars, _COLOURS, loc="outside lower center", ncols=3, frameon=False)
    _save(figure, path)


def draw_progress(run: dict[str, Any], curves: Curves, path: str) -> None:
    """Draw a run's loss and scores, with its attempts shaded."""
    figure = _figure(height=3.8)
    losses, scores = figure.subplots(1, 2, sharex=True)
    for name in dict.fromkeys(["total_loss", *headline_scores(run)]):
        if name in curves:
            panel, marker = losses if "loss" in name else scores, "o" * (name in run["scores"])
            panel.plot(*zip(*curves[name], strict=True), marker=marker, markersize=3, label=name)
    if first := next(iter(run["scores"]), None):
        best, panel = run["scores"][first], losses if "loss" in first else scores
        panel.plot(best["best_at"], best["best"], "k*", markersize=11, label=f"best {first}")
    for panel, title in [(losses, "loss"), (scores, "scores")]:
        for number, attempt in enumerate(run["attempts"], 1):
            start, end = attempt["start_step"], attempt["end_step"]
            panel.axvspan(start, end, color="0.5", alpha=0.07 + 0.1 * (number % 2), linewidth=0)
            if len(run["attempts"]) <= 8:
                where = {"transform": panel.get_xaxis_transform(), "ha": "center", "size": 8}
                panel.text((start + end) / 2, 1.01, f"attempt {number}", **where)
        panel.set(xlabel="iteration", ylabel=title, xlim=(0, 1.02 * max(1, run["steps"])))
        panel.spines[["top", "right"]].set_visible(False)
        if panel.lines:
            panel.legend(frameon=False, ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.16))
    _save(figure, path)


def _figure(height: float) -> Any:
    from matplotlib.figure import Figure  # slow to import, and seldom needed

    return Figure(figsize=(11, height), dpi=110, layout="constrained")


def _save(figure: Any, path: str) -> None:
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write --plot {path}: {error}") from None


def _typical(schedule: "Schedule") -> np.ndarray:
    """Steps at even quantiles of size, in their own order, so that both sides do equal work."""
    by_size = np.argsort(schedule.real.sum(axis=(1, 2)))
    return np.sort(by_size[((np.arange(_STEPS) + 0.5) / _STEPS * len(by_size)).astype(int)])


def _timeline(panel: Any, schedule: "Schedule") -> None:
    start, ranks = 0.0, np.arange(min(schedule.real.shape[1], _MOST_RANKS))
    for step in _typical(schedule):
        real, padded = schedule.real[step] / 1e6, schedule.padded[step] / 1e6
        ends = start + padded.cumsum(axis=1)
        start, rows = ends.max(), ranks.repeat(real.shape[1])
        bars = [
            (rows, real[ranks], (ends - padded)[ranks]),
            (rows, (padded - real)[ranks], (ends - padded + real)[ranks]),
            (ranks, start - ends[ranks, -1], ends[ranks, -1]),
        ]
        for (row, width, left), colour in zip(bars, _COLOURS.values(), strict=True):
            panel.barh(row, width.ravel(), 0.8, left.ravel(), color=colour)
        panel.vlines(ends[ranks].ravel(), rows - 0.4, rows + 0.4, color="white", linewidth=0.5)
        panel.axvline(start, color="black", linewidth=0.8)
    panel.set_xlabel(f"time for {_STEPS} steps, in megapixels a rank")
    panel.set_yticks(ranks)
    panel.spines[["top", "right"]].set_visible(False)
