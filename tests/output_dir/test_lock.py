"""Two live runs never share a folder. No test here depends on the kernel's locks."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import time

import pytest

from d2dist import D2DistError
from d2dist.cluster.job import Job
from d2dist.output_dir import lock

fork = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    for name, value in {"_held": {}, "_TOUCH_EVERY_S": 0.05, "_WATCH_S": 1}.items():
        monkeypatch.setattr(lock, name, value)
    monkeypatch.setenv("PATH", "")


@contextlib.contextmanager
def owner(folder, *, is_far, job=None, then=lambda: None):
    """A process that holds the lock, and runs `then` on each word that it is sent."""

    def hold():
        if is_far:
            lock._kernel = lambda: "another node's"
        os.environ.update({"SLURM_JOB_ID": job.id, "SLURM_STEP_ID": "0"} if job else {})
        lock.hold(folder, job)
        theirs.send(None)
        while theirs.recv():
            try:
                theirs.send(then())
            except D2DistError as error:
                theirs.send(str(error))

    ours, theirs = fork.Pipe()
    (process := fork.Process(target=hold)).start()
    try:
        assert ours.poll(60)
        ours.recv()
        yield process, ours
    finally:
        process.kill()
        process.join()


def is_kept_out(folder, job=None):
    try:
        lock.hold(folder, job)
    except D2DistError as error:
        return "in use by another live run" in str(error)
    return False


@pytest.mark.parametrize("is_far", [False, True])
def test_a_live_owner_keeps_a_run_out_of_its_folder_and_not_of_a_copy(tmp_path, is_far):
    folder, copy = tmp_path / "run", tmp_path / "backup"
    with owner(folder, is_far=is_far, then=lambda: shutil.copytree(folder, copy)) as (_, pipe):
        pipe.send("copy"), pipe.recv()
        assert (lock.is_held(folder), is_kept_out(folder)) == (True, True)
        assert (lock.is_held(copy), is_kept_out(copy)) == (False, False)
    assert not is_kept_out(folder)


def test_an_owner_that_ends_leaves_no_lock(tmp_path):
    with owner(tmp_path, is_far=True) as (process, pipe):
        pipe.send(None)
        process.join()
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("is_far", "slurm_says", "stays"),
    [(False, "exit 1", True), (True, "echo StepId=7.0", True), (True, "exit 1", False)],
)
def test_a_frozen_owner_stays_or_learns_that_it_has_lost(
    tmp_path, scontrol, is_far, slurm_says, stays
):
    scontrol(slurm_says)
    job = Job("7", "/7", "/7", 0)
    with owner(tmp_path, is_far=is_far, job=job, then=lambda: lock.hold(tmp_path, job)) as found:
        process, pipe = found
        os.kill(process.pid, signal.SIGSTOP)
        time.sleep(0.2)
        assert is_kept_out(tmp_path) is stays
        os.kill(process.pid, signal.SIGCONT)
        pipe.send("write")
        assert (pipe.recv() is None) is stays


@pytest.mark.parametrize(
    ("job", "restart", "stays"), [("7", 1, False), ("7", 0, True), ("8", 1, True)]
)
def test_only_a_later_attempt_takes_over_from_a_live_owner(tmp_path, job, restart, stays):
    with owner(tmp_path, is_far=False, job=Job("7", "/7", "/7", 0)):
        assert is_kept_out(tmp_path, Job(job, f"/{job}", f"/{job}", restart)) is stays


@pytest.mark.parametrize("after_a_kill", [False, True])
def test_one_of_several_that_start_at_once_gets_it(tmp_path, after_a_kill):
    def contend():
        together.wait()
        outcomes.put(is_kept_out(tmp_path))
        together.wait()

    if after_a_kill:
        with owner(tmp_path, is_far=False):
            pass
    together, outcomes = fork.Barrier(6), fork.SimpleQueue()
    for each in (runs := [fork.Process(target=contend) for _ in range(6)]):
        each.start()
    assert sorted(outcomes.get() for _ in runs) == [False] + [True] * 5
    for each in runs:
        each.join()
