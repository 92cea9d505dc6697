"""A model's outputs on image files, as COCO results, as label maps and as pictures."""

import contextlib
import itertools
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.data import Metadata
from detectron2.data.detection_utils import read_image
from detectron2.evaluation import inference_context
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import BitMasks, Instances, RotatedBoxes
from detectron2.utils import comm
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from d2dist import d2compat
from d2dist.distributed.shared_errors import on_all_ranks, on_main_rank
from d2dist.errors import ConfigError
from d2dist.evaluation.classes import Classes
from d2dist.evaluation.image_files import Picture, Pictures
from d2dist.evaluation.old_libraries import colours_of
from d2dist.loader.bad_samples import problem_behind

DETECTIONS, DRAWN = "predictions", "drawn"
MAPS = "sem_seg", "panoptic_seg"  # each is a model's output, a folder of PNG files and a JSON list
SUBFOLDERS = DRAWN, *MAPS
_IMAGES_A_ROUND = 64  # of each rank, whose results it holds until the main rank has written them
_DRAWN_FROM_SCORE = 0.5
_SAVED_AS_THEY_ARE = ".jpg", ".jpeg", ".png"


@contextlib.contextmanager
def _writing_output() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot write to --output: {error}. Free some space, or give another folder."
        ) from None


class _Outcome(NamedTuple):
    image_id: int
    entries: dict[str, list[dict]]  # by the name of the JSON list
    problem: str | None = None


class _JsonLists:
    """The JSON files. Each grows as a draft, and takes its name once it is complete."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.counts = Counter({DETECTIONS: 0})

    def add(self, outcomes: Iterable[_Outcome]) -> None:
        for name, entries in (item for outcome in outcomes for item in outcome.entries.items()):
            if entries:
                self._append(name, (", " if self.counts[name] else "[") + json.dumps(entries)[1:-1])
                self.counts[name] += len(entries)

    def complete(self) -> None:
        for name, count in self.counts.items():
            self._append(name, "]" if count else "[]")
            with _writing_output():
                self._draft(name).replace(self._folder / f"{name}.json")

    def remove_drafts(self) -> None:
        for name in (DETECTIONS, *MAPS):
            with contextlib.suppress(OSError):
                self._draft(name).unlink()

    def _append(self, name: str, text: str) -> None:
        with _writing_output(), self._draft(name).open("a" if self.counts[name] else "w") as file:
            file.write(text)

    def _draft(self, name: str) -> Path:
        return self._folder / f".d2dist.{name}.{os.getpid()}.partial"


class _Inputs(Dataset):
    """Its index is a picture, so the workers need no list of them."""

    def __init__(self, mapper: Callable) -> None:
        self._mapper = mapper

    def __getitem__(self, picture: Picture) -> Any:
        """The model's input for an image, or what is wrong with its file."""
        try:
            return self._mapper({"file_name": str(picture.path), "image_id": picture.image_id})
        except Exception as error:
            if (problem := problem_behind(error, str(picture.path))) is None:
                raise
            return problem


class Predictor(NamedTuple):
    model: nn.Module
    mapper: Callable
    workers: int
    classes: Classes
    threshold: float | None
    output: Path
    draws: bool

    def run(self, pictures: Pictures) -> tuple[dict[str, int], list[str]]:
        """Write all files. The main rank gets each list's length, and what could not be read."""
        own: list[Picture] = []
        loader = DataLoader(
            _Inputs(self.mapper),
            batch_size=None,
            sampler=own,
            num_workers=self.workers,
            collate_fn=_unchanged,
            persistent_workers=self.workers > 0,
        )
        lists, problems = _JsonLists(self.output), []
        shown = tqdm(total=len(pictures), unit="image", mininterval=1, disable=comm.get_rank() > 0)

        def predict(outcomes: list[_Outcome]) -> None:
            for picture, inputs in zip(own, loader, strict=True):
                outcomes.append(self._outcome(picture, inputs))
                shown.update(min(comm.get_world_size(), shown.total - shown.n))

        with shown, inference_context(self.model), torch.no_grad(), contextlib.ExitStack() as stack:
            if comm.is_main_process():
                stack.callback(lists.remove_drafts)
            for own[:] in _rounds(iter(pictures)):
                outcomes: list[_Outcome] = []
                on_all_ranks(partial(predict, outcomes))
                outcomes = sorted(itertools.chain(*comm.gather(outcomes)))
                on_main_rank(partial(lists.add, outcomes))
                problems += [outcome.problem for outcome in outcomes if outcome.problem]
            on_main_rank(lists.complete)
        return dict(lists.counts), sorted(problems)

    def _outcome(self, picture: Picture, inputs: Any) -> _Outcome:
        if isinstance(inputs, str):
            return _Outcome(picture.image_id, {}, f"{picture.name}: {inputs}")
        (output,) = self.model([inputs])
        if not output.keys() & {"instances", "proposals", *MAPS}:
            raise ConfigError(
                f"The model gives {', '.join(output) or 'nothing'}, but d2dist predict writes only "
                f"instances, proposals, sem_seg and panoptic_seg."
            )
        entries = {DETECTIONS: list(self._results(picture, output))}
        if "sem_seg" in output:
            entries["sem_seg"] = [self._semantic(picture, output["sem_seg"])]
        if "panoptic_seg" in output:
            entries["panoptic_seg"] = [self._panoptic(picture, *output["panoptic_seg"])]
        if self.draws:
            self._draw(picture, output)
        return _Outcome(picture.image_id, entries)

    def _results(self, picture: Picture, output: dict) -> Iterator[dict]:
        if not (instances := _above(output, self.threshold or -torch.inf)):
            return
        ids = dict(enumerate(self.classes["ids"]))
        results = instances_to_coco_json(instances, picture.image_id)
        for result, box in zip(results, instances.pred_boxes.tensor.tolist(), strict=True):
            if isinstance(instances.pred_boxes, RotatedBoxes):
                result["bbox"] = box
            label = result["category_id"]
            own = {
                "category_id": ids.get(label, -1 if ids else label),
                "category": self._name("things", label),
            }
            if "instances" not in output:
                own = {"category": "proposal"}
            yield {**result, **own, "file_name": picture.name}

    def _semantic(self, picture: Picture, scores: torch.Tensor) -> dict[str, Any]:
        labels = scores.argmax(0).cpu().numpy()
        segments = [
            {"id": label, "category": self._name("stuff", label), "area": area}
            for label, area in _areas(labels).items()
        ]
        pixels = labels.astype(np.uint8 if len(scores) <= 256 else np.uint16)
        return self._map("sem_seg", picture, pixels, segments)

    def _panoptic(self, picture: Picture, ids: torch.Tensor, infos: list | None) -> dict[str, Any]:
        """Without `infos`, the model marks no segment by -1, where the files have 0."""
        numbers = ids.cpu().numpy().astype(np.int64) + (infos is None)
        described = {int(info["id"]): self._segment(info) for info in infos or ()}
        segments = [
            {"id": number, **described.get(number, {}), "area": area}
            for number, area in _areas(numbers).items()
            if number
        ]
        return self._map("panoptic_seg", picture, colours_of(numbers), segments)

    def _segment(self, info: dict[str, Any]) -> dict[str, Any]:
        is_thing = bool(info.get("isthing"))
        name = self._name("things" if is_thing else "stuff", int(info["category_id"]))
        score = {"score": float(info["score"])} if "score" in info else {}
        return {"category": name, "isthing": is_thing, **score}

    def _map(self, kind: str, picture: Picture, pixels: np.ndarray, segments: list) -> dict:
        """Save a label map. Returns its entry in the JSON list."""
        name = f"{kind}/{picture.relative}.png"
        _save(pixels, self.output / name)
        image = {"image_id": picture.image_id, "file_name": picture.name}
        return {**image, "map": name, "segments_info": segments}

    def _name(self, kind: str, label: int) -> str:
        names = self.classes["things"] if kind == "things" else self.classes["stuff"]
        return names[label] if 0 <= label < len(names) else str(label)

    def _draw(self, picture: Picture, output: dict) -> None:
        import matplotlib
        from detectron2.utils.visualizer import Visualizer  # only this needs OpenCV

        instances = _above(output, _DRAWN_FROM_SCORE if self.threshold is None else self.threshold)
        ids, infos = output.get("panoptic_seg", (None, None))
        labels = [0, len(output.get("sem_seg", ())), *(i["category_id"] for i in infos or ())]
        labels += instances.pred_classes.tolist() if instances else []
        things, stuff = (
            [self._name(kind, label) for label in range(max(labels) + 1)]
            for kind in ("things", "stuff")
        )
        things = ["proposal"] if instances and "instances" not in output else things
        metadata = Metadata(thing_classes=things, stuff_classes=stuff)
        # A name may hold a $.
        with matplotlib.rc_context({"text.parse_math": False}), d2compat.old_numpy_names(bool):
            canvas = Visualizer(read_image(str(picture.path), "RGB"), metadata)
            if infos is not None:
                drawn = [info for info in infos if instances is None or not info["isthing"]]
                canvas.draw_panoptic_seg(ids.cpu(), drawn)
            elif "sem_seg" in output:
                canvas.draw_sem_seg(output["sem_seg"].argmax(0).cpu())
            if instances:
                canvas.draw_instance_predictions(instances)
            pixels = canvas.output.get_image()
        suffix = "" if picture.path.suffix.lower() in _SAVED_AS_THEY_ARE else ".png"
        _save(pixels, self.output / DRAWN / f"{picture.relative}{suffix}")


def _rounds(pictures: Iterator[Picture]) -> Iterator[list[Picture]]:
    """This rank's share of each round. Only the main rank looks for the files."""
    rank, ranks = comm.get_rank(), comm.get_world_size()
    while some := on_main_rank(lambda: list(itertools.islice(pictures, _IMAGES_A_ROUND * ranks))):
        yield some[rank::ranks]


def _above(output: dict, score: float) -> Any:
    """The detections of at least this score, or else the proposals. None if there are neither."""
    if (instances := output.get("instances")) is None:
        if (proposals := output.get("proposals")) is None:
            return None
        instances = Instances(proposals.image_size, pred_boxes=proposals.proposal_boxes)
        instances.scores = proposals.objectness_logits.sigmoid()
        instances.pred_classes = torch.zeros_like(instances.scores, dtype=torch.long)
    instances = instances[instances.scores >= score].to("cpu")
    if not instances.has("pred_boxes") and instances.has("pred_masks"):
        instances.pred_boxes = BitMasks(instances.pred_masks).get_bounding_boxes()
    return instances


def _areas(labels: np.ndarray) -> dict[int, int]:
    values, counts = np.unique(labels, return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def _save(pixels: np.ndarray, path: Path) -> None:
    with _writing_output():
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, quality=90)


def _unchanged(inputs: Any) -> Any:
    return inputs
