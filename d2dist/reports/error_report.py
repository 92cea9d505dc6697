"""`d2dist eval --report`: one static page, with its pictures beside it."""

import contextlib
import html
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.data.detection_utils import read_image

from d2dist import d2compat
from d2dist.errors import ConfigError, printable
from d2dist.loader.catalog import collector_paused
from d2dist.output_dir.filesystem import write_atomically
from d2dist.reports.error_analysis import IOU, Analysis
from d2dist.reports.figures import figure_saved_to

_WORST_IMAGES, _MOST_CURVES, _MOST_CONFUSED = 6, 10, 20
_TASK_NAMES = {"bbox": "boxes", "segm": "masks"}
_RIGHT, _WRONG = "#00b8ff", "#ff3d00"
_TIDE = {
    "Cls": "wrong class",
    "Loc": "badly placed",
    "Both": "both",
    "Dupe": "duplicate",
    "Bkg": "background",
    "Miss": "missed",
}
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>d2dist report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em; }
h2 { margin-top: 2em; border-bottom: 1px solid #bbb; overflow-wrap: anywhere; }
img { max-width: 100%; display: block; margin-bottom: 1em; }
td + td { white-space: nowrap; }
div { max-height: 32em; overflow: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th { position: sticky; top: 0; background: white; }
th, td { padding: 0.2em 0.8em; text-align: right; border-bottom: 1px solid #ddd; }
th:first-child, td:first-child { text-align: left; }
</style>
<h1>d2dist report</h1>
"""


@collector_paused()  # which would walk each detection's dict many times
def write(folder: Path, places: Mapping[str, Path]) -> Path:
    """Write the page for the checkpoints whose matches `places` holds by their names."""
    found = [(printable(name), a) for name, place in places.items() for a in Analysis.all_in(place)]
    if not found:
        raise ConfigError(
            "--report needs detections on a labelled set, from d2dist's COCO or LVIS evaluator. "
            "For other labels, give a COCO file with --data."
        )
    d2compat.silence_iopath()
    files = (folder / f"figure_{number}.png" for number in itertools.count(1))
    parts = [_HEAD, *_summary(found), *_differences(found)]
    for name, analysis in found:
        parts += _section(name, analysis, files)
    write_atomically(page := folder / "index.html", "\n".join(parts).encode())
    return page


def _summary(found: list[tuple[str, Analysis]]) -> Iterator[str]:
    rows = [[name, _subject(a), a.ap(), a.ap(at_50=True), *_f1_cells(a)] for name, a in found]
    yield _table(["checkpoint", "test", "AP", "AP50", "best F1", "at score"], rows)
    yield _tag("p", f"F1 counts a detection as right from an overlap of {IOU} on.")


def _differences(found: list[tuple[str, Analysis]]) -> Iterator[str]:
    """Each checkpoint against the first one that had the same images and labels."""
    for number, (name, analysis) in enumerate(found):
        earlier = [(n, a) for n, a in found[:number] if n != name and a.task == analysis.task]
        alike = [(n, a) for n, a in earlier if a.has_the_labels_of(analysis)]
        for first_name, baseline in alike[:1]:
            compared = analysis.difference_from(baseline)
            rows = []
            for key in ("AP", "AP50", "AP75"):
                a, b, delta = (100 * compared[k][key] for k in ("metrics_a", "metrics_b", "deltas"))
                low, high = (100 * compared["ci"][key][end] for end in ("lower", "upper"))
                verdict = "better" if low > 0 else "worse" if high < 0 else "within the noise"
                rows.append([key, a, b, f"{delta:+.1f}", f"{low:+.1f} to {high:+.1f}", verdict])
            yield _tag("h2", f"Difference: {name} against {first_name}, {_subject(analysis)}")
            yield _table(["", first_name, name, "difference", "95% interval", "verdict"], rows)
            yield _tag(
                "p",
                f"The interval is from {compared['n_bootstrap']} bootstrap samples of the "
                f"{compared['num_images']} images. It leaves out the noise between seeds.",
            )
        if earlier and not alike:
            yield _tag("p", f"{name} is not compared on {_subject(analysis)}: its labels differ.")


def _section(name: str, analysis: Analysis, files: Iterator[Path]) -> Iterator[str]:
    classes = [n for n in range(1, len(analysis.names) + 1) if analysis.objects(n)]
    classes.sort(key=analysis.ap)
    yield _tag("h2", f"{name}, {_subject(analysis)}")
    yield _tag("h3", "AP of each class, the weakest first")
    rows = [
        [
            analysis.names[n - 1],
            analysis.objects(n),
            analysis.ap(n),
            analysis.ap(n, at_50=True),
            *_f1_cells(analysis, n),
        ]
        for n in classes
    ]
    yield _table(["class", "objects", "AP", "AP50", "best F1", "at score"], rows)

    yield _tag("h3", "Precision and recall")
    with figure_saved_to(file := next(files), 4.5) as figure:
        _draw_curves(figure.subplots(1, 2), analysis, classes[:_MOST_CURVES])
    yield _picture(file, "Precision-recall curves, by overlap and of the weakest classes")

    yield _tag("h3", "TIDE errors")
    with figure_saved_to(file := next(files), 2.6) as figure:
        _draw_tide(figure.subplots(), analysis)
    yield _picture(file, "The AP50 that mending each kind of error would gain")

    yield _tag("h3", f"Confusion matrix, from a score of {analysis.threshold:.3f} on")
    with figure_saved_to(
        file := next(files), 3.5 + 0.25 * min(len(classes), _MOST_CONFUSED)
    ) as figure:
        _draw_confusion(figure.subplots(), analysis)
    yield _picture(file, "The labelled classes against the detected ones")

    yield _tag("h3", "Worst images")
    worst = analysis.worst_images(_WORST_IMAGES)
    yield _tag(
        "p", "Red marks a missed label or a false detection." if worst else "None has an error."
    )
    for image in worst:
        with figure_saved_to(file := next(files), 4) as figure:
            _draw_image(figure, analysis, image)
        yield _picture(file, f"The labels and the detections of {analysis.paths[image - 1]}")


def _draw_curves(panels: Sequence[Any], analysis: Analysis, classes: list[int]) -> None:
    by_overlap = [
        (f"overlap {iou}", analysis.curve(n)) for n, iou in [(0, 0.5), (5, 0.75), (8, 0.9)]
    ]
    by_class = [(analysis.names[n - 1], analysis.curve(0, n)) for n in classes]
    titles = "all classes", f"the weakest classes, at overlap {IOU}"
    for panel, curves, title in zip(panels, (by_overlap, by_class), titles, strict=True):
        lines = [panel.plot(*curve)[0] for _, curve in curves]
        panel.legend(lines, [label for label, _ in curves], frameon=False, fontsize=9)
        panel.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02), title=title)


def _draw_tide(panel: Any, analysis: Analysis) -> None:
    errors = analysis.matches.tide_errors(IOU)
    labels = [f"{words} ({errors['counts'][kind]})" for kind, words in _TIDE.items()]
    gains = [100 * errors["delta_ap"][kind] for kind in _TIDE]
    panel.bar_label(panel.barh(labels, gains), fmt="%.1f", padding=3)
    panel.set(xlabel="AP50 to gain by mending these errors", xlim=(0, 1.1 * max(1, *gains)))
    panel.invert_yaxis()


def _draw_confusion(panel: Any, analysis: Analysis) -> None:
    names, counts = analysis.confusion(_MOST_CONFUSED)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    panel.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*counts.nonzero(), strict=True):
        ink = "white" if shares[row, column] > 0.5 else "black"
        panel.text(column, row, counts[row, column], ha="center", va="center", color=ink, size=8)
    panel.set_xticks(range(len(counts)), [*names, "(missed)"], rotation=45, ha="right")
    panel.set_yticks(range(len(counts)), [*names, "(background)"])
    panel.set(xlabel="detected as", ylabel="labelled as")


def _draw_image(figure: Any, analysis: Analysis, image: int) -> None:
    from matplotlib.patches import Rectangle

    path, (size,) = analysis.paths[image - 1], analysis.matches.coco_gt.load_imgs([image])
    figure.suptitle(printable(Path(path or "").name))
    titles = "labels", "detections"
    for panel, title, boxes in zip(
        figure.subplots(1, 2), titles, analysis.judged(image), strict=True
    ):
        with contextlib.suppress(OSError, TypeError):  # a mapper of the user's own may read it
            panel.imshow(read_image(path, "RGB"))
        panel.set(
            title=title, xticks=[], yticks=[], xlim=(0, size["width"]), ylim=(size["height"], 0)
        )
        for one, has_a_match in boxes:
            colour = _RIGHT if has_a_match else _WRONG
            x, y, width, height = one["bbox"]
            score = f" {one['score']:.2f}" if title == "detections" else ""
            label = analysis.names[one["category_id"] - 1] + score
            panel.add_patch(Rectangle((x, y), width, height, fill=False, color=colour, lw=1.5))
            backing = {"color": colour, "pad": 1}
            panel.text(x, y, label, size=7, va="top", color="white", bbox=backing, clip_on=True)


def _subject(analysis: Analysis) -> str:
    return f"{_TASK_NAMES[analysis.task]} on {printable(analysis.test['name'])}"


def _f1_cells(analysis: Analysis, number: int | None = None) -> list[str]:
    return ["-" if math.isnan(value) else f"{value:.3f}" for value in analysis.best_f1(number)]


def _table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = ["".join(_tag("th", column) for column in columns)]
    for row in rows:
        lines.append("".join(_tag("td", f"{c:.1f}" if isinstance(c, float) else c) for c in row))
    return f"<div><table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table></div>"


def _picture(file: Path, description: str) -> str:
    return f'<img src="{file.name}" alt="{html.escape(printable(description))}">'


def _tag(name: str, text: object) -> str:
    return f"<{name}>{html.escape(str(text))}</{name}>"
