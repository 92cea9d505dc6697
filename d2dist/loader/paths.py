"""Checks that some of a dataset's files exist. A name may be a key, so finding none only warns."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

_SAMPLES = 16


def spread(length: int) -> list[int]:
    return np.unique(np.linspace(0, length - 1, _SAMPLES).astype(int)).tolist()


def problem_with_paths(dataset: Any) -> str | None:
    records = [dataset[index] for index in spread(len(dataset))]
    names = [each.get("file_name") for each in records if isinstance(each, Mapping)]
    paths = [str(each) for each in names if isinstance(each, str | os.PathLike)]
    if not paths or any("://" in each or os.path.exists(each) for each in paths):
        return None
    return (
        f"None of {len(paths)} sampled files exists, such as {paths[0]}. {_likely_cause(paths[0])} "
        f"If the names are keys that the mapper looks up, ignore this."
    )


def _likely_cause(path: str) -> str:
    if "\\" in path:
        return "It has Windows separators: replace each \\ with / in the annotation file."
    found = os.path.dirname(path)
    while found and not os.path.isdir(found):
        found = os.path.dirname(found)
    parts = os.path.relpath(path, found or ".").split(os.sep)
    for start in range(1, len(parts)):
        if os.path.exists(other := os.path.join(found, *parts[start:])):
            return f"{other} does, so the image root is wrong, or the names repeat a part of it."
    where = "" if os.path.isabs(path) else f", from {os.getcwd()}"
    lack = f"holds no {parts[0]}" if found else f"There is no {parts[0]}"
    return f"{found} {lack}{where}, so check the image root, or DETECTRON2_DATASETS.".lstrip()
