"""Runs an operator on the CPU, with a card's random numbers, rounding and failures."""

import torch

from tests.simulated_gpu.card import card

_PRODUCTS = {"convolution", "convolution_backward", "mm", "addmm", "bmm"}


def launch(op, name, args, kwargs):
    if torch.Tag.nondeterministic_seeded in op.tags:
        return _with_the_cards_generator(op, args, kwargs)
    if name in _PRODUCTS and args[0].dtype != torch.float64:
        return _on_tensor_cores(op, name, args, kwargs)
    try:
        return op(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if "out of bounds" not in str(error):
            raise
    card.error = "CUDA error: device-side assert triggered"
    raise RuntimeError(card.error)


def _with_the_cards_generator(op, args, kwargs):
    hosts = torch.get_rng_state()
    torch.set_rng_state(card.generator.get_state())
    result = op(*args, **kwargs)
    card.generator.set_state(torch.get_rng_state())
    torch.set_rng_state(hosts)
    return result


def _on_tensor_cores(op, name, args, kwargs):
    """The inputs have few bits, and the sums are in float32."""
    dtype = args[0].dtype
    settings = torch.backends.cudnn.conv if "conv" in name else torch.backends.cuda.matmul
    is_tf32 = dtype == torch.float32 and settings.fp32_precision == "tf32"
    widen = _rounded_to_tf32 if is_tf32 else torch.Tensor.float
    # oneDNN crashes on some convolutions in channels last, so they run in the usual layout.
    wide = [widen(arg).contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args]
    result = op(*wide, **kwargs)
    if not isinstance(result, torch.Tensor):
        return tuple(None if part is None else part.to(dtype) for part in result)
    is_last = args[0].dim() == 4 and args[0].stride(1) == 1 < args[0].shape[1]
    return result.to(dtype, memory_format=torch.channels_last if is_last else None)


def _rounded_to_tf32(tensor):
    dropped = 1 << 13  # TF32 keeps 10 of float32's 23 bits
    return ((tensor.view(torch.int32) + dropped // 2) & -dropped).view(torch.float32)
