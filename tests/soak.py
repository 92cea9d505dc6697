"""Kills a run with SIGKILL at random moments, and checks that it ends bit-identical.

python -m tests.soak --kills 50
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

from d2dist.synthetic import draw_dataset
from tests.runs import Run


def soak(run, uninterrupted, *words, kills, seed):
    """Every other kill waits for a checkpoint to be half written."""
    rng, counts = random.Random(seed), {"kills": 0, "during a save": 0}
    words = ("--resume", "train.checkpointer.period=2", "train.checkpointer.max_to_keep=2", *words)

    def saving():
        return any(run.folder.glob(".d2dist.model*.partial"))

    for number in range(kills):
        done = len(run.trace())
        attempt = run.start(*words, "model.step_s=0.1")
        processes = attempt.until(lambda: len(run.trace()) > done and attempt.descendants())  # noqa: B023
        time.sleep(rng.uniform(0, 0.3))
        while number % 2 and not saving() and attempt.process.poll() is None:
            time.sleep(0.0005)
        attempt.kill(known=processes)
        attempt.kill()
        counts["kills"] += attempt.wait().status < 0
        counts["during a save"] += saving()
        attempt.leaves_nothing()
    run.start(*words).succeeds()
    run.assert_ends_like(uninterrupted)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    words = (f"--num-gpus={args.ranks}", f"train.max_iter={6 * args.kills}")
    with tempfile.TemporaryDirectory() as folder:
        draw_dataset(Path(folder, "tiny"), 40, edge=64)
        uninterrupted = Run(Path(folder, "uninterrupted"), datasets=folder)
        uninterrupted.start(*words).succeeds()
        counts = soak(
            uninterrupted.beside("killed"), uninterrupted, *words, kills=args.kills, seed=args.seed
        )
    print(f"Bit-identical after {counts['kills']} kills, {counts['during a save']} during a save.")


if __name__ == "__main__":
    main()
