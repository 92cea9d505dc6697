"""Keeps release 0.1.0's module paths importable, for pickles and `_target_`s that hold them."""

import importlib
import sys

import d2dist.compat  # noqa: F401  # before detectron2

_MOVED_TO = {
    "checkpointer": "d2dist.checkpoint.checkpointer",
    "ddp": "d2dist.training.ddp",
    "default_trainer": "d2dist.training.default_trainer",
    "dry_run": "d2dist.loader.dry_run",
    "hooks": "d2dist",
    "launch": "d2dist.launcher.launch",
    "loader": "d2dist.loader.build",
    "records": "d2dist.loader.shared_dataset",
    "share_meter": "d2dist.training.useful_share",
    "stopper": "d2dist.preemption.stopper",
    "training_sampler": "d2dist.samplers.endless",
}
for _old, _new in _MOVED_TO.items():
    sys.modules[f"{__name__}.{_old}"] = globals()[_old] = importlib.import_module(_new)
