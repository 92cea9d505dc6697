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

from d2dist import D2DistError, compat
from d2dist.cluster.topology import RankInfo, Topology, build_topology
from d2dist.launcher import process_groups
from d2dist.launcher.diagnosis import GroupError
from d2dist.settings import LaunchSettings
from tests.commands import Command
from tests.simulated_gpu.nccl import index_on_torch_2_15
from tests.support import PYTHON, RECORDED, on_ranks

GPUS, NETWORK = "--gpus-per-node", "Set NCCL_SOCKET_IFNAME"
LIMIT = timedelta(seconds=30)
SETTINGS = LaunchSettings(startup_timeout_s=2, timeout_s=2, eval_timeout_s=2)


@pytest.fixture
def create(monkeypatch):
    """Make a lone rank's groups. NCCL calls `connect` as the version of torch would."""
    real = dist.init_process_group

    def create(connect, give_up=print, *, version=(2, 10), hidden_on=None):
        def initialize(_, device_id=None, **options):
            real("gloo", **options)
            return version >= (2, 15) and connect()

        monkeypatch.setattr(dist, "init_process_group", initialize)
        monkeypatch.setattr(process_groups, "_connect_nccl", connect)
        topology = Topology(["n1"], [0], node_with_hidden_gpus=hidden_on)
        process_groups.create(dist.HashStore, 0, topology, "nccl", SETTINGS, give_up)

    yield create
    dist.destroy_process_group()


def cures_in(text):
    return [each for each in (GPUS, NETWORK, "MIG") if each in text]


@pytest.mark.parametrize(
    ("version", "hidden_on", "cures"),
    [((2, 10), None, [NETWORK]), ((2, 15), "n1", [GPUS, NETWORK])],
)
def test_nccl_has_to_connect_within_the_start_up_deadline(create, version, hidden_on, cures):
    advice, given_up = [], threading.Event()

    def give_up(text):
        advice.append(text)
        given_up.set()

    create(lambda: given_up.wait(30), give_up, version=version, hidden_on=hidden_on)
    assert cures_in(advice[0]) == cures


NO_HANDLE = "ncclSystemError: System call failed. nvmlDeviceGetHandleByPciBusId() failed: Not Found"


@pytest.mark.parametrize("version", [(2, 10), (2, 15)])
@pytest.mark.parametrize(
    ("text", "hidden_on", "kind", "cures"),
    [
        ("Bootstrap : no socket interface found", None, GroupError, [NETWORK]),
        ("Bootstrap : no socket interface found", "n1", GroupError, [NETWORK]),
        ("Failed to initialize NCCL communicator: remote error", None, GroupError, [NETWORK]),
        ("Failed to initialize NCCL communicator", "n1", GroupError, [GPUS, NETWORK]),
        (NO_HANDLE, "n1", D2DistError, [GPUS]),
        (NO_HANDLE, None, RuntimeError, []),
        ("Cuda failure 101 'invalid device ordinal'", "n1", D2DistError, [GPUS]),
        ("ncclInvalidUsage: Duplicate GPU detected : rank 0", None, D2DistError, ["MIG"]),
        ("Distributed package doesn't have NCCL built in", "n1", RuntimeError, []),
        ("Failed to initialize NCCL communicator: unhandled cuda error", None, RuntimeError, []),
        ("NCCL error: Cuda failure 2 'out of memory'", "n1", RuntimeError, []),
    ],
)
def test_an_error_gets_its_own_cure(create, version, text, hidden_on, kind, cures):
    def fail():
        raise RuntimeError(text)

    with pytest.raises(kind) as caught:
        create(fail, version=version, hidden_on=hidden_on)
    assert cures_in(str(caught.value)) == cures


LAYOUTS = {
    name: [(each["truth"]["host"], launch["env"] | each["env"]) for each in launch["tasks"]]
    for name, launch in RECORDED.items()
} | {
    "5+3": [(host, {}) for host in "aaaaabbb"],
    "4 tasks on each node": [(host, {}) for host in "aaaabbbb"],
}


@pytest.mark.parametrize("gpus_on_a_node", [5, 8])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nccl_takes_the_ranks_own_gpu_on_torch_2_15(monkeypatch, layout, gpus_on_a_node):
    class Made(Exception):
        pass

    def note(*_, device_id=None, **__):
        raise Made(device_id)

    monkeypatch.setattr(dist, "init_process_group", note)
    monkeypatch.setattr(compat, "TORCH", max(compat.TORCH, (2, 15)))
    infos, everything = [], ",".join(map(str, range(gpus_on_a_node)))
    for rank, (host, env) in enumerate(LAYOUTS[layout]):
        gpus = [host + n for n in env.get("CUDA_VISIBLE_DEVICES", everything).split(",")]
        infos.append(RankInfo(rank, len(LAYOUTS[layout]), host, "nccl", gpus))
    topology = build_topology(infos)
    for info, (_, env) in zip(infos, LAYOUTS[layout], strict=True):
        with pytest.raises(Made) as made:
            process_groups.create(list, info.rank, topology, "nccl", SETTINGS, print)
        taken = index_on_torch_2_15(made.value.args[0], env, info.rank, len(info.gpus))
        assert taken == topology.gpu_indices[info.rank]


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
