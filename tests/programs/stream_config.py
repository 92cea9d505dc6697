"""tiny_config.py on an endless stream, which splits itself if `split` is set."""

import itertools

from detectron2.config import LazyCall as L
from detectron2.data import DatasetCatalog
from detectron2.utils import comm
from torch.utils.data import IterableDataset, get_worker_info

from .tiny_config import dataloader, lr_multiplier, model, optimizer, train


class Stream(IterableDataset):
    def __init__(self, split):
        self.records, self.split = DatasetCatalog.get("tiny"), split

    def __iter__(self):
        records, worker = self.records, get_worker_info()
        if self.split:
            records = records[comm.get_rank() :: comm.get_world_size()][
                worker.id :: worker.num_workers
            ]
        return itertools.cycle(records)


dataloader.train.dataset = L(Stream)(split=False)
dataloader.train.aspect_ratio_grouping = False
