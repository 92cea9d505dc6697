"""`prefetch`: copy a pass's inputs to the GPU while it still works on the pass before.

The model's own copy waits for all work on its stream, and the GPU then idles until the host has
launched more. A copy on a second stream waits only for itself.
"""

import contextlib
import copy
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from detectron2.structures import Boxes, Instances

from d2dist import d2compat
from d2dist.speedups.protocol import Speedup

_MOVED_BY_THE_MODEL = "image", "instances", "proposals", "sem_seg"


class Prefetch(Speedup):
    is_bit_equal = True

    def suits(self) -> bool:
        # Another model may read its inputs on the host, and so does stock's visualisation.
        is_known = d2compat.is_meta_architecture(self.model)
        return is_known and not getattr(self.model, "vis_period", 0) and self._device.type == "cuda"

    @contextlib.contextmanager
    def during_pass(self, inputs: Any) -> Iterator[Any]:
        if isinstance(inputs, list):
            reader, inputs = torch.cuda.current_stream(self._device), copy.copy(inputs)
            with torch.cuda.stream(self._stream):
                inputs[:] = [self._moved_sample(each, reader) for each in inputs]
        yield inputs

    @cached_property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    @cached_property
    def _stream(self) -> Any:
        return torch.cuda.Stream(self._device)

    def _moved_sample(self, sample: dict[str, Any], reader: Any) -> dict[str, Any]:
        moved = {k: self._moved(v, reader) for k, v in sample.items() if k in _MOVED_BY_THE_MODEL}
        return sample | moved

    def _moved(self, value: Any, reader: Any) -> Any:
        if type(value) is Instances:
            fields = {name: self._moved(each, reader) for name, each in value.get_fields().items()}
            return Instances(value.image_size, **fields)
        if type(value) is Boxes:
            return Boxes(self._moved(value.tensor, reader))
        if type(value) is torch.Tensor and value.is_cpu:
            value = value.to(self._device)  # which returns once the copy is complete
            value.record_stream(reader)  # or its memory could be reused while the pass reads it
        return value
