"""`make demo`: train configs/demo.py on two CPU ranks, and sum the run up."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

RANKS = 2
SPLIT = "d2dist.step.micro_batch_size=2"  # `auto` leaves a model with BatchNorm unsplit


def main() -> int:
    start = time.monotonic()
    # oneDNN compiles kernels for each shape, and the 1,024 that it keeps are too few here.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
    train = [sys.executable, str(ROOT / "tools" / "train_net.py"), "--config-file", "demo"]
    if status := subprocess.run([*train, "--num-gpus", str(RANKS), SPLIT]).returncode:
        return status

    import d2dist.compat  # noqa: F401  # before detectron2
    from d2dist.config.loading import find_config, load_config
    from d2dist.reports.forecast import forecast
    from d2dist.run.build import build_run

    cfg = load_config(find_config("demo"), [])
    metrics = {}
    for line in Path(cfg.train.output_dir, "metrics.json").read_text().splitlines():
        metrics.update(json.loads(line))
    expected = forecast(build_run(cfg, weightless=True), RANKS)
    print(
        f"\nTrained {cfg.train.max_iter} steps on {RANKS} CPU ranks in "
        f"{time.monotonic() - start:.0f} s. The results are in {cfg.train.output_dir}.\n"
        f"AP50:          {metrics['bbox/AP50']:.1f}\n"
        f"useful share:  {metrics['useful_share']:.3f}, where the stock loader would have "
        f"{expected.schedules[0].share:.3f}"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
