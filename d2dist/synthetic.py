"""A small detection dataset that is drawn on the spot, for the demo, tests and benchmarks."""

import json
import math
import random
import shutil
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

CLASSES = ("triangle", "square", "disc")
_CORNERS = (3, 4, 24)
_COLOURS = ((220, 70, 60), (70, 200, 90), (70, 110, 230))
_RATIOS = (0.5, 0.67, 0.75, 1.0, 1.33, 1.5, 2.0)


def draw_dataset(
    folder: str | Path,
    count: int,
    *,
    seed: int = 0,
    edge: int = 128,
    bias: float = 0.8,
    varied: bool = False,
) -> Path:
    """Write `count` images of mixed shapes and their COCO `annotations.json`, unless they exist.

    Many ranks may call this at once.

    Args:
        bias: how often an image's shape decides an object's class, which is otherwise random.
            Tall images then hold triangles, and wide ones discs.
        varied: make the largest objects about ten times as wide as the smallest, instead of twice.
    """
    folder = Path(folder)
    if (folder / "annotations.json").exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    rng = random.Random(seed)
    images = []
    annotations: list[dict] = []
    for number in range(1, count + 1):
        image, objects = _draw_image(rng, edge, bias, varied)
        name = f"{number:06d}.jpg"
        image.save(draft / name, quality=90)
        width, height = image.size
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        for each in objects:
            annotations.append({"id": len(annotations) + 1, "image_id": number, **each})
    categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)]
    coco = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (draft / "annotations.json").write_text(json.dumps(coco))
    try:
        draft.rename(folder)
    except OSError:
        shutil.rmtree(draft)
        if not (folder / "annotations.json").exists():  # otherwise another rank was first
            raise
    return folder


def _draw_image(
    rng: random.Random, edge: int, bias: float, varied: bool
) -> tuple[Image.Image, list[dict]]:
    ratio = rng.choice(_RATIOS)
    width, height = round(edge * max(1, ratio)), round(edge / min(1, ratio))
    blotches = Image.frombytes("RGB", (5, 5), bytes(rng.randrange(120) for _ in range(75)))
    image = blotches.resize((width, height), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(image)
    usual = 0 if ratio < 0.7 else 2 if ratio > 1.4 else 1
    objects = []
    count = rng.randint(1, 3)
    # Large objects are drawn first, so that they hide no small one.
    spans = sorted((rng.random() for _ in range(count)), reverse=True) if varied else []
    for number in range(count):
        kind = usual if rng.random() < bias else rng.randrange(len(CLASSES))
        radius = edge * (0.05 * 9.6 ** spans[number] if varied else rng.uniform(0.13, 0.25))
        x, y = rng.uniform(radius, width - radius), rng.uniform(radius, height - radius)
        corners, turn = _CORNERS[kind], rng.uniform(0, math.tau)
        angles = [turn + math.tau * corner / corners for corner in range(corners)]
        points = [
            (round(x + radius * math.cos(a), 1), round(y + radius * math.sin(a), 1)) for a in angles
        ]
        pen.polygon(points, fill=tuple(min(255, c + rng.randint(-50, 50)) for c in _COLOURS[kind]))
        xs, ys = zip(*points, strict=True)
        objects.append(
            {
                "category_id": kind + 1,
                "bbox": [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)],
                "segmentation": [[value for point in points for value in point]],
                "area": corners / 2 * radius**2 * math.sin(math.tau / corners),
                "iscrowd": 0,
            }
        )
    return image, objects
