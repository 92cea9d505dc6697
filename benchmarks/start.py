"""The time from a process's start to the end of its first step, on a COCO file of 100,000 images.

detectron2's lazyconfig_train_net.py takes turns with `d2dist train`, on one rank and one config.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import detectron2
import numpy as np
from PIL import Image

# As in COCO's train2017: the mean counts, and the most common sizes as (width, height).
CLASSES, OBJECTS_AN_IMAGE, POINTS_A_POLYGON = 80, 7.3, 24
SIZES = [(640, 480), (640, 427), (480, 640), (500, 375), (427, 640)]
CONFIG = """
import sys
import time
from pathlib import Path

from detectron2.config import LazyConfig
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import register_coco_instances
from torch.optim.optimizer import register_optimizer_step_post_hook


def _note_the_time_and_exit(*_):
    Path("stepped_at").write_text(str(time.time()))
    sys.exit()


if "shapes_train" not in DatasetCatalog:  # these take the place of the demo's datasets
    register_coco_instances("shapes_train", {{}}, "train.json", "images")
    register_coco_instances("shapes_val", {{}}, "val.json", "images")
    register_optimizer_step_post_hook(_note_the_time_and_exit)

globals().update(LazyConfig.load({demo!r}))
dataloader.train.mapper.use_instance_mask = True
model.num_classes = {classes}
"""


def objects_in(width: int, height: int, random: np.random.Generator) -> list[dict[str, Any]]:
    objects = []
    for _ in range(random.geometric(1 / OBJECTS_AN_IMAGE)):
        size = random.uniform(0.05, 0.5, 2) * (width, height)
        corner = random.uniform(0, 0.5, 2) * (width, height)
        angles = np.sort(random.uniform(0, 2 * np.pi, 3 + random.poisson(POINTS_A_POLYGON - 3)))
        points = corner + size * (1 + np.column_stack([np.cos(angles), np.sin(angles)])) / 2
        objects.append(
            {
                "segmentation": [points.round(2).ravel().tolist()],
                "area": float(size.prod() * np.pi / 4),
                "iscrowd": 0,
                "bbox": [*corner.round(2).tolist(), *size.round(2).tolist()],
                "category_id": int(random.integers(CLASSES)) + 1,
            }
        )
    return objects


def write_coco(path: Path, count: int) -> int:
    """Write a file whose images repeat 2,000 drawn ones. Returns the number of annotations."""
    random, folder = np.random.default_rng(0), path.with_name("images")
    drawn = [objects_in(*SIZES[n % len(SIZES)], random) for n in range(min(count, 2000))]
    folder.mkdir(exist_ok=True)
    for width, height in SIZES:
        Image.new("RGB", (width, height), "grey").save(folder / f"{width}x{height}.jpg")
    images, annotations = [], []
    for number in range(count):
        width, height = SIZES[number % len(SIZES)]
        name = f"{width}x{height}.jpg"
        images.append({"file_name": name, "height": height, "width": width, "id": number + 1})
        annotations += [{**one, "image_id": number + 1} for one in drawn[number % len(drawn)]]
    for number, annotation in enumerate(annotations, 1):
        annotation["id"] = number
    categories = [{"id": n + 1, "name": f"class {n}"} for n in range(CLASSES)]
    coco = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(coco, separators=(",", ":")))
    return len(annotations)


def write_workload(root: Path, images: int) -> None:
    annotations = write_coco(root / "train.json", images)
    write_coco(root / "val.json", 100)
    demo = Path(__file__).resolve().parents[1] / "configs" / "demo.py"
    (root / "config.py").write_text(CONFIG.format(demo=str(demo), classes=CLASSES))
    megabytes = (root / "train.json").stat().st_size / 1e6
    print(f"{images} images, {annotations} annotations, {megabytes:.0f} MB", flush=True)


def seconds_to_a_step(program: list[str], root: Path) -> float:
    output = f"train.output_dir={tempfile.mkdtemp(dir=root)}"
    command = [sys.executable, *program, "--config-file", "config.py", output]
    stepped_at, start = root / "stepped_at", time.time()
    stepped_at.unlink(missing_ok=True)
    ended = subprocess.run(command, cwd=root, capture_output=True, text=True)
    if not stepped_at.exists():
        sys.exit(f"{' '.join(command)} made no step:\n{ended.stderr}")
    return float(stepped_at.read_text()) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    installed = Path(detectron2.__file__).parents[1] / "tools" / "lazyconfig_train_net.py"
    parser.add_argument("--script", type=Path, default=installed, help="stock's training script")
    args = parser.parse_args()
    if not args.script.is_file():
        sys.exit(f"{args.script} is missing. Give --script from a clone of detectron2.")
    programs = [str(args.script.resolve())], ["-m", "d2dist", "train"]
    with tempfile.TemporaryDirectory() as folder:
        write_workload(root := Path(folder), args.images)
        rounds = []
        for _ in range(args.rounds):
            rounds.append([seconds_to_a_step(program, root) for program in programs])
            print("stock {:.1f} s, d2dist {:.1f} s".format(*rounds[-1]), flush=True)
    stock, own = map(statistics.median, zip(*rounds, strict=True))
    print(f"medians: stock {stock:.1f} s, d2dist {own:.1f} s: {own / stock:.2f}x")


if __name__ == "__main__":
    main()
