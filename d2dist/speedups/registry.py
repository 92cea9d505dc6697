"""The speed-ups by name, and a set of them as one."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from d2dist.speedups.channels_last import ChannelsLast
from d2dist.speedups.fold_norms import FoldNorms
from d2dist.speedups.mask_targets import MaskTargets
from d2dist.speedups.merge_levels import MergeLevels
from d2dist.speedups.prefetch import Prefetch
from d2dist.speedups.protocol import Speedup
from d2dist.speedups.sparse_rpn import SparseRpn

# In the order in which a trial takes them, since it may run out of time.
KINDS: dict[str, type[Speedup]] = {
    "fold_norms": FoldNorms,
    "sparse_rpn": SparseRpn,
    "channels_last": ChannelsLast,
    "merge_levels": MergeLevels,
    "mask_targets": MaskTargets,
    "prefetch": Prefetch,
}


class Speedups(dict[str, Speedup]):
    """Some speed-ups, by name."""

    @classmethod
    def suiting(cls, model: nn.Module, names: Iterable[str]) -> "Speedups":
        """Those of `names` that have something to speed up in `model`."""
        wanted = set(names)
        built = {name: kind(model) for name, kind in KINDS.items() if name in wanted}
        return cls({name: each for name, each in built.items() if each.suits()})

    def needing_no_trial(self) -> list[str]:
        return [name for name, each in self.items() if not each.needs_trial()]

    @contextlib.contextmanager
    def during_pass(self, inputs: Any) -> Iterator[Any]:
        with contextlib.ExitStack() as active:
            for each in self.values():
                inputs = active.enter_context(each.during_pass(inputs))
            yield inputs
