"""Explains detectron2's assertions about a dataset whose name is another's."""

import contextlib
import re
from collections.abc import Iterator

from d2dist.errors import DataError

_TAKEN = re.compile(r"Dataset '(.*)' is already registered")
_OTHER_METADATA = re.compile(r"Attribute '(.*)' in the metadata of '(.*)' cannot be set")
_FIX = (
    "Give your data a name of its own, with register_coco_instances('my_train', {}, FILE, IMAGES) "
    "in the config, and use that name in dataloader.train.dataset.names or dataloader.test's."
)


@contextlib.contextmanager
def taken_names_explained() -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        if found := _TAKEN.match(str(error)):
            raise DataError(
                f"The dataset name {found[1]!r} is built in, or is already registered. {_FIX}"
            ) from None
        if found := _OTHER_METADATA.match(str(error)):
            raise DataError(
                f"The dataset {found[2]!r} is built in or registered with other {found[1]} than "
                f"your data has. {_FIX} If it is your own name, leave {found[1]} to its file."
            ) from None
        raise
