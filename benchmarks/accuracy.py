"""AP after equal steps of the stock and the planned loader, over several seeds.

    python benchmarks/accuracy.py class-and-size   # or class, or little
    python benchmarks/accuracy.py FOLDER   # with train.json, val.json and images/, in COCO's format

The first form trains the demo's model from scratch on 16,000 generated images, which fill the
large window. A folder is learnt by the same detector on a pretrained ResNet-18. Each run has one
thread, and time is the CPU time of loading and training. With --ranks, that thread works through
each rank's part of a step in turn, and averages their gradients.
"""

import argparse
import contextlib
import functools
import io
import itertools
import json
import multiprocessing
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.config import LazyConfig, instantiate
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import inference_on_dataset
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import Backbone
from detectron2.solver import LRMultiplier
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage
from tabulate import tabulate

import d2dist
from d2dist.batching.cost import Padding, useful_share
from d2dist.batching.window import explained_by_shape
from d2dist.loader.sizes import read_boxes
from d2dist.synthetic import draw_dataset

DEMO = Path(__file__).parents[1] / "configs" / "demo.py"
EVALUATIONS = 10
# How each set is drawn, and the short edges to train at. The name says what shape correlates with.
GENERATED: dict[str, tuple[dict[str, Any], tuple[int, ...]]] = {
    "class-and-size": ({"bias": 0.8, "varied": False}, (64, 96, 128)),
    "class": ({"bias": 0.8, "varied": True}, (80, 96, 112, 128)),
    "little": ({"bias": 0.2, "varied": True}, (80, 96, 112, 128)),
}


class ResNet18(Backbone):
    def __init__(self) -> None:
        import timm

        super().__init__()
        net = timm.create_model("resnet18.a1_in1k", True, features_only=True, out_indices=(2, 3, 4))
        self.net = FrozenBatchNorm2d.convert_frozen_batchnorm(net)
        for name, parameter in self.net.named_parameters():
            parameter.requires_grad = name.startswith(("layer3", "layer4"))
        self._out_features = ["res3", "res4", "res5"]
        self._out_feature_channels = {"res3": 128, "res4": 256, "res5": 512}
        self._out_feature_strides = {"res3": 8, "res4": 16, "res5": 32}

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(zip(self._out_features, self.net(images), strict=True))


def configure(data: str, ranks: int = 1) -> Any:
    cfg = LazyConfig.load(str(DEMO))
    if ranks > 1:  # a rank has too few images for batch statistics
        for part in (cfg.model.backbone.bottom_up.stem, *cfg.model.backbone.bottom_up.stages):
            part.norm = functools.partial(torch.nn.GroupNorm, 4)
    train, test = cfg.dataloader.train, cfg.dataloader.test
    train.num_workers = 0
    train.dataset.names, test.dataset.names = "train", "val"
    if data in GENERATED:
        drawing, short_edges = GENERATED[data]
        for name, count, seed in [("train", 16_000, 2), ("val", 400, 3)]:
            folder = draw_dataset(f"datasets/{data}_{name}", count, seed=seed, **drawing)
            register_coco_instances(name, {}, str(folder / "annotations.json"), str(folder))
        train.mapper.augmentations[0].short_edge_length = short_edges
        test.mapper.augmentations[0].short_edge_length = 96
        cfg.train.max_iter = 2000
        return cfg
    for name in ("train", "val"):
        register_coco_instances(name, {}, f"{data}/{name}.json", f"{data}/images")
    classes = len(json.loads(Path(data, "train.json").read_text())["categories"])
    cfg.model.update(num_classes=classes, pixel_mean=[123.675, 116.28, 103.53])
    cfg.model.backbone.bottom_up = L(ResNet18)()
    cfg.model.anchor_generator.aspect_ratios = [0.67, 1.5]
    cfg.model.head.num_anchors = 4
    train.mapper.image_format = "RGB"
    train.mapper.augmentations[0].update(short_edge_length=(80, 96, 112, 128), max_size=224)
    test.mapper.augmentations[0].update(short_edge_length=112, max_size=224)
    cfg.optimizer = model_zoo.get_config("common/optim.py").SGD
    cfg.optimizer.lr, cfg.train.max_iter = 0.005, 300
    return cfg


def steps_from(loader: str, node: Any, ranks: int) -> Iterator[list[list[dict]]]:
    """Every rank's batch, for each step. `loader` is "stock", "default", or a window in steps."""
    size = node.total_batch_size // ranks
    if (
        loader == "stock"
    ):  # its ranks never look at each other, so one's batches can be dealt to all
        node.total_batch_size = size
        batches = iter(instantiate(node))
        return ([next(batches) for _ in range(ranks)] for _ in itertools.count())
    node._target_ = d2dist.build_train_loader
    node.window_steps = None if loader == "default" else int(loader)
    return ([step[n * size : (n + 1) * size] for n in range(ranks)] for step in instantiate(node))


def run(data: str, ranks: int, loader: str, seed: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    cfg = configure(data, ranks)
    seed_all_rng(seed)
    model = cfg.optimizer.params.model = instantiate(cfg.model)
    model.to(memory_format=torch.channels_last)  # faster on a CPU
    optimizer, steps = instantiate(cfg.optimizer), cfg.train.max_iter
    schedule = LRMultiplier(optimizer, instantiate(cfg.lr_multiplier), steps)
    upcoming = steps_from(loader, cfg.dataloader.train, ranks)
    curve, shapes, seconds = [], [], 0.0
    with EventStorage():
        for step in range(1, steps + 1):
            start = time.process_time()
            batches = next(upcoming)
            optimizer.zero_grad()
            for batch in batches:
                (torch.stack(list(model(batch).values())).sum() / ranks).backward()
            optimizer.step()
            schedule.step()
            seconds += time.process_time() - start
            shapes.append([[sample["image"].shape[1:] for sample in batch] for batch in batches])
            if step % (steps // EVALUATIONS) == 0:
                test, evaluator = (
                    instantiate(cfg.dataloader.test),
                    instantiate(cfg.dataloader.evaluator),
                )
                curve.append((seconds, inference_on_dataset(model, test, evaluator)["bbox"]["AP"]))
    return {"loader": loader, "curve": curve, "share": useful_share(np.array(shapes), Padding(32))}


def run_quietly(job: tuple[str, int, str, int]) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()):
        result = run(*job)
    print(f"{job}: {json.dumps(result)}", flush=True)
    return result


def explained(data: str) -> str:
    node = configure(data).dataloader.train
    node.update(_target_=d2dist.build_train_loader, seed=0)
    dicts, planner = instantiate(node.dataset), instantiate(node).planner
    fits = explained_by_shape(planner.order, planner.grouping, lambda n: read_boxes(dicts[n]))
    return (
        f"Shape explains {fits['sizes']:.0%} of the sizes and {fits['classes']:.0%} of the "
        f"classes. The default window is {planner.window_steps}."
    )


def summarise(results: list[dict[str, Any]], loaders: list[str]) -> str:
    runs = {name: [each for each in results if each["loader"] == name] for name in loaders}
    curves = {name: np.nan_to_num([each["curve"] for each in runs[name]]) for name in loaders}
    stock = curves["stock"][:, -1, 1]
    rows = []
    for name, curve in curves.items():
        final, mean = curve[:, -1, 1], curve.mean(axis=0)
        reached = mean[mean[:, 1] >= stock.mean() - 1e-9, 0]
        error = np.sqrt(sum(each.var(ddof=1) / len(each) for each in (final, stock)))
        gain = f"{final.mean() - stock.mean():+.1f} ± {error:.1f}"
        rows.append(
            {
                "loader": name,
                "AP ± s.d.": f"{final.mean():.1f} ± {final.std(ddof=1):.1f}",
                "against stock ± s.e.": "" if name == "stock" else gain,
                "useful share": f"{np.mean([each['share'] for each in runs[name]]):.3f}",
                "all steps, s": f"{mean[-1, 0]:.0f}",
                "to stock's final AP, s": f"{reached[0]:.0f}" if len(reached) else "not reached",
            }
        )
    return tabulate(rows, headers="keys", tablefmt="github")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--ranks", type=int, default=1, choices=(1, 2, 4, 8))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--windows", nargs="*", default=[], help="to try beside the default")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    args = parser.parse_args()
    print(explained(args.data), flush=True)
    loaders = ["stock", "default", *args.windows]
    jobs = [(args.data, args.ranks, name, seed) for seed in range(args.seeds) for name in loaders]
    with multiprocessing.get_context("spawn").Pool(args.jobs, maxtasksperchild=1) as pool:
        print(summarise(pool.map(run_quietly, jobs, chunksize=1), loaders))


if __name__ == "__main__":
    main()
