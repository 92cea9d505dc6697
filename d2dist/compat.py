"""Every difference between the versions of torch and Python that d2dist runs on.

Elsewhere, only calls that torch 2.1 has are used. Every patch of torch is here too. d2compat.py
does the same for detectron2.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import multiprocessing.util
import os
import re
import socket
import sys
import tempfile
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist

from d2dist.errors import ConfigError, NotInstalledError

OLDEST_TORCH = (2, 1)
TORCH = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

if TORCH < OLDEST_TORCH:  # its TCPStore cannot take over a socket
    raise NotInstalledError(
        f"d2dist needs torch {'.'.join(map(str, OLDEST_TORCH))} or later, but {sys.executable} "
        f"has torch {torch.__version__}. Upgrade it, or run `make setup` in d2dist's checkout."
    )

# torch 2.16 has no `torch.jit.script`, which fvcore and detectron2 call as they are imported. They
# use it only to speed up a few functions, which then run as they are written.
if not hasattr(torch.jit, "script"):
    vars(torch.jit)["script"] = lambda function, *_, **__: function

_COLLECTIVE = re.compile(r"all_|broadcast|gather|scatter|reduce(?!_op)|(monitored_)?barrier")

# A module's own parameters and buffers, as the dicts that hold them.
parameters_in, buffers_in = attrgetter("_parameters"), attrgetter("_buffers")

# Whether `torch.compile` is tracing the caller. The public name came with torch 2.3.
is_compiling = torch.compiler.is_compiling if TORCH >= (2, 3) else torch._utils.is_compiling

_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"

# A socket's path has at most 107 bytes, of which multiprocessing takes up to 36.
_LONGEST_SOCKET_FOLDER, _SHORT_FOLDERS = 71, ("/tmp", "/var/tmp", "/dev/shm")


@contextlib.contextmanager
def patched(owner: Any, **attributes: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name, value in attributes.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def collectives_wrapped(wrapper: Callable, *also: str) -> contextlib.AbstractContextManager:
    """Have torch's collectives, and the functions in `also`, call `wrapper(that function, ...)`."""
    names = [*filter(_COLLECTIVE.match, dir(dist)), *also]
    return patched(dist, **{n: functools.partial(wrapper, getattr(dist, n)) for n in names})


def collectives_raising(
    error: type[BaseException], *also: str
) -> contextlib.AbstractContextManager:
    """Make torch's collectives, and the functions in `also`, raise in code that some ranks skip.

    Such a call would wait for the other ranks for ever. torch has no hook that could refuse it,
    and a timeout would leave the group unusable, so the functions themselves are replaced.
    """

    def refuse(*_: Any, **__: Any) -> None:
        raise error

    return collectives_wrapped(refuse, *also)


@contextlib.contextmanager
def acting_alone(group: Any) -> Iterator[None]:
    """Make `group`, which holds this rank alone, the default one. A collective on another raises.

    Code that calls collectives can then fail on one rank, and no other waits for it.
    """

    def on_no_other(collective: Callable, *args: Any, **kwargs: Any) -> Any:
        named = (each for each in (*args, *kwargs.values()) if isinstance(each, dist.ProcessGroup))
        if any(each is not group for each in named):
            raise RuntimeError("it calls a collective on a process group of its own")
        return collective(*args, **kwargs)

    with patched(dist.group, WORLD=group), collectives_wrapped(on_no_other):
        yield


class NotCopied(functools.partial):
    """A forward pre-hook that turns into one that does nothing, in a model's copy or pickle."""

    def __reduce__(self) -> tuple:
        return getattr, ({}, "get")  # (module, inputs) gives inputs, and unpickles without d2dist


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether a call of `module` runs anything but its class's `forward`."""
    own, shared = vars(module), vars(torch.nn.modules.module)
    return "forward" in own or any(own[kind] or shared[f"_global{kind}"] for kind in _HOOKS)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` has wrapped `module`, or its own `compile` was called."""
    return "_orig_mod" in module._modules or bool(getattr(module, "_compiled_call_impl", None))


def crashes_in_channels_last(conv: torch.nn.Conv2d) -> bool:
    """On some CPUs, oneDNN corrupts the heap in a strided 1 x 1 convolution of few channels."""
    is_strided_1x1 = conv.kernel_size == (1, 1) and conv.stride != (1, 1)
    return conv.weight.is_cpu and is_strided_1x1 and conv.weight.shape[1] < 8


def uses_tf32() -> bool:
    """Whether CUDA's convolutions or matrix products may round their inputs to 10 bits."""
    return any(getattr(owner, name) not in (off, "none") for owner, name, off in _tf32_switches())


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for owner, name, off in _tf32_switches():
            if getattr(owner, name) not in (off, "none"):
                undo.enter_context(patched(owner, **{name: off}))
        yield


def _tf32_switches() -> list[tuple[Any, str, Any]]:
    """From 2.9 on, reading the old flags raises if a config has set the new ones."""
    cudnn: Any = torch.backends.cudnn
    if TORCH >= (2, 9):
        return [
            (each, "fp32_precision", "ieee") for each in (cudnn.conv, torch.backends.cuda.matmul)
        ]
    return [(each, "allow_tf32", False) for each in (cudnn, torch.backends.cuda.matmul)]


def grad_scaler(device: str, enabled: bool, **options: Any) -> Any:
    if TORCH < (2, 3):  # before 2.3 there is a scaler only for CUDA
        return torch.cuda.amp.GradScaler(enabled=enabled, **options)
    return torch.amp.GradScaler(device, enabled=enabled, **options)


def reduces_natively(dtype: str) -> bool:
    """Whether both gloo and NCCL can reduce tensors of `dtype`."""
    usual = ("float16", "float32", "float64", "int8", "uint8", "int32", "int64")
    return dtype in usual or (dtype == "bfloat16" and TORCH >= (2, 3))


def nccl_options(gpu_index: Any) -> dict[str, Any]:
    """The arguments with which `init_process_group` puts NCCL on this GPU.

    From 2.15 on, it ignores `set_device`, and without a `device_id` guesses the GPU from the rank.
    Earlier, a `device_id` would only connect every subgroup at once, which costs GPU memory.
    """
    return {"device_id": torch.device("cuda", gpu_index)} if TORCH >= (2, 15) else {}


def tcp_store(
    address: tuple[str, int], world_size: int, listener: socket.socket | None, timeout: timedelta
) -> Any:
    """A store's client, or with `listener` its server, which takes that socket over."""
    options: dict[str, Any] = {"wait_for_workers": False}
    if (2, 4) <= TORCH < (2, 8):  # libuv became the default, but could not yet take a socket
        options["use_libuv"] = False
    with contextlib.ExitStack() as stack:
        if TORCH == (2, 5):  # both ends fail if no name server answers a peer's reverse lookup
            stack.enter_context(_without_dns())
            options |= {"world_size": world_size, "wait_for_workers": True}
        store = dist.TCPStore(
            *address,
            is_master=listener is not None,
            timeout=timeout,
            master_listen_fd=None if listener is None else listener.detach(),
            **options,
        )
    # 2.5 also logs the store's repr, which makes that lookup again.
    return dist.PrefixStore("", store) if TORCH == (2, 5) else store


@contextlib.contextmanager
def _without_dns() -> Iterator[None]:
    """Have glibc look hosts up in /etc/hosts alone, where not finding one is no error."""
    settings = Path("/etc/nsswitch.conf")
    usual = re.search(rb"(?m)^hosts:([^#\n]+)", settings.read_bytes() if settings.exists() else b"")
    configure = ctypes.CDLL(None)["__nss_configure_lookup"]
    configure(b"hosts", b"files")
    try:
        yield
    finally:
        configure(b"hosts", usual[1].strip() if usual else b"files dns")


@contextlib.contextmanager
def default_group_timeout(timeout: timedelta, usual: timedelta, gloo_group: Any) -> Iterator[None]:
    """Have collectives that name no group wait for `timeout`, which `gloo_group` was made with.

    gloo ignores a changed timeout before 2.9, so that group becomes the default one. NCCL obeys
    from 2.2 on, and a second NCCL group would cost GPU memory.
    """
    change = getattr(dist, "set_timeout", getattr(dist.distributed_c10d, "_set_pg_timeout", None))
    with contextlib.ExitStack() as undo:
        if change is not None and dist.get_backend() == "nccl":
            change(timeout)
            undo.callback(change, usual)
        else:
            undo.enter_context(patched(dist.group, WORLD=gloo_group))
        yield


def destroy_process_groups() -> None:
    """Destroy all groups, while keeping their backends alive to avoid a deadlock before torch 2.10.

    There a group's destructor holds the GIL while it joins gloo's threads, and a thread that is
    freeing the last collective's tensors needs the GIL. A backend's own destructor releases it.
    """
    known = dist.distributed_c10d._world.pg_map if TORCH < (2, 10) else {}
    backends = [
        group._get_backend(torch.device(device))
        for group in known
        for name, device in (("gloo", "cpu"), ("nccl", "cuda"))
        if dist.get_backend(group) == name
    ]
    dist.destroy_process_group()
    backends.clear()


def collectives_started() -> int | None:
    """How many collectives this rank has entered on the default group, if torch tells."""
    count = getattr(dist.group.WORLD, "_get_sequence_number_for_group", None)
    try:
        return count() if count else None
    except RuntimeError:  # a backend that does not count
        return None


@contextlib.contextmanager
def broadcast_buffers_allowed() -> Iterator[None]:
    """Silence torch 2.13's deprecation of DDP's `broadcast_buffers`, which stock configs set.

    Its successor is no substitute yet: that one overwrites each rank's buffers at the start.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
        yield


def ddp_on_the_models_device() -> contextlib.AbstractContextManager:
    """Correct `device_ids=[local rank]`, which is wrong on the CPU and if a task sees one GPU."""
    ddp = torch.nn.parallel.DistributedDataParallel
    init = ddp.__init__

    @functools.wraps(init)
    def corrected(
        self: Any,
        module: Any,
        device_ids: Any = None,
        output_device: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        devices = [*{parameter.device for parameter in module.parameters()}]
        if len(device_ids or ()) == len(devices) == 1:
            device_ids, output_device = None if devices[0].type == "cpu" else devices, None
        with broadcast_buffers_allowed():
            init(self, module, device_ids, output_device, *args, **kwargs)

    return patched(ddp, __init__=corrected)


def before_optimizer_steps(call: Callable[[], None]) -> contextlib.AbstractContextManager:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    return register_optimizer_step_pre_hook(lambda *_: call())


def can_skip_reduction(model: Any) -> bool:
    """Whether DDP's `no_sync` gives the right gradients for this model.

    A static graph forbids it. Before 2.4, `find_unused_parameters` overlooks what was used under
    it, and leaves those gradients unreduced (pytorch/pytorch#69031).
    """
    if not hasattr(model, "no_sync") or getattr(model, "static_graph", False):
        return False
    return TORCH >= (2, 4) or not getattr(model, "find_unused_parameters", False)


def gpu_uuid(index: int) -> str | None:
    """A GPU's UUID. torch before 2.5 lacks it, so ask the driver, which numbers GPUs alike."""
    if found := getattr(torch.cuda.get_device_properties(index), "uuid", None):
        return str(found)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:  # ROCm
        return None
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), index)
        or driver.cuDeviceGetUuid(raw, device)
    )
    return None if failed else str(uuid.UUID(bytes=raw.raw))


def load_checkpoint(file: Path | IO[bytes], *, mmap: bool = False) -> Any:
    """Load a checkpoint as detectron2 will: from torch 2.6 on, that is with `weights_only`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using `torch.load`", FutureWarning)  # 2.4, 2.5
        source = str(file) if isinstance(file, Path) else file  # a Path fails before 2.3
        return torch.load(source, map_location="cpu", mmap=mmap)


def loading_plain_data() -> contextlib.AbstractContextManager:
    """Have `torch.load` refuse code, as it does by itself from 2.6 on, with the same way out."""
    if TORCH >= (2, 6) or os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD") == "1":
        return contextlib.nullcontext()
    return patched(torch, load=functools.partial(torch.load, weights_only=True))


@contextlib.contextmanager
def noting_the_environment() -> Iterator[dict[str, str]]:
    """Collect the variables that this block reads from `os.environ`."""
    read: dict[str, str] = {}
    usual, thread = os._Environ.__getitem__, threading.current_thread()

    def noting(environment: Any, name: str) -> str:
        value = usual(environment, name)
        if threading.current_thread() is thread:
            read[name] = value
        return value

    with patched(os._Environ, __getitem__=noting):
        yield read


def prepare_for_workers() -> None:
    """Have loader workers be forked, and give them a folder in which a socket can be bound."""
    # Under Python 3.14's new default, each worker would copy the dataset. Any use of
    # multiprocessing pins the default, so it cannot be told from a user's choice.
    if sys.version_info >= (3, 14) and multiprocessing.get_start_method() == "forkserver":
        multiprocessing.set_start_method("fork", force=True)
    # A worker hands its tensors over through a socket in TMPDIR. If that path is too long, a thread
    # of the worker fails, and the loader waits for ever. Later Pythons also avoid that themselves.
    if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_FOLDER:
        short = next((each for each in _SHORT_FOLDERS if os.access(each, os.W_OK)), None)
        if short is None:
            raise ConfigError(
                f"TMPDIR={tempfile.gettempdir()} is too long for the loader workers' sockets. Set "
                f"it to a path of at most {_LONGEST_SOCKET_FOLDER} characters."
            )
        own = vars(multiprocessing.current_process())["_config"]  # which children inherit
        if not own.get("tempdir", "").startswith(f"{short}/pymp-"):
            own.pop("tempdir", None)
            with patched(tempfile, tempdir=short):
                multiprocessing.util.get_temp_dir()
            # For torch's file_system strategy. Python's own temporary files stay where they were.
            multiprocessing.util.register_after_fork(os, lambda _: os.putenv("TMPDIR", short))
