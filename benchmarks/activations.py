"""Peak memory of one rank x 16 in micro-batches of 2, beside stock's 1 x 2 and 1 x 16.

Each trains the small RetinaNet on 96 images at 480-800, in a process of its own. The figure is how
far the peak resident memory rises above that of the built model.
"""

import argparse
import functools
import multiprocessing
import os
import resource
from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.engine import SimpleTrainer
from detectron2.utils.env import seed_all_rng
from workloads import WIDE, demo_with_group_norm, photographs, resize

import d2dist

IMAGES = 96


def rise(args: argparse.Namespace, total: int, micro_batch_size: int | None) -> float:
    seed_all_rng(0)
    cfg = demo_with_group_norm()
    model, dicts = instantiate(cfg.model), photographs(args.annotations, args.images, 3)
    mapper = DatasetMapper(True, augmentations=[resize(WIDE)], image_format="BGR")
    build: Any = d2dist.build_train_loader if micro_batch_size else build_detection_train_loader
    ours = functools.partial(d2dist.Trainer, micro_batch_size=micro_batch_size or "auto")
    loader = build(dicts[:IMAGES], mapper=mapper, total_batch_size=total)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    trainer = (ours if micro_batch_size else SimpleTrainer)(model, loader, optimizer)
    with open("/proc/self/statm") as statm:
        before = int(statm.read().split()[1]) * resource.getpagesize()
    trainer.train(0, IMAGES // total)
    return (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", help="a COCO annotation file")
    parser.add_argument("images", help="the folder of its photographs")
    args = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors leave the process
    cases = {"stock, 1 x 2": (2, None), "stock, 1 x 16": (16, None), "d2dist, 1 x 16": (16, 2)}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        found = pool.starmap(rise, [(args, *case) for case in cases.values()], chunksize=1)
    for name, megabytes in zip(cases, found, strict=True):
        print(f"{name}: {megabytes:.0f} MB, {megabytes / found[0]:.2f}x")


if __name__ == "__main__":
    main()
