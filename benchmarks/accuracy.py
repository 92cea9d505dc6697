"""AP after equal steps of stock detectron2 and of d2dist, on real CPU ranks, over several seeds.

    python benchmarks/accuracy.py class-and-size   # or little
    python benchmarks/accuracy.py FOLDER   # with train.json, val.json and images/, in COCO's format

The first form trains the demo's model from scratch on 16,000 generated images. A folder is learnt
by the same detector on a pretrained ResNet-18. Stock is its own loader and `SimpleTrainer`.
d2dist has its default steps, and every speed-up that suits the model.
"""

import argparse
import contextlib
import io
import json
import logging
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.config import instantiate
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import LRScheduler, SimpleTrainer
from detectron2.evaluation import inference_on_dataset
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem, ResNet
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from tabulate import tabulate
from workloads import demo_with_group_norm

import d2dist
from d2dist.settings import SPEEDUPS
from d2dist.synthetic import draw_dataset

# How each set is drawn, and the short edges to train at. The name says what shape correlates with.
GENERATED: dict[str, tuple[dict[str, Any], tuple[int, ...]]] = {
    "class-and-size": ({"bias": 0.8, "varied": False}, (64, 96, 128)),
    "little": ({"bias": 0.2, "varied": True}, (80, 96, 112, 128)),
}


def resnet18() -> ResNet:
    """timm's pretrained weights in detectron2's own ResNet, with FrozenBN, as a recipe has it."""
    import timm

    stages = ResNet.make_default_stages(18, BasicBlock, norm="FrozenBN")
    net = ResNet(BasicStem(norm="FrozenBN"), stages, None, ["res3", "res4", "res5"], freeze_at=3)
    weights = {}
    for key, value in timm.create_model("resnet18.a1_in1k", True).state_dict().items():
        key = re.sub(r"layer(\d)", lambda found: f"res{int(found[1]) + 1}", key)
        key = re.sub(r"bn(\d)", r"conv\1.norm", key).replace("downsample.0", "shortcut")
        weights[re.sub(r"^conv", "stem.conv", key).replace("downsample.1", "shortcut.norm")] = value
    net.load_state_dict({key: weights[key] for key in net.state_dict()})
    return net


def register(data: str) -> None:
    for name, count, seed in [("train", 16_000, 2), ("val", 400, 3)]:
        if data in GENERATED:
            folder = draw_dataset(f"datasets/{data}_{name}", count, seed=seed, **GENERATED[data][0])
            register_coco_instances(name, {}, str(folder / "annotations.json"), str(folder))
        else:
            register_coco_instances(name, {}, f"{data}/{name}.json", f"{data}/images")


def configure(data: str) -> Any:
    cfg = demo_with_group_norm()
    train, test = cfg.dataloader.train, cfg.dataloader.test
    train.num_workers = 0
    train.dataset.names, test.dataset.names = "train", "val"
    if data in GENERATED:
        train.mapper.augmentations[0].short_edge_length = GENERATED[data][1]
        test.mapper.augmentations[0].short_edge_length = 96
        cfg.train.max_iter = 1000
        return cfg
    classes = len(json.loads(Path(data, "train.json").read_text())["categories"])
    cfg.model.update(num_classes=classes, pixel_mean=[123.675, 116.28, 103.53])
    cfg.model.backbone.bottom_up = L(resnet18)()
    cfg.model.anchor_generator.aspect_ratios = [0.67, 1.5]
    cfg.model.head.num_anchors = 4
    train.mapper.image_format = "RGB"
    train.mapper.augmentations[0].update(short_edge_length=(80, 96, 112, 128), max_size=224)
    test.mapper.augmentations[0].update(short_edge_length=112, max_size=224)
    cfg.optimizer = model_zoo.get_config("common/optim.py").SGD
    cfg.optimizer.lr, cfg.train.max_iter = 0.005, 300
    return cfg


def run(data: str, contestant: str, seed: int) -> dict[str, float]:
    """`contestant` is "stock", "d2dist", or a window in steps."""
    cfg = configure(data)
    seed_all_rng(100 * seed + comm.get_rank())
    model = cfg.optimizer.params.model = instantiate(cfg.model)
    node = cfg.dataloader.train
    kind: Any = SimpleTrainer
    if contestant != "stock":
        node._target_, kind = d2dist.build_train_loader, partial(d2dist.Trainer, speedups=SPEEDUPS)
        node.window_steps = None if contestant == "d2dist" else int(contestant)
    ddp = d2dist.create_ddp_model(model, **cfg.train.ddp)
    trainer = kind(ddp, instantiate(node), instantiate(cfg.optimizer))
    scheduler = LRScheduler(scheduler=instantiate(cfg.lr_multiplier))
    trainer.register_hooks([scheduler, d2dist.UsefulShare(cfg.train.max_iter)])
    trainer.train(0, cfg.train.max_iter)
    test, evaluator = instantiate(cfg.dataloader.test), instantiate(cfg.dataloader.evaluator)
    scores = inference_on_dataset(model, test, evaluator)
    if not comm.is_main_process():
        return {}
    share = trainer.storage.history("useful_share").latest()
    return {"AP": float(np.nan_to_num(scores["bbox"]["AP"])), "share": share}


def summarise(results: dict[str, list[dict[str, float]]]) -> str:
    scores = {name: np.array([each["AP"] for each in runs]) for name, runs in results.items()}
    rows, stock = [], scores["stock"]
    for name, own in scores.items():
        error = np.sqrt(sum(each.var(ddof=1) / len(each) for each in (own, stock)))
        gain = f"{own.mean() - stock.mean():+.1f} ± {error:.1f}"
        rows.append(
            {
                "steps": name,
                "AP of each seed": ", ".join(f"{each:.1f}" for each in own),
                "mean": f"{own.mean():.1f}",
                "against stock ± s.e.": "" if name == "stock" else gain,
                "useful share": f"{np.mean([each['share'] for each in results[name]]):.2f}",
            }
        )
    return tabulate(rows, headers="keys", tablefmt="github")


def main(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    register(args.data)
    results: dict[str, list] = {name: [] for name in ["stock", "d2dist", *args.windows]}
    for seed in range(args.seeds):
        for name, runs in results.items():
            with contextlib.redirect_stdout(io.StringIO()):  # pycocotools talks
                runs.append(run(args.data, name, seed))
            print(f"{name}, seed {seed}: {json.dumps(runs[-1])}", flush=True)
    if comm.is_main_process():
        print(summarise(results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--ranks", type=int, default=4, choices=(1, 2, 4, 8))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--windows", nargs="*", default=[], help="to try beside the default")
    arguments = parser.parse_args()
    d2dist.launch(main, arguments.ranks, args=(arguments,), device="cpu", quiet_ranks=True)
