"""Refuses a config of a detrex project whose learning rates are in its script."""

import os
import shlex
import sys
from pathlib import Path

from d2dist.config.nodes import target_of
from d2dist.run.build import Run
from d2dist.run.checks.findings import Findings, Oddity, Refusal

_PROJECTS = "co_mot", "deformable_detr", "deta", "dino", "dino_eva", "h_deformable_detr"


def check(run: Run) -> Findings:
    if not (run.plan and (config_file := run.plan.command.config_file)):
        return
    module = sys.modules.get(getattr(target_of(run.cfg.model), "__module__", ""))
    for file in filter(None, [config_file, getattr(module, "__file__", None)]):
        for script in (folder / "train_net.py" for folder in Path(file).absolute().parents):
            if script.parent.name in _PROJECTS and _has_its_own_rates(script):
                paths = os.path.relpath(script), "--config-file", os.path.relpath(config_file)
                line = shlex.join(["d2dist", "run", *paths, *(run.plan.command.overrides or ())])
                yield (Oddity if run.plan.checkpoint else Refusal)(
                    f"{paths[0]} does not build the config's optimizer, and sets other learning "
                    f"rates. For its results, train with `{line}`."
                )
                return


def _has_its_own_rates(script: Path) -> bool:
    return script.is_file() and b"instantiate(cfg.optimizer)" not in script.read_bytes()
