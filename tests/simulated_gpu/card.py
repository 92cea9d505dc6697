"""The simulated card's state: its memory, its queue, its errors, and where each tensor lies."""

import functools
import os
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import torch

# A place is a card's index, or one of these. UNKNOWN is for a tensor that C++ made by itself.
HOST, UNKNOWN = "host", "unknown"

_TORCH, _HERE = Path(torch.__file__).parent, Path(__file__).parent
# A wait counts for the code that called torch, unless it comes from DDP or from a backward pass.
_ACTS_BY_ITSELF = str(_TORCH / "nn" / "parallel"), str(_TORCH / "autograd")


class Card:
    def __init__(self):
        self.names = [n for n in os.getenv("CUDA_VISIBLE_DEVICES", "0,1").split(",") if n]
        self.capacity = int(float(os.getenv("SIMULATED_GPU_MIB", 16384)) * 2**20)
        self.used = self.peak = 0
        self.generator = torch.Generator()
        self.waits = Counter()  # how often the host has waited, by the file that made it
        self.forbids_waits = False
        self.busy_until = 0.0
        self.error = None  # of a failed kernel, which spoils the card for good
        self.queried_by = self.started_by = None  # the ids of processes

    def is_available(self):
        self.queried_by = self.queried_by or os.getpid()  # as in torch, that spoils later forks
        return bool(self.names)

    def is_in_a_fork(self):
        return self.queried_by not in (None, os.getpid())

    def is_started(self):
        return self.started_by == os.getpid()

    def start(self):
        if self.is_in_a_fork():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        if not self.is_available():
            raise RuntimeError("No CUDA GPUs are available")
        self.started_by = os.getpid()

    def require_sound(self):
        self.start()
        if self.error:
            raise RuntimeError(self.error)

    def wait(self):
        self.require_sound()
        if self.forbids_waits:
            raise RuntimeError("called a synchronizing CUDA operation")
        frame = sys._getframe()
        while (path := frame.f_code.co_filename).startswith((str(_TORCH), str(_HERE))):
            if path.startswith(_ACTS_BY_ITSELF) or not frame.f_back:
                break
            frame = frame.f_back
        self.waits[path] += 1
        time.sleep(max(0, self.busy_until - time.perf_counter()))

    def place_named(self, device):
        """The place that a `device` argument names, or None for the likes of "meta"."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return HOST if device.type == "cpu" else None
        self.start()
        index = thread.device if device.index is None else device.index
        if index >= len(self.names):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return index


class ThreadState(threading.local):
    device = 0
    target = UNKNOWN  # where an operator without inputs puts its result
    target_is_forced = False  # one with inputs does too


card, thread = Card(), ThreadState()


class Allocation:
    """The attribute by which a storage is on a card. It holds the memory until it is dropped."""

    size, is_on_other_streams = 0, False

    def __init__(self, place, size):
        self.place = place
        if place == UNKNOWN:
            return
        if card.used + size > card.capacity:
            raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} B")
        self.size = size
        card.used += size
        card.peak = max(card.peak, card.used)

    def __del__(self, card=card):  # the default outlives the module's globals
        card.used -= self.size
        if self.is_on_other_streams and card.started_by != os.getpid():
            os.write(2, b"terminate called: CUDA error: initialization error\n")
            os.abort()  # as the real allocator does, when it records an event in a fork


def place_of(tensor):
    if tensor.layout != torch.strided:
        return UNKNOWN
    allocation = getattr(tensor.untyped_storage(), "allocation", None)
    return allocation.place if allocation else HOST


def put(tensor, place):
    """Put a new tensor's storage in `place`. One that is already on a known card stays there."""
    if place != HOST and tensor.layout == torch.strided and not tensor.is_meta:
        storage = tensor.untyped_storage()
        if not hasattr(storage, "allocation") or storage.allocation.place == UNKNOWN != place:
            storage.allocation = Allocation(place, storage.nbytes())
    return tensor


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def wrap(owner, name, wrapper):
    """Have `owner.name(...)` call `wrapper(the original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args, **kwargs):
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
