"""The global random generators, which augmentations and models draw from."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def can_resume_exactly(model: torch.nn.Module) -> bool:
    """False on CUDA outside deterministic mode, where kernels such as ROIAlign's vary by run."""
    on_cuda = any(each.is_cuda for each in model.parameters())
    return not on_cuda or torch.are_deterministic_algorithms_enabled()


def seed_numpy(seed: int) -> None:
    np.random.seed(seed & 0xFFFFFFFF)


def seed_all(seed: int) -> None:
    """Seed the CPU generators for one draw, from its 64-bit seed."""
    seed_numpy(seed)
    random.seed(seed)
    # torch gets the upper 32 bits, since torch and NumPy give one stream for one seed.
    # `torch.manual_seed` would take 100 times as long, and would reseed the GPUs.
    torch.default_generator.manual_seed(seed >> 32)


def one_draw_each() -> tuple[float, ...]:
    return np.random.rand(), random.random(), torch.rand(1, device="cpu").item()


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Leave the CPU generators as they were, so that loading data never changes a model's draws."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        torch.set_rng_state(torch_state)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, the generators of the CPU and of this rank's GPU start from `seed`."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with preserved(), torch.random.fork_rng(gpus):
        seed_all(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


class Private:
    """Inside its `with` blocks, the CPU generators give one stream that nothing else draws from."""

    def __init__(self, seed: int) -> None:
        with preserved():
            seed_all(seed)
            self._other = capture() | {"cuda": None}

    def __enter__(self) -> None:
        self._other, own = capture() | {"cuda": None}, self._other
        restore(own)

    def __exit__(self, *_: object) -> None:
        self.__enter__()


def capture() -> dict[str, Any]:
    """This rank's generators, in types that `torch.load(weights_only=True)` accepts."""
    name, words, *rest = np.random.get_state()
    version, python_words, gauss = random.getstate()
    return {
        "numpy": [name, torch.from_numpy(np.array(words, np.int64)), *rest],
        "python": [version, torch.tensor(python_words), gauss],
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def restore(state: dict[str, Any]) -> None:
    name, words, *rest = state["numpy"]
    np.random.set_state((name, words.numpy().astype(np.uint32), *rest))
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])
