"""Telling GPUs apart where torch gives no UUID, as before 2.5. The driver is a mock."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from d2dist.launcher import devices


@pytest.fixture
def gpu_of_task(monkeypatch):
    """The id that a task finds for its one GPU, which it knows as GPU 0."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")

    def find(task, card):
        def load(name):
            if card is None:
                raise OSError(name)
            return SimpleNamespace(
                cuInit=lambda _: 0,
                cuDeviceGet=lambda *_: 0,
                cuDeviceGetUuid=lambda raw, _: setattr(raw, "raw", card * 16),
            )

        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setenv("SLURM_PROCID", str(task))
        return devices.survey("cuda", "auto")[1]

    return find


def test_the_driver_tells_cards_apart(gpu_of_task):
    assert gpu_of_task(0, b"a") == gpu_of_task(1, b"a") != gpu_of_task(1, b"b")


def test_without_it_each_task_is_taken_to_have_its_own(gpu_of_task):
    assert gpu_of_task(0, None) == gpu_of_task(0, None) != gpu_of_task(1, None)
