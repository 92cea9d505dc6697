"""The checks of `make test-gpu`, for a real GPU and for the simulated one."""

import os
import signal
import tempfile
import unittest
from pathlib import Path

import torch

from d2dist.settings import SPEEDUPS
from d2dist.synthetic import draw_dataset
from tests import commands
from tests.commands import Command, Forked
from tests.runs import Run
from tests.support import PYTHON, SIMULATED_GPUS


class OnOneGpu(unittest.TestCase):
    command, steps = Command, 40  # AMP skips steps until it has found its scale

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(commands.end_what_was_started)
        draw_dataset(Path(folder.name, "tiny"), 12, edge=64)
        self.training = Run(
            Path(folder.name, "run"), "thin_config.py", datasets=folder.name, launch=self.command
        )
        self.env = {"CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}

    def start(self, run, *words, faults=None, **env):
        return run.start(*words, "train.device=cuda", env=self.env | env, faults=faults)

    def passes(self, program):
        path = Path(__file__).with_name(program)
        self.command(PYTHON, path, env=self.env).succeeds().leaves_nothing()

    def test_device_choice_and_the_backend_at_world_size_1(self):
        self.passes("one_rank.py")

    def test_nccl_is_refused_where_it_cannot_work(self):
        words = "--num-gpus=2", "d2dist.launch.backend=nccl"
        self.start(self.training, *words).fails("would share one GPU")

    def test_doctor_reports_the_peak_memory(self):
        words = "doctor", "--config-file=config.py", "train.device=cuda"
        doctor = self.training.d2dist(*words, env=self.env, launch=Command)
        self.assertRegex(doctor.succeeds().output, r"memory: [\d.]+ of [\d.]+ GiB at the peak")

    def test_one_rank_trains_and_evaluates_under_amp(self):
        self.start(self.training, "train.amp.enabled=true").succeeds()
        self.assertIn("segm/AP", self.training.metrics()[-1])
        self.assertIn("grad_scaler", self.training.checkpoint()["trainer"])

    def test_every_speed_up_runs_and_passes_the_trials_check_of_its_gradients(self):
        self.passes("speedups.py")

    def test_every_speed_up_trains_under_amp(self):
        words = f"d2dist.step.speedups=[{','.join(SPEEDUPS)}]", "train.amp.enabled=true"
        output = self.start(self.training, *words, NORM="FrozenBN").succeeds().output
        self.assertIn("Speed-ups: fold_norms, sparse_rpn", output)
        self.assertEqual(self.training.checkpoint()["trainer"]["speedups"], list(SPEEDUPS))

    def test_one_rank_trains_in_bfloat16(self):
        self.start(self.training, "train.amp.enabled=true", "train.amp.dtype=bfloat16").succeeds()
        self.assertNotIn("grad_scaler", self.training.checkpoint()["trainer"])

    def test_retinanet_resumes_exactly_under_amp_in_micro_batches(self):
        split = "dataloader.train.total_batch_size=3", "d2dist.step.micro_batch_size=1"
        self.resumes_exactly("retinanet", "train.amp.enabled=true", *split)

    def test_mask_rcnn_resumes_exactly(self):
        self.resumes_exactly("mask_rcnn")

    def resumes_exactly(self, model, *overrides):
        """On two gloo ranks that share the card, in deterministic mode."""
        last = self.steps
        words = ["--num-gpus=2", "--resume", "d2dist.launch.backend=gloo", *overrides]
        words.append(f"train.max_iter={last}")
        env = {"MODEL": model, "DETERMINISTIC": 1, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        run, uninterrupted = self.training, self.training.beside("uninterrupted")
        faults = {f"step {last // 2}": (1, "SIGUSR1")}
        stopped = self.start(run, *words, faults=faults, **env).wait(500)  # it may compile
        self.assertEqual(stopped.status, os.EX_TEMPFAIL, stopped.output[-6000:])
        self.assertIn(signal.SIGUSR1.name, stopped.output)
        self.assertRegex(stopped.output, r"0-1 +cuda:0,0")
        self.start(run, *words, **env).wait(500).succeeds()
        self.start(uninterrupted, *words, **env).wait(500).succeeds()
        run.assert_ends_like(uninterrupted)
        then, now = run.checkpoint(f"model_{last // 2:07d}")["model"], run.checkpoint()["model"]
        learnt = [key for key in now if key.endswith("conv1.weight")]
        self.assertFalse(
            all(torch.equal(then[key], now[key]) for key in learnt), "No step counted."
        )


class OnTheSimulatedGpu(OnOneGpu):
    command, steps = Forked, 8

    def setUp(self):
        super().setUp()
        self.env = SIMULATED_GPUS | {"CUDA_VISIBLE_DEVICES": "0"}
