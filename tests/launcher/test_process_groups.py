"""Starting and ending groups. NCCL's part is played by gloo here, and is real in tests/gpu."""

import multiprocessing
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from d2dist import D2DistError
from d2dist.launcher import process_groups
from d2dist.launcher.diagnosis import GroupError
from d2dist.settings import LaunchSettings
from tests.support import PYTHON, Command, on_ranks

LIMIT = timedelta(seconds=30)
SETTINGS = LaunchSettings(startup_timeout_s=2, timeout_s=2, eval_timeout_s=2)


@pytest.fixture
def create(monkeypatch):
    real = dist.init_process_group
    monkeypatch.setattr(dist, "init_process_group", lambda _, **options: real("gloo", **options))

    def create(connect, give_up=print):
        monkeypatch.setattr(process_groups, "_connect_nccl", connect)
        process_groups.create(dist.HashStore, 0, [[0]], "nccl", SETTINGS, give_up)

    yield create
    dist.destroy_process_group()


def test_nccl_has_to_connect_within_the_start_up_deadline(create):
    advice, given_up = [], threading.Event()
    create(lambda: given_up.wait(30), lambda text: (advice.append(text), given_up.set()))
    assert "Set NCCL_SOCKET_IFNAME" in advice[0]


@pytest.mark.parametrize(
    ("text", "kind", "phrase"),
    [
        ("Bootstrap : no socket interface found", GroupError, "Set NCCL_SOCKET_IFNAME"),
        ("ncclInvalidUsage: Duplicate GPU detected : rank 0 and rank 1", D2DistError, "MIG slices"),
        ("CUDA error: out of memory", RuntimeError, "^CUDA error: out of memory$"),
    ],
)
def test_only_a_network_error_gets_advice_on_the_network(create, text, kind, phrase):
    def fail():
        raise RuntimeError(text)

    with pytest.raises(kind, match=phrase):
        create(fail)


def test_a_rank_does_not_wait_for_ever_on_nccls_shutdown(monkeypatch, caplog):
    def check(_):
        monkeypatch.setattr(dist, "get_backend", lambda *_: "nccl")
        monkeypatch.setattr(dist, "destroy_process_group", lambda: time.sleep(600))
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(process_groups, "_DESTROY_S", 0.1)
        process_groups.destroy(0)
        return caplog.text

    assert "NCCL has not shut down" in on_ranks(1, check)[0]


def test_a_destructor_cannot_hang_the_exit_but_atexit_handlers_take_their_time():
    code = """
import atexit, time
from d2dist.processes import bound_shutdown
class Group:
    def __del__(self, sleep=time.sleep):
        sleep(600)
group = Group()
atexit.register(lambda: time.sleep(2) or print("uploaded", flush=True))
bound_shutdown(1)
"""
    command = Command(PYTHON, "-c", code).wait(60)
    assert (command.status, command.output) == (-signal.SIGALRM, "uploaded\n")


@pytest.mark.smoke
def test_groups_can_be_destroyed_right_after_a_collective(tmp_path):
    """A plain `destroy_process_group` hangs within some rounds of this, before torch 2.10."""

    def rounds(rank):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        for number in range(40):
            dist.init_process_group("gloo", f"file://{tmp_path}/{number}", LIMIT, 3, rank)
            dist.barrier()
            dist.all_gather([torch.ones(9) for _ in range(3)], torch.ones(9))
            process_groups.destroy(None)

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rounds, args=(rank,), daemon=True) for rank in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(60)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0] * 3
