"""Keeps release 0.1.0's module paths importable, for pickles and `_target_`s that hold them."""

import importlib
import sys

import d2dist.compat  # noqa: F401  # before detectron2

_MOVED = {"dry_run": "d2dist.loader.dry_run", "stopper": "d2dist.preemption.stopper"}
_EXPORTED = "checkpointer ddp default_trainer hooks launch loader records share_meter"
for _old in (*_MOVED, *_EXPORTED.split(), "training_sampler"):
    globals()[_old] = importlib.import_module(_MOVED.get(_old, "d2dist"))
    sys.modules[f"{__name__}.{_old}"] = globals()[_old]
