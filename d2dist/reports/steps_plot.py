"""The picture of `plan --plot`."""

from typing import Any

import numpy as np

from d2dist.reports.figures import figure_saved_to
from d2dist.reports.forecast import Forecast, Schedule

_STEPS = 6
_MOST_RANKS = 16
_COLOURS = {
    "real pixels": "#2f6fb0",
    "padding": "#f0a030",
    "waiting for the slowest rank": "#d3d3d3",
}


def draw_steps(result: Forecast, path: str) -> None:
    """Draw a few steps as a timeline for each rank, with padding and waiting shaded."""
    shown = [each for each in (result.stock, result.chosen) if each]
    with figure_saved_to(path, height=3.3) as figure:
        panels = figure.subplots(1, len(shown), sharex=True, sharey=True, squeeze=False)[0]
        for panel, schedule in zip(panels, shown, strict=True):
            _timeline(panel, schedule)
            name = "stock detectron2" if schedule is result.stock else f"d2dist, {schedule.name}"
            panel.set_title(f"{name}: useful share {schedule.share:.2f}")
        panels[0].set_ylabel("rank")
        panels[0].invert_yaxis()
        bars = panels[0].containers[:3]
        figure.legend(bars, _COLOURS, loc="outside lower center", ncols=3, frameon=False)


def _typical(schedule: Schedule) -> np.ndarray:
    """Steps at even quantiles of size, in their own order, so that both sides do equal work."""
    by_size = np.argsort(schedule.real.sum(axis=(1, 2)))
    return np.sort(by_size[((np.arange(_STEPS) + 0.5) / _STEPS * len(by_size)).astype(int)])


def _timeline(panel: Any, schedule: Schedule) -> None:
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
