"""One rank on a GPU: first alone, then with the groups and watchdog of a larger run."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import d2dist
from d2dist import compat
from d2dist.cluster.detect import detect
from d2dist.cluster.topology import RankInfo
from d2dist.distributed import world
from d2dist.distributed.headers import Group
from d2dist.distributed.step_message import exchange
from d2dist.launcher import devices, lifecycle, stacks
from d2dist.rng import can_resume_exactly
from d2dist.settings import LaunchSettings
from d2dist.training.clipping import clip_gradients
from d2dist.training.moving_average import MovingAverage
from d2dist.training.pass_timer import PassTimer

DEVICE = torch.device("cuda:0")


def check_the_device():
    assert d2dist.launch(d2dist.device, launcher="local") == DEVICE
    assert not can_resume_exactly(torch.nn.Linear(1, 1).to(DEVICE))
    if torch.version.cuda:
        from_torch = compat.gpu_uuid(0)
        with mock.patch("torch.cuda.get_device_properties", lambda _: None):
            assert compat.gpu_uuid(0) == from_torch is not None


def check_collectives():
    assert d2dist.backend() == "nccl"
    values = torch.arange(9.0, device=DEVICE)
    assert torch.equal(d2dist.all_gather(d2dist.all_reduce(values)), values)
    # With one rank the calls above send nothing, so this sends what larger groups would.
    for note in ("short", "long" * 99):
        assert Group(dist.group.WORLD)._gather({"note": note}) == [{"note": note}]
    with world.evaluating():
        dist.all_reduce(values)
        dist.barrier()
    assert values.tolist() == list(range(9))


def check_that_the_update_and_the_message_wait_for_no_gpu():
    model = torch.nn.Linear(4, 4).to(DEVICE)
    ddp, average = DistributedDataParallel(model), MovingAverage(model, 0.9)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    clip_gradients(optimizer, max_norm=0.1)
    average.hook.trainer = None
    scaler = torch.cuda.amp.GradScaler(init_scale=8.0)
    for step in range(3):
        scaler.scale(ddp(torch.ones(4, device=DEVICE)).sum()).backward()
        if step:  # the first step makes the optimizer's state
            torch.cuda.set_sync_debug_mode("error")
        scaler.step(optimizer)
        average.hook.after_step()
        exchange(step=step)
        torch.cuda.set_sync_debug_mode("default")
        scaler.update()
        norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm()
        assert abs(norm.item() - 0.1) < 1e-3
        optimizer.zero_grad()


def check_that_passes_are_timed_on_the_device():
    model = torch.nn.Linear(4, 4).to(DEVICE)
    with PassTimer(model) as timer:
        start = time.perf_counter()
        loss = model(torch.ones(4, device=DEVICE)).sum()
        torch.cuda._sleep(10**9)
        dist.all_reduce(torch.ones(1, device=DEVICE))
        loss.backward()
        model.weight.grad.cpu()
        assert 0.1 < timer.take() <= time.perf_counter() - start


def check_that_a_busy_gpu_counts_as_waiting():
    with ThreadPoolExecutor() as watchdog:
        assert watchdog.submit(stacks.main_thread_report).result().state == "running"
        torch.cuda._sleep(10**10)  # clock cycles: some seconds
        assert watchdog.submit(stacks.main_thread_report).result().state == "waiting"
        torch.cuda.synchronize()


if __name__ == "__main__":
    check_the_device()
    backend, gpus = devices.survey("auto", "auto")
    settings = LaunchSettings(startup_timeout_s=90, timeout_s=90, eval_timeout_s=90)
    info = RankInfo(0, 1, socket.gethostname(), backend, gpus)
    with lifecycle.connected(detect(os.environ, launcher="local"), info, settings, print):
        check_collectives()
        check_that_the_update_and_the_message_wait_for_no_gpu()
        check_that_passes_are_timed_on_the_device()
        check_that_a_busy_gpu_counts_as_waiting()
    assert not dist.is_initialized()
