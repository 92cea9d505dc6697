"""SLURM launch, planned batches and exact resume for detectron2.

Importing this patches nothing and starts nothing. Each name is imported on first use, so that
the command line starts without torch, and the collectives work without detectron2.
"""

import ast
import importlib
import pkgutil
import sys
from typing import TYPE_CHECKING, Any

if sys.version_info < (3, 10):  # noqa: UP036  # nothing else in d2dist would even import
    _FOUND = "{}.{}.{}".format(*sys.version_info)
    sys.exit(f"d2dist: error: d2dist needs Python 3.10 or later, but {sys.executable} is {_FOUND}.")

from d2dist.errors import explain_missing_detectron2

__version__ = "0.4.0"

if TYPE_CHECKING:
    from d2dist.config.values import config_values
    from d2dist.distributed.collectives import (
        all_gather,
        all_reduce,
        barrier,
        broadcast,
        evenly_divisible_all_gather,
        one_rank_only,
    )
    from d2dist.distributed.groups import new_group
    from d2dist.distributed.identity import (
        backend,
        device,
        get_local_rank,
        get_nnodes,
        get_node_rank,
        get_nproc_per_node,
        get_rank,
        get_world_size,
        is_distributed,
    )
    from d2dist.errors import D2DistError, SplitError
    from d2dist.evaluation.evaluators import COCOEvaluator, LVISEvaluator
    from d2dist.hooks.bundle import training_hooks
    from d2dist.hooks.evaluation import EvalHook
    from d2dist.hooks.periodic import PeriodicCheckpointer
    from d2dist.hooks.preemption import Preemption
    from d2dist.hooks.useful_share import UsefulShare
    from d2dist.launcher.launch import launch
    from d2dist.loader.build import build_train_loader
    from d2dist.loader.dry_run import DryRun
    from d2dist.loader.shared_dataset import get_shared_dataset_dicts
    from d2dist.samplers.endless import LengthGroupedTrainingSampler
    from d2dist.samplers.epoch import DistributedLengthGroupedSampler, LengthGroupedSampler
    from d2dist.script.checkpointer import Checkpointer
    from d2dist.script.default_trainer import DefaultTrainer
    from d2dist.streams.splitting import require_split, split_by_rank, split_by_worker
    from d2dist.training.ddp import create_ddp_model
    from d2dist.training.trainer import Trainer

# The imports above declare the exports once, for type checkers and for `__getattr__` alike.
_MODULE_OF = {
    alias.name: str(node.module)
    for node in ast.walk(ast.parse(pkgutil.get_data(__name__, "__init__.py") or ""))
    if isinstance(node, ast.ImportFrom) and node.col_offset
    for alias in node.names
}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'd2dist' has no attribute {name!r}")
    with explain_missing_detectron2():
        if _MODULE_OF[name] != "d2dist.errors":
            importlib.import_module("d2dist.compat")  # refuses a torch that is too old
        module = importlib.import_module(_MODULE_OF[name])
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
