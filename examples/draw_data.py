"""Draws 200 images of triangles, squares and discs into data/, for the tutorial."""

import json
from pathlib import Path

from d2dist.synthetic import draw_dataset

IN_TRAINING = 160

if Path("data").exists():
    raise SystemExit("data/ exists already. Move it away to draw new images.")
labels = draw_dataset("data/images", 200, edge=192, bias=0) / "annotations.json"
coco = json.loads(labels.read_text())
labels.unlink()
for part, images in [
    ("train", coco["images"][:IN_TRAINING]),
    ("val", coco["images"][IN_TRAINING:]),
]:
    ids = {each["id"] for each in images}
    own = {
        "images": images,
        "annotations": [a for a in coco["annotations"] if a["image_id"] in ids],
    }
    Path(f"data/{part}.json").write_text(json.dumps(coco | own))
    print(f"data/{part}.json lists {len(images)} images in data/images.")
