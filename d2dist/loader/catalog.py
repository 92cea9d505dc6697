"""Turns the usual mistakes with detectron2's dataset catalog into short errors."""

import contextlib
from collections.abc import Iterator
from typing import Any

from detectron2.data import DatasetCatalog

from d2dist.errors import ConfigError, DataError, nearest


def require_registered(names: Any) -> None:
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise ConfigError("The list of dataset names is empty. Name at least one dataset.")
    for name in names:
        if name not in DatasetCatalog:
            raise ConfigError(
                f"The dataset {name!r} is not registered. Did you mean "
                f"{nearest(name, DatasetCatalog.list())!r}? Otherwise register it in the config, "
                f"with register_coco_instances or DatasetCatalog.register."
            )


@contextlib.contextmanager
def dataset_errors_explained() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise DataError(
            f"The dataset needs {error.filename or error}, which is missing. For a built-in "
            f"dataset, set DETECTRON2_DATASETS to the folder that holds it."
        ) from None
    except AssertionError as error:
        if not any(sign in str(error) for sign in ("is empty", "No valid data")):
            raise
        raise DataError(
            f"{error} Check its annotation file: training needs an image with an object in it."
        ) from None
