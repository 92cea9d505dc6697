"""A config whose weights come out the same on any machine, since its arithmetic never rounds.

The weights depend on every image's id and shape, on each rank's three random generators, buffer
and counter, and on the optimizer's momentum. The last rank sends itself USR1 in step $STOP_AT.
"""

import os
import random
import signal

import detectron2.data.transforms as T
import numpy as np
import torch
from detectron2.config import LazyCall as L
from detectron2.data import (
    DatasetCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from detectron2.evaluation import DatasetEvaluators
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from fvcore.common.param_scheduler import MultiStepParamScheduler
from omegaconf import OmegaConf

DatasetCatalog.register(
    "blank",
    lambda: [
        {"file_name": f"{n}.jpg", "image_id": n, "height": 20 + n * 7 % 23, "width": 20 + n % 17}
        for n in range(44)
    ],
)


class Mapper:
    def __init__(self):
        self.augmentations = [T.ResizeShortestEdge((16, 24, 32), sample_style="choice")]

    def __call__(self, record):
        blank = np.zeros((record["height"], record["width"], 3), np.uint8)
        image, _ = T.apply_transform_gens(self.augmentations, blank)
        return {**record, "image": torch.zeros(3, *image.shape[:2])}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(8, dtype=torch.float64))
        self.register_buffer("id_sum", torch.zeros((), dtype=torch.int64))
        self.pixels = 0

    def forward(self, batch):
        if not self.training:
            return [{}] * len(batch)
        due = str(get_event_storage().iter) == os.environ.get("STOP_AT")
        if due and comm.get_rank() == comm.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        ids, (_, height, width) = [each["image_id"] for each in batch], batch[0]["image"].shape
        self.id_sum += sum(ids)
        self.pixels += height * width
        draws = [random.randrange(99), np.random.randint(99), int(torch.randint(99, ()))]
        gradient = [ids[0], ids[-1], width, int(self.id_sum), self.pixels, *draws]
        return {"loss": (self.weight * torch.tensor(gradient, dtype=torch.float64)).sum()}


model = L(Model)()
optimizer = L(torch.optim.SGD)(params=L(lambda model: model.parameters())(), lr=0.25, momentum=0.5)
lr_multiplier = L(MultiStepParamScheduler)(values=[1.0, 0.5], milestones=[9], num_updates=16)

dataloader = OmegaConf.create()
dataloader.train = L(build_detection_train_loader)(
    dataset=L(get_detection_dataset_dicts)(names="blank"),
    mapper=L(Mapper)(),
    total_batch_size=4,
    num_workers=2,
)
dataloader.test = L(build_detection_test_loader)(
    dataset=L(get_detection_dataset_dicts)(names="blank"), mapper=L(Mapper)()
)
dataloader.evaluator = L(DatasetEvaluators)(evaluators=[])

train = dict(
    output_dir="output",
    init_checkpoint="",
    max_iter=16,
    ddp=dict(broadcast_buffers=False),
    checkpointer=dict(period=100),
    eval_period=0,
    log_period=2,
    device="cpu",
    seed=5,
)
