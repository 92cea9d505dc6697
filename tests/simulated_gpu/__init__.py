"""A simulated GPU, on which a CPU-only torch takes its CUDA branches and computes real numbers.

Tensors stay CPU tensors, so autograd, DDP and gloo run as they are. docs/architecture.md says what
the simulation shows. These variables control it:

    CUDA_VISIBLE_DEVICES   the cards, by default two
    SIMULATED_GPU_MIB      each process's memory on its card
    SIMULATED_TORCH        the version that torch claims, which decides how NCCL chooses its card
"""

import os
from pathlib import Path

import torch

SITE = Path(__file__).with_name("site")  # on PYTHONPATH, it gives every new process the card
WHY_UNAVAILABLE = (
    None
    if torch.__version__.startswith("2.10.") and not torch.backends.cuda.is_built()
    else "The simulated GPU uses private names of torch, and needs a CPU build of 2.10."
)


def install():
    """Give this process the simulated cards, for good."""
    from tests.simulated_gpu import cuda_api, modes, nccl

    torch.__version__ = type(torch.__version__)(os.getenv("SIMULATED_TORCH", torch.__version__))
    for part in (cuda_api, nccl, modes):
        part.install()
