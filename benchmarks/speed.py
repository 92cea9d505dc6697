"""Training speed of the demo's RetinaNet on 2 CPU ranks x 4, and what watching for a stop costs.

The loaders take turns of a few steps, so that a noisy machine affects both. Speed counts real
pixels, since planned steps differ widely in size.
"""

import argparse
import itertools
import statistics
import time
from pathlib import Path
from typing import Any

import detectron2.data.transforms as T
from detectron2.config import LazyConfig, instantiate
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.data.datasets import load_coco_json
from detectron2.engine import SimpleTrainer
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from workloads import WIDE, resize

import d2dist
from d2dist.preemption.stopper import Stopper
from d2dist.settings import PreemptionSettings

DEMO = Path(__file__).parents[1] / "configs" / "demo.py"


class Contestant:
    def __init__(self, model: Any, optimizer: Any, loader: Any) -> None:
        self.seconds = self.pixels = 0.0
        self.trainer = SimpleTrainer(model, map(self._count, loader), optimizer)

    def _count(self, batch: list[dict]) -> list[dict]:
        self.pixels += sum(each["image"][0].numel() for each in batch)
        return batch

    def step(self) -> None:
        start = time.perf_counter()
        self.trainer.run_step()
        self.seconds += time.perf_counter() - start


def race(model: Any, optimizer: Any, dicts: list[dict], augmentation: Any, steps: int) -> str:
    mapper = DatasetMapper(True, augmentations=[augmentation, T.RandomFlip()], image_format="BGR")
    # With no workers, all the cost of loading and planning is inside the timed step.
    stock, planned = (
        Contestant(model, optimizer, build(dicts, mapper=mapper, total_batch_size=8))
        for build in (build_detection_train_loader, d2dist.build_train_loader)
    )
    for each in (stock, planned):
        each.step()
        each.seconds = each.pixels = 0
    for each in itertools.islice(itertools.cycle([stock, planned, planned, stock]), 2 * steps):
        each.step()
    old, new = (sum(comm.all_gather(each.pixels)) / each.seconds / 1e6 for each in (stock, planned))
    return f"stock {old:.2f} Mpx/s, d2dist {new:.2f} Mpx/s: {new / old:.2f}x"


def watching(model: Any, optimizer: Any, cfg: Any) -> str:
    demo = Contestant(model, optimizer, instantiate(cfg.dataloader.train))
    stopper, costs = Stopper(None, PreemptionSettings()), []
    for _ in range(200):
        demo.step()
        start = time.perf_counter()
        stopper.is_due()
        costs.append(time.perf_counter() - start)
    # The rank that comes first waits for the other, as it would in the next step anyway.
    cost = statistics.mean(map(min, *comm.all_gather(costs)))
    step = demo.seconds / len(costs)
    return f"{1000 * cost:.2f} ms of the demo's {1000 * step:.0f} ms step: {cost / step:.2%}"


def main(args: argparse.Namespace) -> None:
    cfg = LazyConfig.load(str(DEMO))
    cfg.optimizer.update(lr=0.0)
    cfg.optimizer.params.model = model = instantiate(cfg.model)
    optimizer, model = instantiate(cfg.optimizer), d2dist.create_ddp_model(model)
    photographs = load_coco_json(args.annotations, args.images)
    for annotation in itertools.chain(*(each["annotations"] for each in photographs)):
        annotation["category_id"] %= cfg.model.num_classes
    dicts = list(itertools.islice(itertools.cycle(photographs), 16_000))  # one default window
    with EventStorage():
        print("short edge 480-800:", race(model, optimizer, dicts, resize(WIDE), args.steps))
        print("all 256 x 256:", race(model, optimizer, dicts, T.Resize(256), 3 * args.steps))
        print("watching for a stop:", watching(model, optimizer, cfg))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", help="a COCO annotation file")
    parser.add_argument("images", help="the folder of its photographs")
    parser.add_argument("--steps", type=int, default=40)
    d2dist.launch(main, 2, args=(parser.parse_args(),), device="cpu", quiet_ranks=True)
