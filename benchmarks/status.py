"""How long `d2dist status` takes for a sweep, beside a script that reads the runs' metrics.

Each run has a COCO recipe's config, and a log of the length that its 1x schedule gives.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import d2dist
from d2dist.config.loading import find_config, load_config
from d2dist.output_dir.attempts import Attempt, AttemptLine
from d2dist.output_dir.record import Command, Record

SEEDS, LOG_PERIOD, EVAL_PERIOD = 5, 20, 5000
LOGGED = """data_time epoch eta_seconds fast_rcnn/cls_accuracy fast_rcnn/false_negative
    fast_rcnn/fg_cls_accuracy loss_box_reg loss_cls loss_mask loss_rpn_cls loss_rpn_loc lr
    mask_rcnn/accuracy mask_rcnn/false_negative mask_rcnn/false_positive roi_head/num_bg_samples
    roi_head/num_fg_samples rpn/num_neg_anchors rpn/num_pos_anchors time total_loss useful_share"""
KINDS = ["", "50", "75", "s", "m", "l", *(f"-class {number}" for number in range(80))]
SCORES = [f"{task}/AP{kind}" for task in ("bbox", "segm") for kind in KINDS]
SCRIPT = """import json, sys
for folder in sys.argv[1:]:
    lines = [json.loads(line) for line in open(f"{folder}/metrics.json")]
    print(folder, [line["bbox/AP"] for line in lines if "bbox/AP" in line][-1])
"""


def log_of(steps: int) -> str:
    lines = []
    for done in range(LOG_PERIOD, steps + 1, LOG_PERIOD):
        names = LOGGED.split() + SCORES * (done % EVAL_PERIOD == 0 or done == steps)
        line = {"iteration": done - 1, **{name: random.random() for name in names}}
        lines.append(json.dumps(line, sort_keys=True) + "\n")
    return "".join(lines)


def write_sweep(root: Path, runs: int, steps: int) -> list[Path]:
    config = d2dist.config_values(load_config(find_config("mask_rcnn_R_50_FPN_1x"), []))
    folders, log = [root / f"run{number}" for number in range(runs)], log_of(steps)
    for number, folder in enumerate(folders):
        rate, seed = divmod(number, SEEDS)
        folder.mkdir()
        own = {"optimizer.lr": rate / 1e3, "train.seed": seed, "train.output_dir": str(folder)}
        Record(commands=[Command(config=config | own)]).write(folder)
        line = AttemptLine(folder)
        line.write(Attempt(0, steps, steps, steps, "finished", ranks=8, metrics=SCORES[:64]))
        line.close()
        (folder / "metrics.json").write_text(log)
    return folders


def seconds_of(*words: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--steps", type=int, default=90_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        sweep = write_sweep(Path(root), args.runs, args.steps)
        megabytes = sum((each / "metrics.json").stat().st_size for each in sweep) / 1e6
        script = seconds_of("-c", SCRIPT, *sweep)
        print(f"{args.runs} runs, {megabytes:.0f} MB of metrics. The script takes {script:.1f} s.")
        for flags in ([], ["--json"], ["--plot", f"{root}/sweep.png"]):
            own = seconds_of("-m", "d2dist", "status", *sweep, *flags)
            print(f"d2dist status {' '.join(flags[:1])}: {own:.1f} s, {own / script:.2f}x")
