"""What the checks need to know of a loader's data, noted while it is loaded for the run."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from detectron2.data import DatasetCatalog
from omegaconf import DictConfig

from d2dist import d2compat
from d2dist.compat import patched
from d2dist.config import nodes
from d2dist.loader.census import Census
from d2dist.loader.shared_dataset import Records

_SAMPLED_RECORDS = 500

Samples = dict[str, list[Mapping]]


@dataclass(frozen=True)
class LabelledSet:
    """A rank that maps its node's dataset has no `census`, and nor has a dataset class.

    Attributes:
        census: of the records that the mapper gets.
        samples: a few records of each dataset, from before any filter.
    """

    key: str
    name: str
    mapper: Any
    census: Census | None
    samples: Samples

    @classmethod
    def of(
        cls, key: str, node: DictConfig, dataset: Any, mapper: Any, samples: Samples
    ) -> "LabelledSet":
        name = ", ".join(nodes.dataset_names(node)) or f"{key}.dataset"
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


def sample_of(records: Any) -> list[Mapping]:
    if not isinstance(records, list | Records):
        return []
    count = min(len(records), _SAMPLED_RECORDS)
    some: Sequence = [records[number * len(records) // count] for number in range(count)]
    return [record for record in some if isinstance(record, Mapping)]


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
