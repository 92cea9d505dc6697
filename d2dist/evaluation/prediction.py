"""A model's detections on image files, as COCO results and as pictures."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.data import Metadata
from detectron2.data.detection_utils import read_image
from detectron2.evaluation import inference_context
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.utils import comm
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from d2dist.errors import ConfigError
from d2dist.evaluation.classes import Classes
from d2dist.loader.bad_samples import problem_behind

DRAWN = "drawn"
_DRAWN_FROM_SCORE = 0.5
_OF_IMAGES = ".jpg .jpeg .jfif .png .bmp .webp .tif .tiff .gif .ppm .pgm .jp2 .avif .heic"
_SAVED_AS_THEY_ARE = ".jpg", ".jpeg", ".png"


class Picture(NamedTuple):
    name: str  # the path as the user gave it, or as it is found below their folder
    path: Path
    drawn_as: Path  # within the pictures' folder, and of no other image


def find_images(given: Sequence[str], output: Path) -> list[Picture]:
    """The images in these files and folders, each once, without pictures drawn into `output`."""
    found: dict[Path, str] = {}
    for each in given:
        if not Path(each).exists():
            raise ConfigError(f"{each} does not exist. Give image files, or folders of them.")
        for path in sorted(Path(each).rglob("*")) if Path(each).is_dir() else [Path(each)]:
            absolute = Path(os.path.abspath(path))
            is_an_image = path.suffix.lower() in _OF_IMAGES.split() and path.name[:2] != "._"
            if is_an_image and not path.is_dir() and output / DRAWN not in absolute.parents:
                found.setdefault(absolute, str(path))
    if not found:
        raise ConfigError(
            f"There is no image in {', '.join(given)}. d2dist looks for {_OF_IMAGES}."
        )
    root = os.path.commonpath([each.parent for each in found])
    return [Picture(name, path, _drawn_as(path.relative_to(root))) for path, name in found.items()]


def _drawn_as(path: Path) -> Path:
    return path if path.suffix.lower() in _SAVED_AS_THEY_ARE else path.with_name(f"{path.name}.png")


class Predictor(NamedTuple):
    model: nn.Module
    mapper: Callable
    workers: int
    classes: Classes
    threshold: float | None
    draw_into: Path | None

    def run(self, pictures: Sequence[Picture]) -> tuple[list[dict], list[str]]:
        """The results and the files that cannot be read, of all ranks, on the main rank."""
        own: Any = list(enumerate(pictures, 1))[comm.get_rank() :: comm.get_world_size()]
        # Without a batch size, the workers call `collate_fn` on each item.
        load = partial(_mapped, self.mapper)
        loader = DataLoader(own, batch_size=None, num_workers=self.workers, collate_fn=load)
        results: list[dict] = []
        problems = []
        shown = tqdm(loader, unit="image", mininterval=1, disable=not comm.is_main_process())
        with inference_context(self.model), torch.no_grad():
            for (number, picture), inputs in zip(own, shown, strict=True):
                if isinstance(inputs, str):
                    problems.append(f"{picture.name}: {inputs}")
                    continue
                (output,) = self.model([inputs])
                results += self._results(number, picture, output)
                if self.draw_into:
                    self._draw(picture, output, self.draw_into / picture.drawn_as)
        parts = comm.gather((results, problems))
        results = sorted((r for part, _ in parts for r in part), key=lambda each: each["image_id"])
        return results, sorted(each for _, part in parts for each in part)

    def _results(self, number: int, picture: Picture, output: dict) -> Iterator[dict]:
        names, ids = dict(enumerate(self.classes["things"])), dict(enumerate(self.classes["ids"]))
        instances = _above(output, self.threshold or 0)
        for each in instances_to_coco_json(instances, number) if instances else ():
            label = each["category_id"]
            own = {"category_id": ids.get(label, label), "category": names.get(label, str(label))}
            yield {**each, **own, "file_name": picture.name}

    def _draw(self, picture: Picture, output: dict, path: Path) -> None:
        import matplotlib
        from detectron2.utils.visualizer import Visualizer  # only this needs OpenCV

        instances = _above(output, _DRAWN_FROM_SCORE if self.threshold is None else self.threshold)
        labels = instances.pred_classes.tolist() if instances else []
        things = self.classes["things"]
        things = [*things, *map(str, range(len(things), max(labels, default=0) + 1))]
        metadata = Metadata(thing_classes=things, stuff_classes=self.classes["stuff"])
        with matplotlib.rc_context({"text.parse_math": False}):  # a name may hold a $
            canvas = Visualizer(read_image(str(picture.path), "RGB"), metadata)
            if "sem_seg" in output and instances is None:
                canvas.draw_sem_seg(output["sem_seg"].argmax(0).cpu())
            if instances:
                canvas.draw_instance_predictions(instances)
            pixels = canvas.output.get_image()
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, quality=90)


def _above(output: dict, score: float) -> Any:
    if (instances := output.get("instances")) is None:
        return None
    return instances[instances.scores >= score].to("cpu")


def _mapped(mapper: Callable, numbered: tuple[int, Picture]) -> Any:
    """The model's input for an image, or what is wrong with its file."""
    number, picture = numbered
    try:
        return mapper({"file_name": str(picture.path), "image_id": number})
    except Exception as error:
        if (problem := problem_behind(error, str(picture.path))) is None:
            raise
        return problem
