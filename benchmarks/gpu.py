"""`make bench-gpu`: whole runs on one GPU, stock's beside d2dist's, written to one JSON file.

Each recipe has a process of its own, so that one's failure leaves CUDA usable for the next.
docs/benchmarks.md describes the file.
"""

import argparse
import io
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from d2dist import Trainer, build_train_loader  # isort: skip  # first, as torch 2.16 needs
import detectron2.data.transforms as T
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.engine import AMPTrainer, SimpleTrainer
from detectron2.utils.events import EventStorage
from models import build_model
from race import Contestant, race
from workloads import NARROW, photographs, resize

from d2dist import processes
from d2dist.d2compat import silence_iopath
from d2dist.synthetic import draw_dataset

VERSION = 3
DEADLINE_S = 540
RACE_S, TURN_S = 40, 4  # a turn is long enough for the loader's head start not to count
SCHEDULE_STEPS = 90_000
# The model, whether it runs under AMP, and its images. The deadline may cut off the last.
RECIPES = [
    ("mask_rcnn_R_50", True, 16),
    ("mask_rcnn_R_50", True, 2),
    ("mask_rcnn_R_50", False, 4),
    ("retinanet_R_50", True, 8),
    ("retinanet_R_50", False, 2),
]


def whole_runs(name: str, amp: bool, images: int, dicts: list[dict], cpu: bool) -> dict[str, Any]:
    """Both train the 1x recipe's scales through their own loaders, with 4 workers."""
    model = build_model(name, thin=cpu).to("cpu" if cpu else "cuda")
    amp, edges = amp and not cpu, (24, 32) if cpu else NARROW
    augmentations, masks = [resize(edges), T.RandomFlip()], name.startswith("mask")
    mapper = DatasetMapper(
        True, augmentations=augmentations, image_format="BGR", use_instance_mask=masks
    )
    data: dict[str, Any] = {"mapper": mapper, "total_batch_size": images, "num_workers": 4}
    logger = logging.getLogger("d2dist.training")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler(log := io.StringIO()))
    with EventStorage():
        kind = partial(Trainer, amp=amp, trial=True)  # as `auto` has it in a run of full length
        ours = Contestant(kind, model, build_train_loader(dicts, seed=0, **data))
        kind = AMPTrainer if amp else SimpleTrainer
        stock = Contestant(kind, model, build_detection_train_loader(dicts, **data))
        both, steps = {"stock": stock, "d2dist": ours}, 1 if cpu else 10
        race(both, 1, steps)  # to warm up, and to learn the pace
        steps = 1 if cpu else max(2, round(TURN_S * steps / stock.seconds))
        for each in both.values():
            each.seconds = each.pixels = 0
        race(both, turns := 1 if cpu else RACE_S // TURN_S // 2, steps)
    ratio = ours.megapixels_per_s / stock.megapixels_per_s
    schedule_s = SCHEDULE_STEPS * stock.seconds / (turns * steps)
    return {
        "megapixels_per_s": {label: each.megapixels_per_s for label, each in both.items()},
        "speed_ratio": ratio,
        "whole_run_ratio": schedule_s / (schedule_s / ratio + ours.first_step_s),
        **ours.choices,
        "log": log.getvalue(),
    }


def in_own_process(work: Callable[[], dict], deadline: float) -> dict[str, Any]:
    """Forked, which saves the imports. So this process must never touch CUDA itself."""

    def child() -> None:
        try:
            with processes.guarding_children():  # so that the loaders' workers end with it
                sender.send(work())
        except Exception:
            sender.send({"error": traceback.format_exc()})

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        if receiver.poll(max(0, deadline - time.monotonic())):
            return receiver.recv()
        return {"error": f"It did not end within the benchmark's {DEADLINE_S} s."}
    except EOFError:
        return {"error": "Its process crashed."}
    finally:
        process.kill()
        process.join()


def describe_machine() -> dict[str, Any]:
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpus": len(os.sched_getaffinity(0)),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
    }


def main(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + DEADLINE_S
    machine = in_own_process(describe_machine, deadline)
    if not (machine.get("gpu") or args.cpu):
        sys.exit(
            machine.get("error") or "torch sees no GPU. ARGS=--cpu tries the code without one."
        )
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    silence_iopath()
    warnings.filterwarnings("ignore", "torch.meshgrid")  # detectron2's own call
    results: list[dict[str, Any]] = []
    report = {"version": VERSION, "machine": machine, "results": results}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        if not args.data:
            drawn = draw_dataset(f"{folder}/images", 16 if args.cpu else 200, edge=640, varied=True)
            args.data = str(drawn / "annotations.json"), str(drawn)
        dicts = photographs(args.data[0], args.data[1], 1 if args.cpu else 80)
        for name, amp, images in RECIPES[1::3] if args.cpu else RECIPES:
            found = in_own_process(
                partial(whole_runs, name, amp, images, dicts, args.cpu), deadline
            )
            results.append({"model": name, "amp": amp, "images": images, **found})
            outcome = found.get("error") or f"{found['whole_run_ratio']:.2f}x\n{found['log']}"
            print(f"{name}, {'AMP' if amp else 'float32'}, {images} images: {outcome}", flush=True)
            args.output.write_text(json.dumps(report, indent=1))
    if ratios := [each["whole_run_ratio"] for each in results if "error" not in each]:
        print(f"The lowest ratio of any recipe: {min(ratios):.2f}x.")
    print(f"Wrote {args.output}." + (" Its CPU figures say nothing of a GPU." if args.cpu else ""))
    return int(len(ratios) < len(results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="output/bench-gpu.json")
    parser.add_argument(
        "--data", nargs=2, metavar=("ANNOTATIONS", "IMAGES"), help="in place of generated images"
    )
    parser.add_argument("--cpu", action="store_true", help="try the code, small and without a GPU")
    sys.exit(main(parser.parse_args()))
