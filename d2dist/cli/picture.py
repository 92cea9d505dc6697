"""Draws a few steps as a timeline for each rank, with padding and waiting shaded."""

from typing import Any

import numpy as np

from d2dist.batching.cost import Padding, real_pixels, useful_share
from d2dist.cli.forecast import Forecast
from d2dist.errors import ConfigError

_STEPS = 6
_MOST_RANKS = 16
_COLOURS = {
    "real pixels": "#2f6fb0",
    "padding": "#f0a030",
    "waiting for the slowest rank": "#d3d3d3",
}


def draw(result: Forecast, path: str) -> None:
    from matplotlib.figure import Figure  # slow to import, and seldom needed

    figure = Figure(figsize=(11, 3.3), dpi=110, layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    loaders = [("stock detectron2", result.stock), ("d2dist", result.planned)]
    for panel, (name, shapes) in zip(panels, loaders, strict=True):
        _timeline(panel, _typical(shapes), result.padding)
        panel.set_title(f"{name}: useful share {useful_share(shapes, result.padding):.2f}")
    panels[0].set_ylabel("rank")
    panels[0].invert_yaxis()
    bars = panels[0].containers[:3]
    figure.legend(bars, _COLOURS, loc="outside lower center", ncols=3, frameon=False)
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write --plot {path}: {error}") from None


def _typical(shapes: np.ndarray) -> np.ndarray:
    """Steps at even quantiles of size, in their own order, so that both sides do equal work."""
    by_size = np.argsort(real_pixels(shapes).sum(axis=1))
    return shapes[np.sort(by_size[((np.arange(_STEPS) + 0.5) / _STEPS * len(shapes)).astype(int)])]


def _timeline(panel: Any, steps: np.ndarray, padding: Padding) -> None:
    start = 0.0
    for step in steps:
        real, padded = real_pixels(step) / 1e6, padding.pixels(step) / 1e6
        slowest, left = padded.max(), np.full(len(step), start)
        widths = real, padded - real, slowest - padded
        for width, colour in zip(widths, _COLOURS.values(), strict=True):
            shown = slice(_MOST_RANKS)
            panel.barh(np.arange(len(step))[shown], width[shown], 0.8, left[shown], color=colour)
            left = left + width
        start += slowest
        panel.axvline(start, color="black", linewidth=0.8)
    panel.set_xlabel(f"time for {len(steps)} steps, in megapixels a rank")
    panel.set_yticks(range(min(steps.shape[1], _MOST_RANKS)))
    panel.spines[["top", "right"]].set_visible(False)
