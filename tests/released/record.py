"""Records the runs that a release stops, and the weights with which it ends them undisturbed.

Run it once, with that release's checkout on the path. A run stores its paths, so copy this folder
to a neutral place first.

    PYTHONPATH=CHECKOUT python tests/released/record.py CHECKOUT format_3
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
JOB = {"SLURM_JOB_ID": "7", "SLURM_CLUSTER_NAME": "main", "PATH": ""}  # with no scontrol to ask
# The variables of each attempt.
STOPS = {
    "train": [{"STOP_AT": "9"}],
    "train_in_evaluation": [{"STOP_IN_EVALUATION": "11"}],
    "train_requeued": [
        JOB | {"STOP_AT": "2"},
        JOB | {"STOP_AT": "9", "SLURM_RESTART_COUNT": "1"},
    ],
    "script_in_evaluation": [{"STOP_IN_EVALUATION": "7"}],
    "yacs_requeued": [JOB | {"STOP_AT": "5"}],
}
_OF_THE_MACHINE = shutil.ignore_patterns("log.txt*", "events.*", ".d2dist.lock*", "*.pkl")


def results_in(folder):
    """The final weights, their moving average, and the iteration that each best file holds."""
    final = torch.load(folder / "model_final.pth", weights_only=True)
    results = {key: final[key]["weight"].tolist() for key in ("model", "ema_state") if key in final}
    for file in sorted(folder.glob("*_best.pth")):
        results[file.stem] = torch.load(file, weights_only=True)["iteration"]
    return results


def record(script, attempts, destination):
    command = [sys.executable, script, "--config-file", HERE / "hooks_config.py", "--num-gpus=2"]
    with tempfile.TemporaryDirectory() as stopped, tempfile.TemporaryDirectory() as undisturbed:
        for variables in attempts:
            assert subprocess.run(command, cwd=stopped, env=os.environ | variables).returncode == 75
        shutil.copytree(Path(stopped, "output"), destination, ignore=_OF_THE_MACHINE)
        subprocess.run(command, cwd=undisturbed, check=True)
        results = results_in(Path(undisturbed, "output"))
    destination.with_suffix(".json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    checkout, folder = Path(sys.argv[1]).resolve(), HERE / sys.argv[2]
    scripts = {"train": checkout / "tools/train_net.py", "script": HERE / "hooks_train_net.py"}
    scripts["yacs"] = HERE / "yacs_train_net.py"
    for name, attempts in STOPS.items():
        record(scripts[name.partition("_")[0]], attempts, folder / name)
