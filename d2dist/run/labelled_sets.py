"""What the checks need to know of a loader's data, noted while it is loaded for the run."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from detectron2.data import DatasetCatalog

from d2dist import d2compat
from d2dist.compat import patched
from d2dist.loader.census import Census
from d2dist.loader.shared_dataset import Records

_SAMPLED_RECORDS = 1000
_SAMPLED_FILES = 16


class Sample(NamedTuple):
    """Of a dataset's records. It keeps none, since each would pin some of the freed memory."""

    file_names: list[str]
    objects: int
    crowds: int
    highest_label: int


Samples = dict[str, Sample]


@dataclass(frozen=True)
class LabelledSet:
    """A rank that maps its node's dataset has no `census`, and nor has a dataset class.

    Attributes:
        census: of the records that the mapper gets.
        samples: of each dataset, from before any filter.
    """

    key: str
    name: str
    mapper: Any
    census: Census | None
    samples: Samples

    @classmethod
    def of(
        cls, key: str, names: list[str], dataset: Any, mapper: Any, samples: Samples
    ) -> "LabelledSet":
        name = ", ".join(names) or f"{key}.dataset"
        census = dataset.census if isinstance(dataset, Records) else None
        census = Census.of(dataset) if isinstance(dataset, list) else census
        samples = samples or ({name: sample_of(dataset)} if census else {})
        return cls(key, name, mapper, census, samples)

    @property
    def is_trained_on(self) -> bool:
        return self.key == "dataloader.train"

    @property
    def has_stocks_mapper(self) -> bool:
        return d2compat.maps_as_stock_does(self.mapper)


def sample_of(dataset: Any) -> Sample:
    size = len(dataset) if isinstance(dataset, list | Records) else 0
    drawn = (dataset[n] for n in random.Random(0).sample(range(size), min(size, _SAMPLED_RECORDS)))
    records = [record for record in drawn if isinstance(record, dict)]
    lists = [record.get("annotations") for record in records]
    objects = [each for own in lists if isinstance(own, list | tuple) for each in own]
    return Sample(
        file_names=[str(record.get("file_name")) for record in records[:_SAMPLED_FILES]],
        objects=len(objects),
        crowds=sum(isinstance(each, Mapping) and bool(each.get("iscrowd")) for each in objects),
        highest_label=Census.of(records).highest_label,
    )


@contextlib.contextmanager
def sampling_the_catalog() -> Iterator[Samples]:
    """Collect a sample of each registered dataset that this block loads."""
    samples: Samples = {}
    usual = DatasetCatalog.get

    def get(_: Any, name: str) -> Any:
        samples[name] = sample_of(records := usual(name))
        return records

    with patched(type(DatasetCatalog), get=get):
        yield samples
