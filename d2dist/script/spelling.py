"""Has d2dist's messages, which name a LazyConfig's keys, name what a script's user can type."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import yaml

from d2dist import errors
from d2dist.compat import patched
from d2dist.config.unread import LAZY_KEY_OF

# A key and its value, outside a path and without the sentence's punctuation.
_SETTING = re.compile(r"(?<![\w./{-])(\w+(?:\.\w+)*)(?![\w/])(?:=(\S*[^\s.,;:]))?")
_UNDER_RUN = " (with `d2dist run`)"

YACS = {lazy: yacs for yacs, lazy in LAZY_KEY_OF.items()} | {
    "total_batch_size": "SOLVER.IMS_PER_BATCH",
    "max_iter": "SOLVER.MAX_ITER",
    "lr_multiplier": "SOLVER's schedule",
    "model.roi_heads.mask_in_features=null": "MODEL.MASK_ON=False",
    "dataloader.train.mapper.use_instance_mask=true": "MODEL.MASK_ON=True",
    "dataloader.train.mapper.use_keypoint=true": "MODEL.KEYPOINT_ON=True",
    "dataloader.train.mapper.recompute_boxes=false": "INPUT.CROP.ENABLED=False",
    "dataloader.train.dataset.filter_empty=true": "DATALOADER.FILTER_EMPTY_ANNOTATIONS=True",
    "train.ddp.find_unused_parameters=true": "DDP's find_unused_parameters",
}


class Spelling:
    """Call it with a message.

    Attributes:
        keys: the script's key, or key and value, for each of a LazyConfig's.
        separator: what stands between such a key and its value.
        attributes: the Python name that stands for a `d2dist.*` key, where none can be typed.
    """

    def __init__(self) -> None:
        self.keys: dict[str, str] = {}
        self.separator = " "
        self.attributes: Mapping[str, str] = {}

    def __call__(self, text: str) -> str:
        return _SETTING.sub(self._respelt, text) if self.keys else text

    def _respelt(self, found: re.Match) -> str:
        key, value = found.groups()
        if own := self.keys.get(found[0]):
            return own.replace("=", self.separator)
        if key in self.keys:
            return f"{self.keys[key]}{self.separator}{value}"
        if key in self.attributes:
            with contextlib.suppress(yaml.YAMLError):
                return self.attributes[key] + (f" = {yaml.safe_load(value)!r}" if value else "")
        is_of_d2dist = key.startswith("d2dist.") and key.count(".") == 2
        is_marked = found.string.startswith(_UNDER_RUN, found.end())
        return found[0] + _UNDER_RUN * bool(self.attributes and is_of_d2dist and not is_marked)


def keys_of_heads(heads: Mapping[str, int], values: Mapping[str, Any]) -> dict[str, str]:
    """The yacs key that gives each of `heads` its size, or those that may."""
    keys = {}
    for head, size in heads.items():
        fitting = [k for k, v in values.items() if k.endswith(".NUM_CLASSES") and v == size]
        named = [*head.lower().split("."), str(values.get("MODEL.META_ARCHITECTURE")).lower()]
        likely = [key for key in fitting if key.lower().split(".")[-2] in named]
        keys[head] = " or ".join(likely or fitting) or "the model's NUM_CLASSES"
    return keys


@contextlib.contextmanager
def messages_through(respell: Callable[[str], str]) -> Iterator[None]:
    """Apply `respell` to d2dist's errors and log lines."""
    make = logging.getLogRecordFactory()

    def make_record(name: str | None, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(name, *args, **kwargs)
        if name and name.startswith("d2dist."):
            record.msg = respell(str(record.msg))
        return record

    logging.setLogRecordFactory(make_record)
    try:
        with patched(errors, respelt=respell):
            yield
    except errors.D2DistError as error:  # it is shown after this block
        error.args = (respell(str(error)),)
        raise
    finally:
        logging.setLogRecordFactory(make)
