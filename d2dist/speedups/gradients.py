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


def sample(parameters: Iterable[torch.Tensor]) -> Gradients:
    """Enough of the gradients to compare them, in little memory. A missing one counts as zero."""
    found = []
    for each in parameters:
        whole = torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
        some = whole.flatten()[:: each.numel() // _ELEMENTS | 1]
        found.append(some.abs() if some.is_complex() else some)
    flat = torch.cat([each.double() for each in found]).cpu()
    return [each.numpy() for each in flat.split([len(each) for each in found])]


def agreements(batches: Sequence[Sequence[Gradients]]) -> list[bool]:
    """For each batch, whether every parameter's gradient is within the noise of stock's.

    A batch has stock's gradients, those with the weights rounded anew, and those to be judged.
    """
    noise = np.median([_distances(stock, nudged) for stock, nudged, _ in batches], axis=0)
    # One parameter's noise may be small by chance, so none counts as less than the usual.
    limits = _MARGIN * np.maximum(noise, np.median(noise[noise > 0]) if (noise > 0).any() else 0)
    return [bool((_distances(stock, tried) <= limits).all()) for stock, _, tried in batches]


def _distances(first: Gradients, second: Gradients) -> np.ndarray:
    """Each parameter's distance between the two, as a share of the larger."""
    norm = np.linalg.norm
    pairs = zip(first, second, strict=True)
    with np.errstate(invalid="ignore"):  # infinite gradients give NaN, which agrees with nothing
        return np.array([norm(a - b) / (max(norm(a), norm(b)) or 1) for a, b in pairs])
