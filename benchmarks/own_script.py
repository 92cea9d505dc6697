"""detectron2's lazyconfig_train_net.py under `d2dist run`, in turns with `d2dist train`.

Both train stock's Mask R-CNN R50 on the same batches, on 2 ranks with 2 images each.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

CONFIG = """
from detectron2 import model_zoo
from detectron2.data.datasets import register_coco_instances

register_coco_instances("own", {{}}, {annotations!r}, {images!r})
globals().update(model_zoo.get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py"))
model.pixel_std, model.backbone.bottom_up.stages.norm = [58.0] * 3, "GN"  # for random weights
model.roi_heads.batch_size_per_image = 64
dataloader.train.dataset.names = "own"
dataloader.train.mapper.augmentations[0].short_edge_length = 240, 320, 400
dataloader.train.update(total_batch_size=4, num_workers=0)
del dataloader["evaluator"]
optimizer.lr = 1e-4
train.update(device="cpu", init_checkpoint="", seed=0, max_iter={steps})
"""


def train(program: list[str], root: Path) -> tuple[float, float, dict[str, torch.Tensor]]:
    """The seconds of the steps and of the whole command, and the weights."""
    folder, start = Path(tempfile.mkdtemp(dir=root)), time.perf_counter()
    words = ["--config-file", "config.py", "--num-gpus", "2", f"train.output_dir={folder}"]
    command, env = [sys.executable, "-m", "d2dist", *program, *words], {"OMP_NUM_THREADS": "1"}
    ended = subprocess.run(command, cwd=root, env=os.environ | env, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{ended.stderr}")
    whole_s = time.perf_counter() - start
    seconds = json.loads((folder / "d2dist_attempts.jsonl").read_text())["seconds"]
    weights = torch.load(folder / "model_final.pth")["model"]
    return seconds["training"] + seconds["data"], whole_s, weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("script", "annotations", "images"):
        parser.add_argument(name, type=os.path.abspath)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    programs = {"train": ["train"], "run": ["run", args.script]}
    times: dict[str, list] = {name: [] for name in programs}
    weights = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.py").write_text(CONFIG.format(**vars(args)))
        for turn in range(args.rounds):
            for name in list(programs)[:: -1 if turn % 2 else 1]:
                steps_s, whole_s, weights[name] = train(programs[name], Path(folder))
                times[name].append((steps_s, whole_s))
                print(f"{name}: steps {steps_s:.1f} s, whole command {whole_s:.1f} s", flush=True)
    medians = [[*map(statistics.median, zip(*own, strict=True))] for own in times.values()]
    steps, whole = (ran / trained for trained, ran in zip(*medians, strict=True))
    print(f"run takes {steps:.2f}x of train's time for the steps, and {whole:.2f}x in all")
    is_same = all(map(torch.equal, weights["train"].values(), weights["run"].values()))
    print(f"the weights are {'bit-identical' if is_same else 'not the same'}")


if __name__ == "__main__":
    main()
