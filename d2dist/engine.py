"""Keeps release 0.1.0's paths of exported names importable, for pickles and `_target_`s."""

import importlib
import sys

import d2dist.compat  # noqa: F401  # before detectron2

_MOVED = {"dry_run": ".loader.dry_run", "settings": ".settings", "stopper": ".preemption.stopper"}
_EXPORTED = "checkpointer ddp default_trainer hooks launch loader records share_meter"
for _old in (*_MOVED, *_EXPORTED.split(), "training_sampler"):
    globals()[_old] = importlib.import_module("d2dist" + _MOVED.get(_old, ""))
    sys.modules[f"{__name__}.{_old}"] = globals()[_old]
