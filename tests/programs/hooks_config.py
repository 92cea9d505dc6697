"""tiny_config.py with scripted scores, and with hooks and writers that have something to lose."""

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyCall as L
from detectron2.data import build_detection_test_loader
from detectron2.engine import HookBase, hooks
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, get_event_storage

from tests.programs.faults import act, trace

from .tiny_config import Evaluator, dataloader, lr_multiplier, model, optimizer, train

SCORES = {3: 10.0, 7: 50.0, 11: 20.0, 15: 60.0, 6: 90.0}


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
        self.weight, self.stride = model.head[0].bias, stride
        self.counts = torch.full((2**19,), comm.get_rank())  # as large as a memory bank

    def after_step(self):
        self.counts += self.stride
        self.weight.data += 1e-4 * sum(comm.all_gather(int(self.counts[0]) * torch.rand(1).item()))

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


class Decay(HookBase):
    """It uses the latest score and loss in every step."""

    def after_step(self):
        next(self.trainer.model.parameters()).data *= 1 - 1e-4 * _signal(self.trainer.storage)


def _signal(storage):
    loss = storage.history("total_loss").latest() if comm.is_main_process() else 0
    return comm.all_gather(storage.latest().get("toy/scripted", [0])[0] + loss)[0]


class TwoHalves(HookBase):
    factor = 1.0

    def before_step(self):
        self.factor = 0.999

    def after_step(self):
        next(self.trainer.model.parameters()).data *= self.factor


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
            eval_period=4, val_metric="toy/scripted", mode="max", file_prefix="stock_best"
        ),
        L(Decay)(),
        L(TwoHalves)(),
        L(Noise)(model="${model}", stride=1),
        L(Noise)(stride=3),
        L(hooks.PreciseBN)(period=4, data_loader="${dataloader.train}", num_iter=2),
    ],
    on_main_rank=[
        L(hooks.BestCheckpointer)(
            eval_period=4,
            val_metric="toy/scripted",
            mode="max",
            checkpointer=L(DetectionCheckpointer)(model="${model}", save_dir="${train.output_dir}"),
        )
        if comm.is_main_process()
        else None
    ],
    writers=[L(Lines)()],
)
train.update(eval_period=4, log_period=3)
