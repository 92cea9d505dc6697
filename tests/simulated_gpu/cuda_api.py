"""`torch.cuda`, autocast and the saving of tensors, for the simulated card."""

import contextlib
import gc
import multiprocessing.util
import socket
import time
import uuid
from types import SimpleNamespace

import torch
import torch.cuda.nccl

from tests.simulated_gpu.card import UNKNOWN, Allocation, card, thread, wrap

_CYCLES_A_SECOND = 2e9


class Event:
    def __init__(self, enable_timing=False):
        self._time = None

    def record(self, stream=None):
        card.require_sound()
        self._time = max(time.perf_counter(), card.busy_until)

    def query(self):
        return self._time <= time.perf_counter()

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("CUDA error: device not ready")
        return 1000 * (end._time - self._time)


class Stream(torch.Stream):
    def __new__(cls, device=None):
        card.start()
        return super().__new__(cls, device="cpu")

    def synchronize(self):
        card.wait()


def set_device(device):
    thread.device = card.place_named(device)


@contextlib.contextmanager
def on_device(device):
    former = thread.device
    set_device(device)
    try:
        yield
    finally:
        thread.device = former


def properties(device=None):
    name = card.names[card.place_named("cuda" if device is None else device)]
    own = uuid.uuid5(uuid.NAMESPACE_DNS, f"{name}.{socket.gethostname()}")
    return SimpleNamespace(
        name="Simulated GPU", major=8, minor=0, uuid=own, total_memory=card.capacity
    )


def rng_state(device="cuda"):
    card.start()
    return card.generator.get_state()


def keep_busy(cycles):
    card.busy_until = time.perf_counter() + cycles / _CYCLES_A_SECOND


_TORCH_CUDA = {
    # Devices.
    "is_available": card.is_available,
    "is_initialized": card.is_started,
    "_is_in_bad_fork": card.is_in_a_fork,
    "device_count": lambda: len(card.names),
    "current_device": lambda: card.place_named("cuda"),
    "set_device": set_device,
    "device": on_device,
    "get_device_properties": properties,
    "is_bf16_supported": lambda *_, **__: True,
    # Streams.
    "Event": Event,
    "Stream": Stream,
    "current_stream": Stream,
    "default_stream": Stream,
    "stream": contextlib.nullcontext,
    "is_current_stream_capturing": lambda: False,
    "synchronize": lambda device=None: card.wait(),
    "set_sync_debug_mode": lambda mode: setattr(card, "forbids_waits", mode == "error"),
    "_sleep": keep_busy,
    # Memory.
    "empty_cache": card.require_sound,
    "mem_get_info": lambda device=None: (card.capacity - card.used, card.capacity),
    "memory_allocated": lambda device=None: card.used,
    "memory_reserved": lambda device=None: card.used,
    "max_memory_allocated": lambda device=None: card.peak,
    "max_memory_reserved": lambda device=None: card.peak,
    "reset_peak_memory_stats": lambda device=None: setattr(card, "peak", card.used),
    # Random numbers.
    "manual_seed": card.generator.manual_seed,
    "manual_seed_all": lambda seed: card.generator.manual_seed(int(seed)),  # it may be text
    "get_rng_state": rng_state,
    "set_rng_state": lambda state, device="cuda": card.generator.set_state(state),
}


def install():
    vars(torch.cuda).update(_TORCH_CUDA)
    torch.cuda.nccl.version = lambda: (2, 27, 5)
    torch.serialization.register_package(5, _location_of, _restored_to)
    wrap(torch.autocast, "__init__", _autocast_on_the_cpu)
    wrap(torch._C, "_group_tensors_by_device_and_dtype", _grouped_by_card)
    # A real worker collects its parent's garbage sooner or later. This one always does.
    multiprocessing.util.register_after_fork(card, lambda _: gc.collect())


def _location_of(storage):
    allocation = getattr(storage, "allocation", None)
    if allocation is None:
        return None
    return "cuda" if allocation.place == UNKNOWN else f"cuda:{allocation.place}"


def _restored_to(storage, location):
    if not location.startswith("cuda"):
        return None
    storage.allocation = Allocation(card.place_named(location), storage.nbytes())
    return storage


def _autocast_on_the_cpu(initialize, self, device_type, dtype=None, *args, **kwargs):
    if device_type == "cuda":
        device_type, dtype = "cpu", dtype or torch.float16
    initialize(self, device_type, dtype, *args, **kwargs)


def _grouped_by_card(group, *args):
    groups = group(*args).items()
    return {(lists[0][0].device, dtype): (lists, order) for (_, dtype), (lists, order) in groups}
