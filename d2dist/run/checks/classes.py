"""Compares the model's heads with the classes of the training set."""

import contextlib
from typing import Any

from detectron2.modeling import ROIHeads
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.utils import comm
from torch import nn

from d2dist import d2compat
from d2dist.forking import ForkFailed, in_a_fork
from d2dist.loader import census as marks
from d2dist.loader.bad_samples import name_of
from d2dist.loader.dry_run import PROBE_TIMEOUT_S
from d2dist.run.build import Run
from d2dist.run.checks.findings import Findings, Oddity, Refusal


def data(run: Run) -> Any:
    census = run.training_set.census
    return run.trained_classes, census and census.highest_label, run.training_set.samples


def heads_of(model: nn.Module, *, only_stocks: bool = False) -> dict[str, int]:
    """The `num_classes` of each module that has one, by its likely key in the config.

    Args:
        only_stocks: only where detectron2's own code takes that number for the background.
    """
    own = [each for each in model.modules() if isinstance(each, ROIHeads)]
    has_own_heads = any(not type(each).__module__.startswith("detectron2.") for each in own)
    kinds = ROIHeads if has_own_heads else (ROIHeads, FastRCNNOutputLayers)
    return {
        ".".join(filter(None, ["model", name, "num_classes"])): size
        for name, module in model.named_modules()
        if type(size := getattr(module, "num_classes", None)) is int and size > 0
        if "backbone" not in name
        if not only_stocks or isinstance(module, kinds) or d2compat.is_meta_architecture(module)
    }


def check(run: Run) -> Findings:
    # Each of detectron2's own heads must fit. Another may be for a task beside the detection.
    if stocks := heads_of(run.model, only_stocks=True):
        key, size = min(stocks.items(), key=lambda head: head[1])
    elif heads := heads_of(run.model):
        key, size = max(heads.items(), key=lambda head: head[1])
    else:
        return
    found, classes = run.training_set, run.trained_classes
    if not stocks and found.census and not found.census.count(marks.NO_STUFF):
        return  # a head of the user's own may be for the semantic maps, and not for the objects
    names = classes["things"] if classes else []
    label = found.census.highest_label if found.census else -1
    if found.census and label >= size:
        wanted, examples = max(label + 1, len(names)), found.census.with_highest_label
        name = f" ({names[label]!r})" if label < len(names) else ""
        text = (
            f"The model has {size} class{'es' * (size != 1)}, but {found.name} needs {wanted}: "
            f"{name_of(examples[0])} has an object of class {label}{name}, counting from 0. It "
            f"would train as background, or fail. Set {key}={wanted}."
        )
        mapped = label if found.has_stocks_mapper else _highest_mapped(found.mapper, examples)
        if mapped is None:
            yield Oddity(f"{text} If the mapper renumbers the classes, ignore this.")
        elif mapped >= size:
            yield Refusal(text)
    elif not found.census and any(each.highest_label >= size for each in found.samples.values()):
        yield Oddity(
            f"The model has {size} classes, and {found.name} has labels beyond those. Unless the "
            f"loader renumbers them, they train as background. Raise {key}."
        )
    elif names and stocks and size != len(names) and comm.is_main_process():
        fate = "are left out of the scores" if size > len(names) else "cannot be detected"
        yield Oddity(
            f"The model has {size} classes, and {found.name} lists {len(names)}. The last "
            f"{abs(size - len(names))} {fate}. For a head that fits, set {key}={len(names)}."
        )


def _highest_mapped(mapper: Any, records: list) -> int | None:
    """The highest label that a user's mapper makes of `records`, or None if that is not known."""

    def highest() -> int:
        samples = [mapper(record) for record in records for _ in range(3)]  # a crop may lose it
        return max(n for each in samples if each for n in each["instances"].gt_classes.tolist())

    with contextlib.suppress(ForkFailed):
        return in_a_fork(highest, PROBE_TIMEOUT_S)
    return None
