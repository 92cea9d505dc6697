"""Keeps detectron2's `read_image` from clipping an image that has more than 8 bits a channel."""

import numpy as np
from PIL import Image

from d2dist import d2compat

_DEEP_MODES = "I", "F"  # the first letter of Pillow's modes, such as I;16
_WHITE_IN_16_BITS = 2**16 - 1  # it becomes 255, as it should, and so does a label to ignore


def problem_with_depth(image: Image.Image, wanted_format: str | None) -> str | None:
    """What a conversion to `wanted_format` would destroy. Only a deep image is decoded."""
    if not image.mode.startswith(_DEEP_MODES) or (wanted_format or "F").startswith(_DEEP_MODES):
        return None
    pixels = np.asarray(image)
    if ((pixels > 255) & (pixels != _WHITE_IN_16_BITS)).any():
        fate = "clip all above 255 to white"
    elif image.mode == "F" and pixels.max() <= 1 and (pixels % 1).any():
        fate = "round them to black"
    else:
        return None
    return (
        f"it has more than 8 bits a channel (mode {image.mode}), with values up to "
        f"{pixels.max():g}, and detectron2 would {fate}. Scale the images to 8-bit, or read them "
        f"in a mapper of your own"
    )


def refuse_clipping(is_on: bool) -> None:
    """Have such an image be a bad sample, in this process and in those that it forks."""
    d2compat.before_converting_images(_refuse if is_on else lambda *_: None)


def _refuse(image: Image.Image, wanted_format: str | None) -> None:
    if problem := problem_with_depth(image, wanted_format):
        raise OSError(f"{problem}. To have it clipped, set d2dist.checks.skip=[images]")
