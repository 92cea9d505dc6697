"""tiny_config.py with a mapper whose stated shapes come to differ between the ranks."""

from detectron2.data import DatasetMapper
from detectron2.utils import comm

from .tiny_config import dataloader, lr_multiplier, model, optimizer, train


class Drifting(DatasetMapper):
    has_drifted = False

    def output_shape(self, height, width):
        return (width, height) if self.has_drifted and comm.get_rank() else (height, width)

    def __call__(self, record):
        self.has_drifted = True
        return super().__call__(record)


dataloader.train.mapper._target_ = Drifting
dataloader.train.num_workers = 0
