"""A config that knows nothing of d2dist, whose steps take milliseconds.

Its model uses every global generator, has per-rank state, and traces what it sees. It takes the
faults of faults.py at a step, a sample, the dataset's loading and the evaluation.
"""

import os
import random
import time
import zlib

import detectron2.data.transforms as T
import numpy as np
import torch
from detectron2.config import LazyCall as L
from detectron2.data import (
    DatasetCatalog,
    DatasetMapper,
    build_detection_test_loader,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from detectron2.data.datasets import load_coco_json
from detectron2.evaluation import DatasetEvaluator
from detectron2.solver import get_default_optimizer_params
from detectron2.structures import ImageList
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from fvcore.common.param_scheduler import CosineParamScheduler
from omegaconf import OmegaConf
from torch import nn

from tests.programs.faults import act, planned, trace

_folder = os.path.join(os.environ["DETECTRON2_DATASETS"], "tiny")
_world_size = comm.get_world_size()


class ActingMapper(DatasetMapper):
    calls = 0  # in this process

    def __call__(self, record):
        self.calls += 1
        act(f"sample {self.calls}")
        return super().__call__(record)


def _load():
    act("dataset")
    return load_coco_json(os.path.join(_folder, "annotations.json"), _folder, "tiny")


DatasetCatalog.register("tiny", _load)  # fails if this file is loaded twice
DatasetCatalog.register("nothing", list)


class Toy(nn.Module):
    size_divisibility = 8

    def __init__(self, step_s, total=None):
        super().__init__()
        if total:
            trace("built", total=total)
        self.step_s, self.normalizer = step_s, 1.0
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU())
        # Over 1 MB, so that DDP has more than one bucket to arrange.
        self.head = nn.Sequential(
            nn.Linear(8, 550), nn.Dropout(0.3), nn.Linear(550, 550), nn.Tanh(), nn.Linear(550, 1)
        )

    def forward(self, batch):
        images = ImageList.from_tensors([each["image"] / 255 for each in batch], 8).tensor
        images = images.to(self.head[0].weight.device)
        guesses = self.head(self.features(images).mean((2, 3)))[:, 0]
        if not self.training:
            return guesses.tolist()
        iteration = get_event_storage().iter
        trace(
            "step",
            iteration=iteration,
            first_slot=comm.get_rank() * len(batch),
            samples=[
                [d["image_id"], zlib.crc32(d["image"].cpu().numpy().tobytes())] for d in batch
            ],
            world_size=_world_size,
            pid=os.getpid(),
            slurm_cpus=int(os.environ.get("SLURM_CPUS_ON_NODE", 0)),
        )
        action = act(f"step {iteration}")
        time.sleep(self.step_s)
        counts = torch.tensor([len(each["instances"]) for each in batch], device=images.device)
        self.normalizer = 0.9 * self.normalizer + 0.1 * np.mean(counts.tolist())
        guesses = guesses / self.normalizer
        if action == "NaN loss":
            guesses = guesses * torch.nan
        elif action == "NaN gradient":
            guesses = guesses + (self.head[0].weight * 0).sum().sqrt()
        return {"loss": (guesses - counts - np.random.rand() - random.random()).square().mean()}


class Evaluator(DatasetEvaluator):
    def reset(self):
        self.total = 0.0

    def process(self, inputs, outputs):
        self.total += sum(outputs)

    def evaluate(self):
        totals = comm.gather(self.total)
        if not comm.is_main_process():
            return None
        act("evaluation")
        trace("evaluated")
        return {"toy": {"score": sum(totals)}}


model = L(Toy)(step_s=0.0)
optimizer = L(torch.optim.Adamax)(
    params=L(get_default_optimizer_params)(), lr=0.002, betas=(0.9, 0.99)
)
lr_multiplier = L(CosineParamScheduler)(start_value=1.0, end_value=0.1)

step_lr = L(torch.optim.lr_scheduler.StepLR)(step_size=3, gamma=0.7)

dataloader = OmegaConf.create()
dataloader.train = L(build_detection_train_loader)(
    dataset=L(get_detection_dataset_dicts)(names="tiny"),
    mapper=L(ActingMapper if any("sample" in place for place in planned()) else DatasetMapper)(
        is_train=True,
        augmentations=[
            L(T.ResizeShortestEdge)(short_edge_length=(24, 32, 40), sample_style="choice"),
            L(T.RandomFlip)(),
        ],
        image_format="BGR",
    ),
    total_batch_size=6,
    num_workers=2,
)
dataloader.test = L(build_detection_test_loader)(
    dataset=L(get_detection_dataset_dicts)(names="tiny"),
    mapper=L(DatasetMapper)(is_train=False, augmentations=[], image_format="BGR"),
    num_workers=1,
)
dataloader.evaluator = L(Evaluator)()

train = dict(
    output_dir=os.path.abspath("out"),
    init_checkpoint="",
    max_iter=20,
    amp=dict(enabled=False),
    ddp=dict(broadcast_buffers=False, find_unused_parameters=False, fp16_compression=False),
    checkpointer=dict(period=8, max_to_keep=100),
    eval_period=10,
    log_period=4,
    device="cpu",
    seed=5,
)
