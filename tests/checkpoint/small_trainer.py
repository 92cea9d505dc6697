"""Builds a small trainer with its checkpointer in the test's process, and saves it."""

import numpy as np
import torch
from detectron2.engine import HookBase, SimpleTrainer

from d2dist import Checkpointer, build_train_loader


class Counter(HookBase):
    count = np.int64(0)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def build(folder, kind=Checkpointer, total_batch_size=2, window_steps=None, count=12, **options):
    model = torch.nn.Linear(2, 1)
    records = [{"height": 10 + n, "width": 40 - n} for n in range(count)]
    loader = build_train_loader(
        records, mapper=None, total_batch_size=total_batch_size, window_steps=window_steps
    )
    trainer = SimpleTrainer(model, loader, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    trainer.register_hooks([hook := Counter()])
    return kind(model, str(folder), trainer=trainer, **options), trainer, hook


def save(folder, iteration=4, **options):
    checkpointer, trainer, hook = build(folder, **options)
    checkpointer.resume_or_load("")
    trainer.model(torch.ones(2)).backward()
    trainer.optimizer.step()
    trainer.iter, hook.count = iteration, np.int64(iteration)
    checkpointer.save_together(f"model_{iteration:07d}")
    return trainer
