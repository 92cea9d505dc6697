"""What each speed-up does to a pass of Mask R-CNN R50 on the CPU, and the mask targets' speed."""

import argparse
import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from d2dist import Trainer  # isort: skip  # before detectron2, as torch 2.16 needs
from detectron2.data import DatasetMapper
from detectron2.structures import PolygonMasks
from detectron2.utils.events import EventStorage
from models import build_model
from tabulate import tabulate
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import photographs, resize

from d2dist.d2compat import silence_iopath
from d2dist.speedups.mask_targets import SharedPolygons

CHOICES = [[], ["fold_norms"], ["fold_norms", "merge_levels"], ["channels_last"], ["sparse_rpn"]]
_ON_THE_HOST = {"empty", "empty_like", "new_empty", "scalar_tensor", "_unsafe_view"}
_ROIS, _POSITIVE_ROIS = 512, 128


class Counting(TorchDispatchMode):
    """Counts the operators that would launch a kernel on a GPU: all but views and allocations."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not op.is_view and op.__name__.partition(".")[0] not in _ON_THE_HOST
        return op(*args, **(kwargs or {}))


def seconds_of(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare_passes(batch: list[dict], rounds: int) -> str:
    model = build_model("mask_rcnn_R_50", good_proposals=False)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    trainers = [Trainer(model, (), optimizer, speedups=each) for each in CHOICES]
    counts = []
    for trainer in trainers:
        trainer.prepare_model()
        torch.manual_seed(0)
        with Counting() as counting:
            trainer.backward(batch)
        counts.append(counting.count)
    times = [[seconds_of(partial(t.backward, batch)) for t in trainers] for _ in range(rounds)]
    best = list(map(min, zip(*times, strict=True))) or [math.nan] * len(trainers)
    names, ratios = [", ".join(each) or "stock" for each in CHOICES], [best[0] / s for s in best]
    rows = zip(names, counts, best, ratios, strict=True)
    return tabulate(rows, ["speed-ups", "operators", "seconds", "speed"], "github", ".2f")


def compare_mask_targets(samples: list[dict]) -> str:
    """As in a pass: each of an image's RoIs is given an object, and the positive ones are drawn."""
    torch.manual_seed(0)
    selecting = {PolygonMasks: 0.0, SharedPolygons: 0.0}
    drawing = dict(selecting)
    for sample in samples * 5:
        objects, targets = sample["instances"], []
        matched = torch.randint(len(objects), (_ROIS,))
        boxes = objects.gt_boxes.tensor[matched[:_POSITIVE_ROIS]]
        boxes += 0.1 * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2) * torch.randn_like(boxes)
        for kind in selecting:
            start = time.perf_counter()
            masks = kind(objects.gt_masks.polygons)[matched][torch.arange(_POSITIVE_ROIS)]
            selected = time.perf_counter()
            targets.append(masks.crop_and_resize(boxes, 28))
            drawing[kind] += time.perf_counter() - selected
            selecting[kind] += selected - start
        if not torch.equal(*targets):
            raise SystemExit(f"The targets of {sample['file_name']} are not stock's.")
    stock, ours = (1000 * drawing[kind] / len(samples) / 5 for kind in drawing)
    whole = [drawing[kind] + selecting[kind] for kind in drawing]
    return (
        f"drawing an image's mask targets: stock {stock:.1f} ms, d2dist {ours:.1f} ms: "
        f"{stock / ours:.2f}x, bit-equal. With their selection: {whole[0] / whole[1]:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", help="a COCO annotation file")
    parser.add_argument("images", help="the folder of its photographs")
    parser.add_argument("--short-edge", type=int, default=480)
    parser.add_argument("--rounds", type=int, default=2, help="0 only counts the operators")
    args = parser.parse_args()
    silence_iopath()
    torch.set_num_threads(1)
    augmentations = [resize((args.short_edge,))]
    mapper = DatasetMapper(
        True, augmentations=augmentations, image_format="BGR", use_instance_mask=True
    )
    mapped = map(mapper, photographs(args.annotations, args.images, 80))
    samples = list(itertools.islice((each for each in mapped if len(each["instances"])), 50))
    print(compare_mask_targets(samples), flush=True)
    with EventStorage():
        print(compare_passes(samples[:2], args.rounds))


if __name__ == "__main__":
    main()
