"""`make bench-gpu`: what a pass and a step cost on one GPU, written to one JSON file.

Each measurement has a process of its own: cuDNN keeps its choice of kernels for a process's life,
and a failed graph capture can leave CUDA unusable. docs/gpu.md describes the file.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import d2dist.compat  # noqa: F401  # isort: skip  # before detectron2, as torch 2.16 needs
from passes import MODELS, Passes, build_model
from workloads import SIZES_HELP, WIDE, PixelFreeMapper, as_dicts, plan, read_sizes, resize

from d2dist.batching.baselines import bucketed_steps, stock_groups
from d2dist.batching.cost import Padding, paid_pixels, real_pixels
from d2dist.d2compat import silence_iopath
from d2dist.loader.build import LARGE_WINDOW

VERSION = 2
DEADLINE_S = 450
STEPS_FOR_S = 25
PADDING = Padding(32)
# (height, width) of ordinary photographs, 640 on the long edge and three quarters of them wide.
PHOTOGRAPHS = [(480, 640)] * 7 + [(427, 640)] * 6 + [(360, 640), (512, 640), (640, 640)]
PHOTOGRAPHS += [(640, 480), (640, 427)] * 2


@dataclass(frozen=True)
class Workload:
    """Shapes of one pass are (images, 2), and those of steps (steps, ranks, passes, images, 2)."""

    device: str
    repeats: int
    warm_up: list[np.ndarray]
    grid: list[np.ndarray]
    steps: dict[str, np.ndarray]
    probed: np.ndarray
    padded_shapes_in_plan: int


def make_workload(sizes: np.ndarray, on_cpu: bool) -> Workload:
    ranks, size, shrink, steps, probed = (2, 2, 16, 1, 1) if on_cpu else (4, 4, 1, 24, 3)
    mapper = PixelFreeMapper(WIDE)
    mapper.plain[0] = resize(tuple(edge // shrink for edge in WIDE), 1333 // shrink)
    planned = functools.partial(plan, as_dicts(sizes), mapper, ranks, size)
    window, singles = planned(500, window_steps=LARGE_WINDOW), planned(steps, split=1)
    # Stock's steps are drawn from the same images at the same scales, in a plain random order.
    shapes = np.random.default_rng(0).permutation(window.reshape(-1, 2))
    stock = bucketed_steps(shapes, stock_groups(shapes), ranks, size)[:steps, :, None]
    edges = [(480, 640), (800, 1056)] if on_cpu else [(480, 640), (640, 864), (800, 1056)]
    counts = [2] if on_cpu else [1, 2, 4]
    return Workload(
        device="cpu" if on_cpu else "cuda",
        repeats=1 if on_cpu else 5,
        warm_up=[np.array([[64, 32 * n]] * 2) for n in range(2, 3 if on_cpu else 7)],
        grid=[np.array([edge] * count) // shrink for edge in edges for count in counts],
        steps={
            "stock": stock,
            "d2dist": planned(steps, split="cuda"),
            "micro_batches_of_1": singles,
            "window": window[:steps],
        },
        probed=window[:probed, 0, 0],
        padded_shapes_in_plan=len({_padded(each) for each in window.reshape(-1, size, 2)}),
    )


def pass_cost(passes: Passes, work: Workload) -> dict[str, Any]:
    """A line through a pass's time against its padded megapixels."""
    megapixels = [float(PADDING.pixels(each)) / 1e6 for each in work.grid]
    times = [1000 * passes.warm(each, work.repeats) for each in work.grid]
    slope, intercept = np.polyfit(megapixels, times, 1)
    points = zip(work.grid, megapixels, times, strict=True)
    return {
        "fixed_ms": intercept,
        "ms_per_megapixel": slope,
        "points": [{"images": len(each), "megapixels": x, "ms": y} for each, x, y in points],
    }


def step_cost(passes: Passes, work: Workload) -> dict[str, Any]:
    """A step takes as long as its slowest rank. The loaders take turns, and so do the ranks."""
    loaders = work.steps
    seconds: dict[str, list[float]] = {name: [] for name in loaders}
    peaks: dict[str, list[int | None]] = {name: [] for name in loaders}
    end = time.monotonic() + STEPS_FOR_S
    for step in range(len(loaders["stock"])):
        for name, shapes in loaders.items():
            seconds[name].append(max(passes.warm(rank, 1) for rank in shapes[step]))
            peaks[name].append(passes.take_peak_memory())
        if time.monotonic() > end:
            break
    found: dict[str, Any] = {}
    for name, times in seconds.items():
        timed = loaders[name][: len(times)]
        real = real_pixels(timed).sum()
        found[name] = {
            "steps": len(times),
            "step_ms": 1000 * np.mean(times),
            "real_megapixels_per_s": real / 1e6 / sum(times),
            "useful_share": real / paid_pixels(PADDING.pixels(timed).sum(axis=2)),
            "peak_memory_bytes": max(filter(None, peaks[name]), default=None),
        }
    speed = "real_megapixels_per_s"  # by pixels, since steps differ in size
    for each in found.values():
        each["speed_ratio"] = each[speed] / found["stock"][speed]
    return found


def probe(prepare: Callable[[Passes, Workload], Any]) -> Callable[[Passes, Workload], dict]:
    def measure(passes: Passes, work: Workload) -> dict[str, Any]:
        start = time.perf_counter()
        prepare(passes, work)
        for each in work.probed:
            passes.once(each)
        warm_up = time.perf_counter() - start
        return {
            "warm_up_s_per_shape": warm_up / len({_padded(each) for each in work.probed}),
            "pass_ms": 1000 * np.mean([passes.warm(each, work.repeats) for each in work.probed]),
            "peak_memory_bytes": passes.take_peak_memory(),
            "reserved_memory_bytes": passes.reserved_memory(),
        }

    return measure


def _padded(shapes: np.ndarray) -> tuple[int, ...]:
    return (len(shapes), 3, *PADDING.pad(shapes.max(axis=0)).tolist())


# In order of importance, since the deadline may cut off the last.
MEASUREMENTS = {
    "pass": pass_cost,
    "step": step_cost,
    "plain": probe(lambda *_: None),
    "channels_last": probe(lambda passes, _: passes.use_channels_last()),
    "cuda_graph": probe(lambda passes, work: passes.use_cuda_graphs({*map(_padded, work.probed)})),
    "cudnn_benchmark": probe(lambda *_: setattr(torch.backends.cudnn, "benchmark", True)),
}


def in_own_process(work: Callable[[], dict], deadline: float) -> dict[str, Any]:
    """Forked, which saves the imports. So this process must never touch CUDA itself."""

    def child() -> None:
        try:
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
    sizes = (
        read_sizes(args.sizes) if args.sizes else np.array(PHOTOGRAPHS * (9 if args.cpu else 1600))
    )
    work = make_workload(sizes, args.cpu)
    silence_iopath()
    warnings.filterwarnings("ignore", "torch.meshgrid")  # detectron2's own call
    models = {name: build_model(name, thin=args.cpu) for name in MODELS}
    results: dict[str, Any] = {model: {"float32": {}, "amp": {}} for model in MODELS}
    report = {
        "version": VERSION,
        "device": work.device,
        "machine": machine,
        "ranks": work.steps["stock"].shape[1],
        "padded_shapes_in_plan": work.padded_shapes_in_plan,
        "results": results,
    }
    args.output.parent.mkdir(parents=True, exist_ok=True)
    failed = False
    for name, model, precision in itertools.product(MEASUREMENTS, MODELS, ("float32", "amp")):

        def measure(name: str = name, model: str = model, amp: bool = precision == "amp") -> dict:
            passes = Passes(models[model], amp, work.device)
            # CUDA starts, and TorchScript compiles for its first shapes.
            for shapes in work.warm_up:
                passes.warm(shapes, 2)
            return MEASUREMENTS[name](passes, work)

        found = results[model][precision][name] = in_own_process(measure, deadline)
        if "pass_ms" in found and (plain := results[model][precision]["plain"].get("pass_ms")):
            found["speed_ratio"] = plain / found["pass_ms"]
        failed |= "error" in found
        print(f"{model}, {precision}, {name}: {found.get('error', 'done')}", flush=True)
        args.output.write_text(json.dumps(report, indent=1))
    print(f"Wrote {args.output}." + (" Its CPU figures say nothing of a GPU." if args.cpu else ""))
    return int(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="output/bench-gpu.json")
    parser.add_argument("--sizes", help=f"{SIZES_HELP}. By default, a mix of usual photographs")
    parser.add_argument("--cpu", action="store_true", help="try the code, small and without a GPU")
    sys.exit(main(parser.parse_args()))
