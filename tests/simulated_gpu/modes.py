"""Two of torch's modes: one shows Python a tensor's card, and one tracks it through operators."""

import contextlib
import threading

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated_gpu import kernels, nccl
from tests.simulated_gpu.card import HOST, UNKNOWN, card, place_of, put, tensors_in, thread, wrap

_FROM_PYTHON_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
# CUDA's autocast runs these in float32, and the CPU's does not.
_AUTOCAST_TO_FLOAT32 = {
    *("exp", "log", "log2", "pow", "__pow__", "rsqrt", "sum", "cumsum", "norm", "softmax"),
    *("log_softmax", "softplus", "layer_norm", "group_norm"),
}
_NEED_THE_RESULT = {"_local_scalar_dense", "nonzero", "equal", "nms", "_unique2", "masked_select"}
_ACROSS_DEVICES = {"copy_", "_foreach_copy_", "set_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def install():
    def in_a_thread(bootstrap, self):
        with Functions(), Operators():
            bootstrap(self)

    def in_a_backward_pass(run, *args, **kwargs):
        with Functions():  # for hooks and custom functions
            return run(*args, **kwargs)

    wrap(threading.Thread, "_bootstrap_inner", in_a_thread)
    wrap(torch.autograd, "_engine_run_backward", in_a_backward_pass)
    Functions().__enter__()
    Operators().__enter__()


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return _attribute(func, *args)
        if name in ("_parse_to", "device", "untyped_storage"):
            return func(*args, **kwargs)
        tensor = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if tensor is None:
            return _call(func, name, args, kwargs, HOST)
        if name in ("cpu", "cuda"):
            device = name if args[1:] in ((), (None,)) else args[1]
            return _moved(tensor, card.place_named(device))
        if name == "to" and (moved := _to(*args, **kwargs)) is not None:
            return moved
        if (place := place_of(tensor)) != HOST:
            if name in ("numpy", "__array__"):
                raise TypeError(f"can't convert cuda:{place} device type tensor to numpy.")
            if name == "record_stream":
                tensor.untyped_storage().allocation.is_on_other_streams = True
                return None
            if name == "tolist":
                card.wait()
            is_widened = name in _AUTOCAST_TO_FLOAT32 and torch.is_autocast_enabled("cpu")
            if is_widened and tensor.is_floating_point():
                args = tensor.to(torch.promote_types(tensor.dtype, torch.float32)), *args[1:]
        return _call(func, name, args, kwargs, place)


def _attribute(getter, tensor, *rest):
    name = getattr(getter.__self__, "__name__", "")
    if name not in ("device", "is_cuda", "is_cpu") or (place := place_of(tensor)) == HOST:
        return getter(tensor, *rest)
    if name == "device":
        return torch.device("cuda", thread.device if place == UNKNOWN else place)
    return name == "is_cuda"


def _call(func, name, args, kwargs, place_of_first):
    """Call `func` on the CPU, and have its results land where its arguments say."""
    place = next((each for each in map(place_of, tensors_in(args)) if each != HOST), HOST)
    wanted = None if kwargs.get("device") is None else card.place_named(kwargs["device"])
    if wanted is not None:
        place, kwargs["device"] = wanted, "cpu"
        if name == "as_tensor" and args and isinstance(args[0], torch.Tensor):
            return _moved(args[0], place, kwargs.get("dtype"))
    elif name in _FROM_PYTHON_DATA:
        place = place_of_first
    with _results_in(place, is_forced=wanted is not None or name == "__deepcopy__"):
        result = func(*args, **kwargs)
    if name in _FROM_PYTHON_DATA and place != HOST and not (args and result is args[0]):
        card.wait()
        return put(result.clone() if place_of(result) == HOST else result, place)
    return put(result, place) if name == "__deepcopy__" else result


def _to(tensor, *args, copy=False, **kwargs):
    """`Tensor.to`, or None for a device that is not simulated."""
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        place = place_of(args[0])
    elif (place := place_of(tensor) if device is None else card.place_named(device)) is None:
        return None
    return _moved(tensor, place, dtype, copy, memory_format, non_blocking)


def _moved(tensor, place, dtype=None, copy=False, memory_format=None, non_blocking=False):
    source = place_of(tensor)
    if source != place and HOST in (source, place) and not non_blocking:
        card.wait()
    copy = copy or source != place
    with _results_in(place, is_forced=True):
        return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=memory_format)


@contextlib.contextmanager
def _results_in(place, is_forced):
    former = thread.target, thread.target_is_forced
    thread.target, thread.target_is_forced = place, is_forced
    try:
        yield
    finally:
        thread.target, thread.target_is_forced = former


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):  # or every process would import it
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return _run(op, op._opname, args, kwargs or {})


def _run(op, name, args, kwargs):
    inputs = list(tensors_in([*args, *kwargs.values()]))
    places = list(map(place_of, inputs))
    if op.namespace == "c10d":
        nccl.check_collective(name, args, places)
        return op(*args, **kwargs)
    cards = [each for each in places if each not in (HOST, UNKNOWN)]
    if cards and name not in _ACROSS_DEVICES:
        _require_one_device(op, name, inputs, places)
    place = thread.target if thread.target_is_forced or not inputs else (cards or places)[0]
    is_alias = op.is_view or name in ("set_", "lift_fresh")
    if is_alias or (place in (HOST, UNKNOWN) and not cards):
        result = op(*args, **kwargs)
    else:
        has_a_mask = name in _INDEXING and any(each.dtype == torch.bool for each in inputs[1:])
        crosses = name == "copy_" and HOST in places and inputs[1].dim()
        card.wait() if name in _NEED_THE_RESULT or has_a_mask or crosses else card.require_sound()
        result = kernels.launch(op, name, args, kwargs)
    if not (is_alias or op._schema.is_mutable):
        for tensor in tensors_in([result]):
            put(tensor, place)
    return result


def _require_one_device(op, name, inputs, places):
    """The host may give a scalar that is only read, and the indices into a card's tensor."""
    if name in _INDEXING and places[0] != HOST:
        return
    found = {p for tensor, p in zip(inputs, places, strict=True) if p != HOST or tensor.dim()}
    if op._schema.is_mutable:
        found.add(places[0])
    if len(found - {UNKNOWN}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device: {op} got {found}")
