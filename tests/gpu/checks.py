"""`make test-gpu`: all that one GPU can show. It uses unittest, so that nothing need be installed.

With --cpu, the same code runs on the CPU under gloo, without the checks that only CUDA can make.
"""

import argparse
import os
import signal
import sys
import tempfile
import unittest
from pathlib import Path

import torch

from d2dist.compat import TORCH
from d2dist.settings import SPEEDUPS
from d2dist.synthetic import draw_dataset
from tests import support
from tests.runs import Run
from tests.support import PROGRAMS, PYTHON, Command

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cpu", action="store_true", help="try the checks without a GPU")
args, for_unittest = parser.parse_known_args()
DEVICE = "cpu" if args.cpu else "cuda"
ONE_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


class OnOneGpu(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(support.end_what_was_started)
        draw_dataset(Path(folder.name, "tiny"), 12, edge=64)
        self.training = Run(Path(folder.name, "run"), folder.name, Command)

    def start(self, run, *words, **env):
        config = PROGRAMS / "thin_config.py"
        return run.start(*words, f"train.device={DEVICE}", config=config, env=ONE_GPU | env)

    def test_device_choice_and_the_backend_at_world_size_1(self):
        env = {"CUDA_VISIBLE_DEVICES": ""} if args.cpu else ONE_GPU
        Command(PYTHON, "-m", "tests.gpu.one_rank", DEVICE, env=env).succeeds().leaves_nothing()

    def test_nccl_is_refused_where_it_cannot_work(self):
        self.start(self.training, "--num-gpus=2", "d2dist.launch.backend=nccl").fails(
            "needs train.device=cuda" if args.cpu else "would share one GPU"
        )

    @unittest.skipIf(args.cpu, "tests/cli/test_doctor.py runs that pass on the CPU")
    def test_doctor_reports_the_peak_memory(self):
        words = self.training.words("train.device=cuda", config=PROGRAMS / "thin_config.py")[2:]
        env = self.training.env() | ONE_GPU
        output = Command(PYTHON, "-m", "d2dist", "doctor", *words, env=env).succeeds().output
        self.assertRegex(output, r"memory: [\d.]+ of [\d.]+ GiB at the peak")

    def test_one_rank_trains_and_evaluates_under_amp(self):
        self.start(self.training, "train.amp.enabled=true").succeeds()
        self.assertIn("segm/AP", self.training.metrics()[-1])
        self.assertEqual("grad_scaler" in self.training.checkpoint()["trainer"], not args.cpu)

    def test_every_speed_up_passes_the_trials_check_of_its_gradients(self):
        output = (
            self.start(self.training, "d2dist.step.trial=true", NORM="FrozenBN").succeeds().output
        )
        self.assertNotRegex(output, "it fails|not stock's")
        self.assertRegex(output, r"\nfold_norms .* ms")
        self.assertEqual("\nprefetch " in output, not args.cpu)

    def test_every_speed_up_trains_under_amp(self):
        words = f"d2dist.step.speedups=[{','.join(SPEEDUPS)}]", "train.amp.enabled=true"
        output = self.start(self.training, *words, NORM="FrozenBN").succeeds().output
        self.assertIn("Speed-ups: fold_norms", output)
        self.assertEqual(self.training.checkpoint()["trainer"]["speedups"], list(SPEEDUPS))

    @unittest.skipIf(args.cpu and TORCH < (2, 3), "its NMS has no autocast on the CPU")
    def test_one_rank_trains_in_bfloat16(self):
        self.start(self.training, "train.amp.enabled=true", "train.amp.dtype=bfloat16").succeeds()
        self.assertNotIn("grad_scaler", self.training.checkpoint()["trainer"])

    def test_retinanet_resumes_exactly_under_amp_in_micro_batches(self):
        split = "dataloader.train.total_batch_size=3", "d2dist.step.micro_batch_size=1"
        self.resumes_exactly("retinanet", "train.amp.enabled=true", *split)

    @unittest.skipIf(args.cpu, "tests/cli/test_train.py does this on the CPU")
    def test_mask_rcnn_resumes_exactly(self):
        self.resumes_exactly("mask_rcnn")

    def resumes_exactly(self, model, *overrides):
        """On two gloo ranks that share the card, in deterministic mode."""
        last = 4 if args.cpu else 40  # AMP skips steps until it has found its scale
        words = ["--num-gpus=2", "--resume", "d2dist.launch.backend=gloo", *overrides]
        words.append(f"train.max_iter={last}")
        env = {"MODEL": model, "DETERMINISTIC": 1, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        run, uninterrupted = self.training, self.training.beside("uninterrupted")
        stopped = self.start(run, *words, **env, STOP_AT=last // 2).wait(500)  # it may compile
        self.assertEqual(stopped.status, os.EX_TEMPFAIL, stopped.output[-6000:])
        self.assertIn(signal.SIGUSR1.name, stopped.output)
        self.assertRegex(stopped.output, r"0-1 +cpu" if args.cpu else r"0-1 +cuda:0,0")
        self.start(run, *words, **env).wait(500).succeeds()
        self.start(uninterrupted, *words, **env).wait(500).succeeds()
        run.assert_ends_like(uninterrupted)
        then, now = run.checkpoint(f"model_{last // 2:07d}")["model"], run.checkpoint()["model"]
        learnt = [key for key in now if key.endswith("conv1.weight")]
        self.assertFalse(
            all(torch.equal(then[key], now[key]) for key in learnt), "No step counted."
        )


if __name__ == "__main__":
    if args.cpu or torch.cuda.is_available():
        unittest.main(argv=[sys.argv[0], "-v", *for_unittest], warnings="ignore")
    else:
        print(f"SKIPPED: {PYTHON} sees no GPU. `make test-gpu ARGS=--cpu` tries the checks anyway.")
