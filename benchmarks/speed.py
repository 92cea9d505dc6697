"""Training speed on 2 CPU ranks x 4, beside stock's, and what watching for a stop costs.

Stock is its own loader and `SimpleTrainer`, and d2dist has its defaults. They take turns, so that a
noisy machine affects both. Speed counts real pixels, since steps differ in size.
"""

import argparse
import itertools
import statistics
import time
from typing import Any

import detectron2.data.transforms as T
import torch
from detectron2.config import instantiate
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.engine import SimpleTrainer
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from passes import build_model
from workloads import WIDE, demo_with_group_norm, photographs, resize

import d2dist
from d2dist import signals
from d2dist.distributed.step_message import exchange
from d2dist.preemption.stopper import Stopper
from d2dist.settings import PreemptionSettings


class Contestant:
    def __init__(self, kind: Any, model: Any, loader: Any) -> None:
        self.seconds = self.pixels = 0.0
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
        self.trainer = kind(model, loader, optimizer)

    def step(self) -> None:
        with self.trainer.model.register_forward_pre_hook(self._count):
            start = time.perf_counter()
            self.trainer.run_step()
            self.seconds += time.perf_counter() - start

    def _count(self, _: Any, inputs: tuple) -> None:
        self.pixels += sum(each["image"][0].numel() for each in inputs[0])


def race(model: Any, dicts: list[dict], augmentation: Any, steps: int) -> str:
    mapper = DatasetMapper(
        True,
        augmentations=[augmentation, T.RandomFlip()],
        image_format="BGR",
        use_instance_mask=hasattr(model.module, "roi_heads"),
    )
    # With no workers, all the cost of loading and planning is inside the timed step.
    data: dict[str, Any] = {"dataset": dicts, "mapper": mapper, "total_batch_size": 8}
    stock = Contestant(SimpleTrainer, model, build_detection_train_loader(**data))
    ours = Contestant(d2dist.Trainer, model, d2dist.build_train_loader(**data))
    for each in (stock, ours):
        each.step()
        each.seconds = each.pixels = 0
    for each in itertools.islice(itertools.cycle([stock, ours, ours, stock]), 2 * steps):
        each.step()
    old, new = (sum(comm.all_gather(each.pixels)) / each.seconds / 1e6 for each in (stock, ours))
    size = ours.trainer.data_loader.split.size
    return (
        f"stock {old:.3f} Mpx/s, d2dist {new:.3f} Mpx/s (micro-batches: {size}): {new / old:.2f}x"
    )


def watching(model: Any, cfg: Any) -> str:
    demo = Contestant(SimpleTrainer, model, instantiate(cfg.dataloader.train))
    costs = []
    with Stopper(None, PreemptionSettings()):
        for _ in range(200):
            demo.step()
            start = time.perf_counter()
            exchange(stop_signal=signals.received() or 0)
            costs.append(time.perf_counter() - start)
    # The rank that comes first waits for the other, as it would in the next step anyway.
    cost = statistics.mean(map(min, *comm.all_gather(costs)))
    step = demo.seconds / len(costs)
    return f"{1000 * cost:.2f} ms of the demo's {1000 * step:.0f} ms step: {cost / step:.2%}"


def main(args: argparse.Namespace) -> None:
    cfg = demo_with_group_norm()
    small = d2dist.create_ddp_model(instantiate(cfg.model))
    dicts, steps = photographs(args.annotations, args.images, cfg.model.num_classes), args.steps
    with EventStorage():
        print("small RetinaNet, 480-800:", race(small, dicts, resize(WIDE), steps))
        print("small RetinaNet, all 256 x 256:", race(small, dicts, T.Resize(256), 3 * steps))
        print("small RetinaNet, 96-160:", race(small, dicts, resize((96, 128, 160)), 3 * steps))
        print("watching for a stop:", watching(small, cfg))
        large = d2dist.create_ddp_model(build_model("mask_rcnn_R_50", good_proposals=False))
        halved = resize(tuple(edge // 2 for edge in WIDE), 666)
        print("Mask R-CNN R50, 240-400:", race(large, dicts, halved, steps // 5))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", help="a COCO annotation file")
    parser.add_argument("images", help="the folder of its photographs")
    parser.add_argument("--steps", type=int, default=40)
    d2dist.launch(main, 2, args=(parser.parse_args(),), device="cpu", quiet_ranks=True)
