"""Matches a test set's classes to those that the model was trained on, by their names."""

import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import Instances

from d2dist.errors import DataError, first_few
from d2dist.loader.catalog import dataset_errors_explained

_OPT_OUT = "If the model has classes of its own, set d2dist.eval.match_classes=false."


class Classes(TypedDict):
    things: list[str]
    stuff: list[str]
    ids: list[Any]  # the things' ids in the dataset's own file, if it has any


# Even with no names to match, a `ClassMatch` keeps a head's spare classes from the evaluators.
UNNAMED = Classes(things=[], stuff=[], ids=[])


def classes_of(dataset: str, *, with_ids: bool = False) -> Classes:
    metadata = MetadataCatalog.get(dataset)
    wanted = ["thing_classes", *["thing_dataset_id_to_contiguous_id"] * with_ids]
    if (
        metadata.get("json_file")
        and dataset in DatasetCatalog
        and not all(map(metadata.get, wanted))
    ):
        with dataset_errors_explained():
            DatasetCatalog.get(dataset)  # which reads them
    ids = metadata.get("thing_dataset_id_to_contiguous_id") or {}
    things, stuff = (list(map(str, metadata.get(f"{k}_classes") or ())) for k in ("thing", "stuff"))
    return Classes(things=things, stuff=stuff, ids=sorted(ids, key=ids.__getitem__))


class ClassMatch:
    """Renumbers a model's outputs for a test set, and a set's labels for the model."""

    def __init__(self, trained: Classes, dataset: str) -> None:
        self._dataset, self._trained, self._tested = dataset, trained, classes_of(dataset)
        # For each class of the test set, the model's number for it, or None.
        self._things = _places(self._tested["things"], trained["things"])
        self._stuff = _places(self._tested["stuff"], trained["stuff"])
        if self._things is not None and None in self._things:
            self._refuse_unknown_objects(self._things)

    @property
    def places(self) -> list[list[int | None]] | None:
        """All that the renumbering depends on, or None if it changes no number."""
        return [places for places in (self._things, self._stuff) if places] or None

    def outputs(self, output: Any) -> Any:
        """Detections of a class that the test set lacks are left out, since it can't judge them."""
        if not isinstance(output, Mapping):
            return output
        output = dict(output)
        stuff = self._stuff
        if "panoptic_seg" in output and (self._things or stuff):
            raise DataError(
                f"{self._dataset} lists other classes than the training set, or in another order. "
                f"A panoptic score needs the same list. {_OPT_OUT}"
            )
        if "sem_seg" in output and stuff:
            if None in stuff:
                raise self._unknown(
                    [n for n, at in zip(self._tested["stuff"], stuff, strict=True) if at is None],
                    "stuff",
                )
            output["sem_seg"] = output["sem_seg"][stuff]
        elif "sem_seg" in output and 0 < len(self._tested["stuff"]) < len(output["sem_seg"]) - 1:
            output["sem_seg"] = output["sem_seg"][: len(self._tested["stuff"])]
        found: Any = output.get("instances")
        has_classes = isinstance(found, Instances) and found.has("pred_classes")
        if has_classes and not self._things and (known := len(self._tested["things"])):
            if (is_spare := found.pred_classes >= known).any():  # the head has more than the sets
                output["instances"] = found[torch.where(~is_spare)[0]]
        elif has_classes and self._things:
            tested = {place: number for number, place in enumerate(self._things)}
            predicted = output["instances"].pred_classes
            numbers = predicted.new_tensor([tested.get(each, -1) for each in predicted.tolist()])
            output["instances"] = output["instances"][torch.where(numbers >= 0)[0]]
            output["instances"].pred_classes = numbers[numbers >= 0]
        return output

    def labels(self, records: Any) -> Any:
        if not (places := self._things) or not isinstance(records, list):
            return records
        return [
            {
                **each,
                "annotations": [
                    {**o, "category_id": places[o["category_id"]]}
                    for o in each.get("annotations", ())
                ],
            }
            for each in records
        ]

    def _refuse_unknown_objects(self, places: list[int | None]) -> None:
        """A class with no object does no harm. Some tools list one as the others' parent."""
        with dataset_errors_explained():
            records = DatasetCatalog.get(self._dataset)
        used = {o.get("category_id") for each in records for o in each.get("annotations") or ()}
        if not any(each is not None for each in places):
            used = set(range(len(places)))
        names = self._tested["things"]
        if unknown := [names[n] for n, at in enumerate(places) if at is None and n in used]:
            raise self._unknown(unknown, "things")

    def _unknown(self, names: list[str], kind: Any) -> DataError:
        known = list(map(repr, self._trained[kind]))  # type: ignore[literal-required]
        return DataError(
            f"The classes {first_few(list(map(repr, names)), 20)} of {self._dataset} cannot be "
            f"matched by name with the training set's: {first_few(known, 20)}. Rename them, or "
            f"remove their objects. {_OPT_OUT}"
        )


def _places(tested: Sequence[str], trained: Sequence[str]) -> list[int | None] | None:
    """Where each of `tested` stands in `trained`. None if the lists are alike, or one is empty."""
    if not (tested and trained) or tested == trained:
        return None
    exact, loose = _unique(trained), _unique([_normalised(each) for each in trained])
    places = [exact.get(each, loose.get(_normalised(each))) for each in tested]
    counts = Counter(places)
    places = [each if counts[each] == 1 else None for each in places]
    return None if places == list(range(len(trained))) else places


def _unique(names: Sequence[str]) -> dict[str, int]:
    counts = Counter(names)
    return {name: number for number, name in enumerate(names) if counts[name] == 1}


def _normalised(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
