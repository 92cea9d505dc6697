"""What a loader worker does: it maps the draws of one rank's step, each under its own seed."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.utils.serialize import PicklableWrapper
from torch.utils.data import Dataset

from d2dist import rng
from d2dist.batching.planner import Draw, Planner
from d2dist.errors import DataError
from d2dist.loader.shapes import image_shape

_MOST_SUBSTITUTES = 1000


class SeededMapper:
    """Maps the sample at an index, with all the mapper's randomness fixed by a seed."""

    def __init__(self, dataset: Any, mapper: Callable | None, sizes: np.ndarray) -> None:
        self._dataset = dataset
        self._mapper = mapper and PicklableWrapper(mapper)
        self.sizes = sizes

    def __call__(self, index: int, seed: int) -> Any:
        """This reseeds the global generators. Call it under `rng.preserved`."""
        rng.seed_all(seed)
        record = self._dataset[index]
        height, width = self.sizes[index].tolist()
        if height and isinstance(record, dict):  # the stock mapper refuses "640" for 640
            record = {**record, "height": height, "width": width}
        return record if self._mapper is None else self._mapper(record)


@dataclass
class Steps(Dataset):
    """A batch for each list of draws, and the first shape that was not the planned one."""

    load_sample: SeededMapper
    planner: Planner
    collate_fn: Callable[[list], Any] | None

    def __getitem__(self, passes: list[list[Draw]]) -> tuple[list[Any], str | None]:
        batches, mismatch = [], None
        with rng.preserved():
            for draws in passes:
                samples = []
                for wanted in draws:
                    draw, sample = self._first_accepted(wanted)
                    samples.append(sample)
                    shape, planned = image_shape(sample), tuple(draw.sort_key)
                    if shape and shape != planned:
                        mismatch = f"sample {draw.sample} came as {shape}, not {planned}"
                batches.append(self.collate_fn(samples) if self.collate_fn else samples)
        return batches, mismatch

    def _first_accepted(self, wanted: Draw) -> tuple[Draw, Any]:
        substitutes = itertools.islice(self.planner.substitutes(wanted), _MOST_SUBSTITUTES)
        for draw in itertools.chain([wanted], substitutes):
            if (sample := self.load_sample(draw.sample, draw.seed)) is not None:
                return draw, sample
        raise DataError(
            f"The mapper returned None for sample {wanted.sample}, and for {_MOST_SUBSTITUTES} "
            f"others drawn in its place. Check what makes it skip a sample."
        )
