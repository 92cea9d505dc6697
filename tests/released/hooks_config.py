"""config.py with hooks that change the weights, scripted scores, and a moving average.

The main rank sends itself USR1 in the evaluation after step $STOP_IN_EVALUATION.
"""

import os
import signal
import time

import torch
from detectron2.config import LazyCall as L
from detectron2.engine import HookBase, hooks
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage

import d2dist

from .config import dataloader, lr_multiplier, model, optimizer, train

SCORES = {3: 10.0, 7: 50.0, 11: 20.0, 16: 30.0}


class Scripted(DatasetEvaluator):
    def evaluate(self):
        iteration = get_event_storage().iter
        if not comm.is_main_process():
            return None
        if str(iteration) == os.environ.get("STOP_IN_EVALUATION"):
            os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(60)
        return {"toy": {"score": SCORES[iteration]}}


class AroundTheStep(HookBase):
    """Its `after_step` needs what its `before_step` left."""

    def __init__(self, model):  # noqa: F811
        self.weight = model.weight

    def before_step(self):
        self.shift = 1 + self.trainer.iter

    def after_step(self):
        self.weight.data += self.shift


class Counting(HookBase):
    """Each rank has a count of its own, and draws from its own generator."""

    def __init__(self, model, stride):  # noqa: F811
        self.weight, self.stride, self.count = model.weight, stride, comm.get_rank()

    def after_step(self):
        self.count += self.stride + int(torch.randint(9, ()))
        self.weight.data += sum(comm.all_gather(self.count))

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class AddingTheScore(HookBase):
    def __init__(self, model):  # noqa: F811
        self.weight = model.weight

    def after_step(self):
        score, _ = self.trainer.storage.latest().get("toy/score", (0, None))
        self.weight.data += comm.all_gather(score)[0]


dataloader.evaluator = L(Scripted)()
train.update(eval_period=4, model_ema=dict(enabled=True, decay=0.5))
train.best_checkpoint = dict(metric="toy/score", patience=5)
train.hooks = [
    L(AroundTheStep)(),
    L(Counting)(stride=1),
    L(Counting)(stride=3),
    L(AddingTheScore)(),
    L(hooks.BestCheckpointer)(eval_period=4, val_metric="toy/score", file_prefix="stock_best"),
    L(d2dist.UsefulShare)(period=4),
]
