"""Loading from detectron2's dataset catalog: quickly, and with short errors for usual mistakes."""

import contextlib
import gc
import io
import json
import os
import traceback
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import ParseError

from detectron2.data import DatasetCatalog

from d2dist import d2compat
from d2dist.errors import ConfigError, DataError, did_you_mean
from d2dist.loader import coco_files
from d2dist.loader.taken_names import taken_names_explained

_is_paused = False


def require_registered(names: Any) -> None:
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise ConfigError("The list of dataset names is empty. Name at least one dataset.")
    for name in names:
        if name not in DatasetCatalog:
            raise ConfigError(
                f"The dataset {name!r} is not registered."
                f"{did_you_mean(name, DatasetCatalog.list())} Register it in the config, "
                f"with register_coco_instances or DatasetCatalog.register."
            )


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Stop the garbage collector, which would walk a growing dataset's objects again and again."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _is_paused = False
        gc.enable()


def _end_the_pause_in_a_fork() -> None:
    """A worker that a loader starts during the pause would never collect its garbage."""
    if _is_paused:
        gc.freeze()  # a collection would copy the parent's memory, page by page
        gc.enable()


os.register_at_fork(after_in_child=_end_the_pause_in_a_fork)


@contextlib.contextmanager
def dataset_errors_explained() -> Iterator[None]:
    """Datasets are loaded in this block, where a COCO file may be as a tool exported it."""
    try:
        # 0.6 reads a VOC set's list of images with np.str.
        old_numpy = d2compat.old_numpy_names(str)
        with collector_paused(), coco_files.tidied(), taken_names_explained(), old_numpy:
            yield
    except FileNotFoundError as error:
        raise DataError(
            f"The dataset needs {error.filename or error}, which is missing. For a built-in "
            f"dataset, set DETECTRON2_DATASETS to the folder that holds it."
        ) from None
    except (json.JSONDecodeError, UnicodeDecodeError, ParseError) as error:
        if (name := _file_being_read(error)) is None:
            raise
        raise DataError(
            f"The annotation file {name} does not parse: {error}. Repair it there, or export it "
            f"again, as UTF-8."
        ) from None
    except AssertionError as error:
        if not any(sign in str(error) for sign in ("is empty", "No valid data")):
            raise
        raise DataError(
            f"{error} Check its annotation file: training needs an image with an object in it."
        ) from None


def _file_being_read(error: Exception) -> str | None:
    """The file that failed to parse, found among the local variables of the traceback's frames.

    A parser's error carries no file name, and a dataset's function can be any user code, so only
    its frames know the file.
    """
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        values = list(frame.f_locals.values())
        names = [getattr(each, "name", None) for each in values if isinstance(each, io.IOBase)]
        for name in (*names, *reversed(values)):
            if (
                isinstance(name, str | os.PathLike)
                and len(str(name)) < 999
                and os.path.isfile(name)
            ):
                return str(name)
    return None
