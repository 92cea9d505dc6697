"""Reads a checkpoint that may be a stranger's, so that no code in it runs."""

import contextlib
import io
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from d2dist import d2compat
from d2dist.compat import loading_plain_data
from d2dist.errors import CheckpointError
from d2dist.output_dir.record import Record

# All that a .pkl file of arrays or tensors names.
_PLAIN_IN_A_PICKLE = re.compile(
    r"numpy\.(ndarray|dtype|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))"
    r"|torch\._utils\._rebuild_(tensor_v2|parameter)|collections\.OrderedDict|_codecs\.encode"
)


@contextlib.contextmanager
def reading_safely(path: str) -> Iterator[None]:
    """Have the file at `path` be read as plain data, unless a run beside it has written it."""
    file = Path(path).resolve()
    if "://" not in path and file.name in Record.read(file.parent).files:
        yield
        return
    try:
        with loading_plain_data(), d2compat.unpickling_with(_PlainUnpickler.load_from):
            yield
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} holds more than plain weights, and loading it could run code: {error}. If you "
            f"trust it, load it yourself, and save its weights alone with torch.save."
        ) from None


class _PlainUnpickler(pickle.Unpickler):
    @classmethod
    def load_from(cls, file: Any, **options: Any) -> Any:
        return cls(file, **options).load()

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):  # which would load anything
            return lambda data: torch.load(io.BytesIO(data), "cpu", weights_only=True)
        if not _PLAIN_IN_A_PICKLE.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)
