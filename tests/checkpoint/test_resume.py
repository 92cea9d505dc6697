"""However a run is stopped, it ends with the weights of an uninterrupted one."""

import os
import shutil
import signal
import time

import pytest
import torch

from tests.soak import soak
from tests.support import ROOT

STOPPED = 75

EXTRAS = (
    "train.model_ema={enabled: true, decay: 0.9}",
    "train.clip_grad={enabled: true, params: {max_norm: 0.5}}",
    "lr_multiplier=${step_lr}",
)


@pytest.mark.long
def test_three_ranks_resume_exactly_from_every_kind_of_stop(run):
    """Two ranks would hide the order of DDP's sums. With no seed, the run must recall its own."""
    words = ("--num-gpus=3", "--resume", *EXTRAS)
    first = run.start(*words, "train.seed=-1", faults={"step 4": (2, "SIGUSR1")}).wait()
    assert first.status == STOPPED, first.output
    assert "run the same command with --resume" in first.output
    assert (run.checkpoints(), run.trace("evaluated")) == (["model_0000004"], [])
    first.leaves_nothing()

    second = run.start(
        *words, "train.seed=-1", "dataloader.train.num_workers=0", faults={"evaluation": (0, 200)}
    )
    second.until(lambda: run.trace("evaluation"))
    second.kill(signal.SIGTERM)  # to every process, as SLURM does
    second.kill(signal.SIGTERM)
    assert second.wait(20).status == STOPPED, second.output
    assert "Starting training from iteration 5" in second.output
    assert run.checkpoints() == ["model_0000004", "model_0000007", "model_0000009"]
    second.leaves_nothing()

    run.start(*words, "train.seed=-1", "dataloader.train.num_workers=1").succeeds()
    assert run.steps() == list(range(20))
    assert list(run.scores()) == [9, 20]

    uninterrupted = run.beside("uninterrupted")
    uninterrupted.start(*words, f"train.seed={run.checkpoint()['d2dist']['train_seed']}").succeeds()
    run.assert_ends_like(uninterrupted)


@pytest.mark.long
def test_micro_batches_resume_exactly_on_ranks_that_do_not_divide_the_batch(run):
    words = ("--num-gpus=3", "--resume", "dataloader.train.total_batch_size=8", "train.max_iter=6")
    words += (*EXTRAS, "d2dist.step.micro_batch_size=2")
    assert run.start(*words, faults={"step 2": (1, "SIGUSR1")}).wait().status == STOPPED
    run.start(*words).succeeds()
    assert run.steps() == sorted([*range(6)] * 2)
    assert {"data_time", "total_loss", "useful_share"} <= {
        k for line in run.metrics() for k in line
    }
    (uninterrupted := run.beside("uninterrupted")).start(*words).succeeds()
    run.assert_ends_like(uninterrupted)


@pytest.mark.long
def test_workers_survive_term_and_other_rank_counts_get_the_same_batches(run, uninterrupted):
    first = run.start("model.step_s=0.2")
    first.until(lambda: len(run.steps()) > 2)
    first.kill(signal.SIGTERM)
    assert first.wait(20).status == STOPPED, first.output
    assert "Traceback" not in first.output
    first.leaves_nothing()
    run.start("--resume", "--num-gpus=2").succeeds()
    assert run.global_batches() == uninterrupted.global_batches()
    assert run.trace()[-1]["world_size"] == 2  # the config was loaded after the launch


def test_a_stop_signal_at_start_up_is_prompt_and_a_second_run_is_refused(run):
    first = run.start(faults={"dataset": (0, 200)})
    first.until(lambda: run.trace("dataset"))
    run.start().fails("in use by another live run", "train.output_dir")
    first.process.send_signal(signal.SIGUSR2)
    assert first.wait(10).status == STOPPED
    assert run.checkpoints() == []


@pytest.mark.long
def test_term_that_follows_another_ranks_death_is_no_stop(run):
    """torchrun, mpirun and `srun -K` send one. A stop would have requeued the job."""
    command = run.start("--num-gpus=2", "train.eval_period=1", faults={"evaluation": (0, 200)})
    command.until(lambda: run.trace("evaluation"))
    pids = {each["rank"]: each["pid"] for each in run.trace()}
    os.kill(pids[1], signal.SIGKILL)
    while os.path.exists(f"/proc/{pids[1]}"):  # a launcher learns of it no sooner
        time.sleep(0.001)
    os.kill(pids[0], signal.SIGTERM)
    assert command.fails("rank 1 (", "was killed").status == 1
    assert "The run has stopped" not in command.output


def test_a_corrupt_file_falls_back_and_changes_are_refused(run, uninterrupted):
    shutil.copytree(uninterrupted.folder, run.folder)
    (run.folder / "model_final.pth").unlink()
    newest = run.folder / "model_0000015.pth"
    damaged = bytearray(newest.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    newest.write_bytes(damaged)
    run.start("--resume", "train.seed=6", "d2dist.sampler.window_steps=3").fails(
        "window_steps was 1 and is now 3; seed was 5 and is now 6", "d2dist.resume.allow_changes"
    )
    output = run.start("--resume").succeeds().output
    assert "model_final.pth is missing; model_0000015.pth is corrupt" in output
    assert run.steps() == list(range(8, 20))
    run.assert_ends_like(uninterrupted)


@pytest.mark.long
def test_a_requeued_job_resumes_only_its_own_checkpoints(run, uninterrupted):
    shutil.copytree(uninterrupted.folder, run.folder)  # an earlier experiment's

    def attempt(restart, faults=None):
        words = "train.checkpointer.max_to_keep=1", "train.checkpointer.period=5"
        return run.start(*words, job=9, restart=restart, faults=faults)

    assert attempt(1, faults={"step 7": (0, "SIGKILL")}).wait().status == -signal.SIGKILL
    attempt(2, faults={"step 11": (0, "SIGUSR1")}).fails("scontrol cannot be run", "--resume")
    attempt(3).succeeds()
    assert run.steps() == [*range(8), *range(5, 20)]
    assert run.checkpoints() == ["model_0000019", "model_final"]
    for name in ("metrics.json", "config.yaml", *(f"{n}.pth" for n in uninterrupted.checkpoints())):
        moved = run.folder / "previous-1" / name
        assert moved.read_bytes() == (uninterrupted.folder / name).read_bytes()
    assert not (run.folder / "previous-2").exists()
    run.assert_ends_like(uninterrupted)


@pytest.mark.long
def test_a_kill_between_the_last_two_saves_still_leaves_a_final_file(run):
    run.start("train.max_iter=8").succeeds()
    final = run.checkpoint()
    (run.folder / "model_final.pth").unlink()
    (run.folder / "last_checkpoint").write_text("model_0000007.pth")
    run.start("--resume", "train.max_iter=8").succeeds()
    assert (run.steps(), run.checkpoint()["iteration"]) == (list(range(8)), 7)
    torch.testing.assert_close(run.checkpoint()["model"], final["model"], rtol=0, atol=0)


def test_a_stop_that_cannot_save_is_a_failure(run):
    command = run.start("train.eval_period=2", faults={"evaluation": (0, 200)})
    command.until(lambda: run.trace("evaluation"))
    (run.folder / ".d2dist.model_0000001.pth.partial").mkdir()
    command.process.send_signal(signal.SIGUSR1)
    assert command.fails("Cannot write", "model_0000001.pth").status == 1
    assert "The run has stopped" not in command.output


def test_extending_a_finished_run_keeps_its_scores(run, uninterrupted):
    shutil.copytree(uninterrupted.folder, run.folder)
    run.start("--resume", "train.max_iter=22").succeeds()
    assert (run.steps(), list(run.scores())) == ([20, 21], [9, 20, 22])


@pytest.mark.long
def test_a_lazy_script_of_ones_own(run):
    script = ROOT / "examples" / "lazy_train_net.py"
    run.start(script=script, faults={"step 8": (0, "SIGTERM")}).fails("Stopping after iteration 8")
    run.start("--resume", script=script).succeeds()
    uninterrupted = run.beside("uninterrupted")
    uninterrupted.start(script=script).succeeds()
    run.assert_ends_like(uninterrupted)


@pytest.mark.long
def test_a_short_soak(run, uninterrupted):
    assert soak(run, uninterrupted, kills=3, seed=0)["kills"] == 3
