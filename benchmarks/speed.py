"""Training speed on 2 CPU ranks x 4, beside stock's, with d2dist's defaults and with the trial.

Stock is its own loader and `SimpleTrainer`.
"""

import argparse
from functools import partial
from typing import Any

import detectron2.data.transforms as T
from detectron2.config import instantiate
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.engine import SimpleTrainer
from detectron2.utils.events import EventStorage
from models import build_model
from race import Contestant, race
from workloads import WIDE, demo_with_group_norm, photographs, resize

import d2dist

# Whether the model is Mask R-CNN R50 and not the small RetinaNet, the resize, and the steps.
WORKLOADS = {
    "small": (False, lambda: resize(WIDE), 40),
    "small-256": (False, lambda: T.Resize(256), 120),
    "small-96-160": (False, lambda: resize((96, 128, 160)), 120),
    "mask-rcnn": (True, lambda: resize(tuple(edge // 2 for edge in WIDE), 666), 8),
}


def compare(name: str, dicts: list[dict]) -> None:
    is_large, augmentation, steps = WORKLOADS[name]
    if is_large:
        model = build_model("mask_rcnn_R_50", good_proposals=False)
    else:
        model = instantiate(demo_with_group_norm().model)
    model, augmentations = d2dist.create_ddp_model(model), [augmentation(), T.RandomFlip()]
    mapper = DatasetMapper(
        True, augmentations=augmentations, image_format="BGR", use_instance_mask=is_large
    )
    # With no workers, all the cost of loading is inside the timed step.
    data: dict[str, Any] = {"dataset": dicts, "mapper": mapper, "total_batch_size": 8}
    stock = Contestant(SimpleTrainer, model, build_detection_train_loader(**data))
    ours = {
        label: Contestant(
            partial(d2dist.Trainer, trial=trial), model, d2dist.build_train_loader(**data, seed=0)
        )
        for label, trial in [("default", False), ("trial", True)]  # the CPU has none by default
    }
    race({"stock": stock, **ours}, steps)
    print(f"{name}, stock: {(usual := stock.megapixels_per_s):.3f} Mpx/s")
    for label, each in ours.items():
        speed = each.megapixels_per_s
        print(f"{name}, {label}: {speed:.3f} Mpx/s, {speed / usual:.2f}x, with {each.choices}")


def main(args: argparse.Namespace) -> None:
    dicts = photographs(args.annotations, args.images, demo_with_group_norm().model.num_classes)
    with EventStorage():
        for name in args.only:
            compare(name, dicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", help="a COCO annotation file")
    parser.add_argument("images", help="the folder of its photographs")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    d2dist.launch(main, 2, args=(parser.parse_args(),), device="cpu", quiet_ranks=True)
