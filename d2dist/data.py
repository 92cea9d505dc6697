"""Keeps release 0.1.0's paths of exported names importable, for pickles and `_target_`s."""

import sys

from d2dist.samplers import epoch as samplers
from d2dist.streams import splitting as streams

sys.modules.update({f"{__name__}.samplers": samplers, f"{__name__}.streams": streams})
