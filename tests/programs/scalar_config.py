"""A config with no images, whose checkpoints show which LABEL trained each of their steps.

It takes the faults of faults.py at a step. $DRIFT makes a resume inexact.
"""

import json
import math
import os

import torch
from detectron2.config import LazyCall as L
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from detectron2.engine import BestCheckpointer, HookBase
from detectron2.evaluation import DatasetEvaluator
from detectron2.solver import get_default_optimizer_params
from detectron2.utils.events import get_event_storage
from fvcore.common.param_scheduler import LinearParamScheduler

from tests.programs.faults import act, trace

LABEL = 1


class Scalar(torch.nn.Module):
    def __init__(self, label, token=None):
        super().__init__()
        self.label, self.weight = label, torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("labels", torch.zeros(40, dtype=torch.int64))

    def forward(self, batch):
        if not self.training:
            return [math.sin(1000 * self.weight.item())]
        self.labels[iteration := get_event_storage().iter] = self.label
        trace("step", iteration=iteration, label=self.label)
        act(f"step {iteration}")
        return {"loss": (self.weight - 3 - float(os.environ.get("DRIFT", 0))).square()}


class Scorer(DatasetEvaluator):
    def __init__(self, folder):
        self.folder = folder

    def process(self, inputs, outputs):
        self.score = outputs[0]

    def evaluate(self):
        with open(f"{self.folder}/d2dist_run.json") as file:
            trace("evaluated", score=self.score, run=json.load(file)["began"])
        return {"toy": {"score": self.score}}


class Notes(HookBase):
    def __init__(self, folder, label):
        self.path, self.label = f"{folder}/notes.txt", label

    def before_step(self):
        with open(self.path, "w") as file:
            print(self.label, self.trainer.iter, os.environ.get("DRIFT"), file=file)


def records():
    return [{"height": 8, "width": 8}] * 2


model = L(Scalar)(label=LABEL)
optimizer = L(torch.optim.SGD)(params=L(get_default_optimizer_params)(), lr=0.01)
lr_multiplier = L(LinearParamScheduler)(start_value=1, end_value=1)
dataloader = dict(
    train=L(build_detection_train_loader)(dataset=L(records)(), mapper=None, total_batch_size=2),
    test=L(build_detection_test_loader)(dataset=L(records)(), mapper=None),
    evaluator=L(Scorer)(folder="${train.output_dir}"),
)
train = dict(
    output_dir="out",
    max_iter=8,
    eval_period=2,
    log_period=2,
    device="cpu",
    seed=1,
    checkpointer=dict(period=5, max_to_keep=2),
    best_checkpoint=dict(metric="toy/score"),
    hooks=[
        L(BestCheckpointer)(eval_period=2, val_metric="toy/score", file_prefix="stock_best"),
        L(Notes)(folder="${train.output_dir}", label="${model.label}"),
    ],
)
