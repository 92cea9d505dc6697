"""Whether a speed-up's gradients are stock's, as nearly as stock's are its own.

Run twice, stock gives the same bits on a CPU, and any other order of additions does not. So stock's
noise is measured by rounding its weights differently. That also moves what a speed-up's rounding
may move: the sign under a ReLU, and the order of two proposals.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

Gradients = list[np.ndarray]  # evenly spaced elements of each parameter's gradient

_ELEMENTS = 4096
_MARGIN = 5  # a right speed-up strays about as far as the noise, and a wrong one by far more
_LENGTH = 0.04  # in float32, the real speed-ups change no gradient's length by more than 1%


def sample(parameters: Iterable[torch.Tensor]) -> Gradients:
    """Enough of the gradients to compare them, in little memory. A missing one counts as zero."""
    found = []
    for each in parameters:
        whole = torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
        some = whole.flatten()[:: each.numel() // _ELEMENTS | 1]
        found.append(some.abs() if some.is_complex() else some)
    flat = torch.cat([each.double() for each in found]).cpu()
    return [each.numpy() for each in flat.split([len(each) for each in found])]


def agreements(batches: Sequence[Sequence[Gradients]], in_float32: bool) -> list[bool]:
    """For each batch, whether every parameter's gradient is within the noise of stock's.

    A batch has stock's gradients, those with the weights rounded anew, and those to be judged.
    Other proposals turn a gradient far more than they stretch it. So in float32 its length is
    checked too, which shows a wrong factor that the distance would hide.
    """
    noise = np.median([_differences(stock, nudged) for stock, nudged, _ in batches], axis=0)
    # One parameter's noise may be small by chance, so none counts as less than the usual.
    usual = np.median(noise[0, noise[0] > 0]) if (noise[0] > 0).any() else 0
    limits = np.maximum(_MARGIN * noise, np.vstack([_MARGIN * usual, _LENGTH if in_float32 else 1]))
    found = [_differences(stock, tried) for stock, _, tried in batches]
    return [
        bool((each <= limits).all() and (not in_float32 or np.median(each[1]) <= _LENGTH))
        for each in found
    ]


def _differences(first: Gradients, second: Gradients) -> np.ndarray:
    """Each parameter's distance between the two, and its change of length, over the larger."""
    lengths = np.array([list(map(np.linalg.norm, each)) for each in (first, second)])
    with np.errstate(invalid="ignore"):  # infinite gradients give NaN, which agrees with nothing
        distances = [np.linalg.norm(a - b) for a, b in zip(first, second, strict=True)]
        larger = np.maximum(lengths.max(axis=0), np.finfo(float).tiny)
        return np.array([distances, np.abs(lengths[0] - lengths[1])]) / larger
