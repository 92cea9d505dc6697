"""tiny_config.py with scripted scores, and with hooks and writers that have something to lose."""

import torch
from detectron2.config import LazyCall as L
from detectron2.data import build_detection_test_loader
from detectron2.engine import HookBase, hooks
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, get_event_storage

from .tiny_config import Evaluator, act, dataloader, lr_multiplier, model, optimizer, trace, train

SCORES = {3: 10.0, 7: 50.0, 11: 20.0, 15: 60.0}


class Scripted(Evaluator):
    def __init__(self, output_dir=None):
        self.output_dir = output_dir

    def evaluate(self):
        iteration = get_event_storage().iter
        act(f"evaluation {iteration}")
        trace("folder", folder=self.output_dir)
        results = super().evaluate()
        return results and {"toy": {**results["toy"], "scripted": SCORES.get(iteration, 5.0)}}


class Noise(HookBase):
    """It changes the weights, by a count of its own and by each rank's generator."""

    def __init__(self, model, stride):  # noqa: F811
        self.weight, self.stride, self.count = model.head[0].bias, stride, comm.get_rank()

    def after_step(self):
        self.count += self.stride
        self.weight.data += 1e-4 * sum(comm.all_gather(self.count * torch.rand(1).item()))

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Decay(HookBase):
    """It uses the latest score in every step."""

    def after_step(self):
        score = comm.all_gather(self.trainer.storage.latest().get("toy/scripted", [0])[0])[0]
        next(self.trainer.model.parameters()).data *= 1 - 1e-4 * score


class Lines(EventWriter):
    def write(self):
        for name, (_, iteration) in get_event_storage().latest().items():
            if name == "toy/scripted":
                trace("written", iteration=iteration)


dataloader.evaluator = L(Scripted)()
optional = dict(
    val_loss=L(build_detection_test_loader)(
        dataset=dataloader.test.dataset, mapper=dataloader.train.mapper, num_workers=2
    ),
    hooks=[
        L(hooks.BestCheckpointer)(
            eval_period=4, val_metric="toy/scripted", file_prefix="stock_best"
        ),
        L(Decay)(),
        L(Noise)(model="${model}", stride=1),
        L(Noise)(stride=3),
        L(hooks.PreciseBN)(period=4, data_loader="${dataloader.train}", num_iter=2),
    ],
    writers=[L(Lines)()],
)
train.update(eval_period=4, log_period=3)
