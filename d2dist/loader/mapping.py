"""What a loader worker does: it maps the draws of one rank's step, each under its own seed."""

import contextlib
import itertools
import logging
import math
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from detectron2.utils.serialize import PicklableWrapper
from torch.utils.data import Dataset, get_worker_info

from d2dist import rng
from d2dist.batching.planner import Draw, Planner
from d2dist.errors import DataError
from d2dist.loader.annotations import problem_with_annotations
from d2dist.loader.bad_samples import BadSample, name_of, problem_behind
from d2dist.loader.libraries import OwnGenerators
from d2dist.loader.shapes import image_shape
from d2dist.loader.sizes import with_plain_size

logger = logging.getLogger(__name__)

_MOST_SUBSTITUTES = 1000
_GIVING_WAY_S, _AFTER_IDLE_S = 0.004, 0.016


class Unreadable(Exception):
    """A sample cannot be read. The arguments are the sample's name and its problem."""


class SeededMapper:
    """Maps the sample at an index, with all the mapper's randomness fixed by a seed."""

    def __init__(self, dataset: Any, mapper: Callable | None, sizes: np.ndarray) -> None:
        self.dataset, self._sizes = dataset, sizes
        # Mapper and generators are pickled together, so a spawned worker seeds its mapper's copies.
        self._map = PicklableWrapper(_Seeding(mapper))

    @property
    def mapper(self) -> Callable | None:
        return self._map.mapper

    def __call__(self, index: int, seed: int) -> Any:
        """The mapped sample. This reseeds the global generators: call it under `rng.preserved`."""
        rng.seed_all(seed)
        record = None
        try:
            record = with_plain_size(self.dataset[index], self._sizes[index].tolist())
            name = name_of(record, index)  # read first, since a mapper may remove `file_name`
            return self._map(record, seed)
        except Exception as error:
            name = name_of(None, index) if record is None else name
            if problem := problem_behind(error, name) or self._problem_with_record(index):
                raise Unreadable(name, problem) from error
            logger.error(f"Loading {name} raised {type(error).__name__}.")
            raise

    def _problem_with_record(self, index: int) -> str | None:
        with contextlib.suppress(Exception):  # the first error is the one to report
            return problem_with_annotations(self.dataset[index], self.mapper)
        return None


class _Seeding:
    def __init__(self, mapper: Callable | None) -> None:
        self.mapper, self._generators = mapper, OwnGenerators(mapper)

    def __call__(self, record: Any, seed: int) -> Any:
        self._generators.seed(seed)
        return record if self.mapper is None else self.mapper(record)


@dataclass
class Report:
    """What a worker met while it loaded one rank's step."""

    mismatch: str | None = None  # describes a shape that was not the planned one
    bad: list[BadSample] = field(default_factory=list)
    # tried and refused: how many samples the mapper got, and for how many it gave None.
    tried: int = 0
    refused: int = 0
    seconds: float = 0.0  # that the loading took
    size: float = 0.0  # the samples' planned pixels, or their lengths
    generators: bytes = b""  # as the last sample left them, for a `collate_fn` to go on from

    def add(self, later: "Report") -> None:
        self.mismatch, self.generators = later.mismatch or self.mismatch, later.generators
        self.bad += later.bad
        self.seconds, self.size = self.seconds + later.seconds, self.size + later.size
        self.tried, self.refused = self.tried + later.tried, self.refused + later.refused


@dataclass
class Steps(Dataset):
    """Loads a step: a batch for each pass, unless too many samples are bad, and a `Report`."""

    load_sample: SeededMapper
    planner: Planner
    collate_fn: Callable[[list], Any] | None
    max_bad_samples: int = 0
    rank: int = 0
    reports_generators: bool = False
    # A rank asks for more as it ends a step, and a worker on its core would then hold up the step's
    # message, for which all ranks wait. So an idle worker that is a step ahead starts a bit later.
    gives_way: bool = False
    _idle_since: float = math.inf

    def __getitem__(self, passes: list[list[Draw]]) -> tuple[list[Any], Report]:
        if self.gives_way and time.perf_counter() - self._idle_since > _AFTER_IDLE_S:
            time.sleep(_GIVING_WAY_S)
        batches, report, start = [], Report(), time.perf_counter()
        with contextlib.nullcontext() if get_worker_info() else rng.preserved():
            for draws in passes:
                samples = [self._first_accepted(each, report) for each in draws]
                if self.has_failed(report):
                    break
                batches.append(self.collate_fn(samples) if self.collate_fn else samples)
            if self.reports_generators:
                report.generators = pickle.dumps(rng.capture())
        report.size = sum(math.prod(draw.sort_key) for draw in itertools.chain(*passes))
        self._idle_since = time.perf_counter()
        report.seconds = self._idle_since - start
        return batches, report

    def has_failed(self, report: Report) -> bool:
        return len({each.key for each in report.bad}) > self.max_bad_samples

    def _first_accepted(self, wanted: Draw, report: Report) -> Any:
        substitutes = itertools.islice(self.planner.substitutes(wanted), _MOST_SUBSTITUTES)
        for draw in itertools.chain([wanted], substitutes):
            if self.has_failed(report):
                return None
            try:
                sample = self.load_sample(draw.sample, draw.seed)
            except Unreadable as error:
                report.bad.append(BadSample(error.args[0], error.args[1], self.rank, draw.sample))
                continue
            report.tried += 1
            if sample is None:
                report.refused += 1
                continue
            if (shape := image_shape(sample)) and shape != (planned := tuple(draw.sort_key)):
                report.mismatch = f"sample {draw.sample} came as {shape}, not {planned}"
            return sample
        if report.bad and not report.refused:
            raise DataError(
                f"{report.bad[0]} Nor can it use any other sample. Check the data's paths."
            )
        raise DataError(
            f"The mapper returned None for sample {wanted.sample}, and for {_MOST_SUBSTITUTES} "
            f"others drawn in its place. Check what makes it skip a sample."
        )
