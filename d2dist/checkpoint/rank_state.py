"""What each rank has of its own, which the main rank's `state_dict` leaves out."""

import numbers
from collections.abc import Container, Mapping
from typing import Any

import torch
from detectron2.utils import comm
from torch import nn

from d2dist import d2compat, rng
from d2dist.checkpoint import hook_state
from d2dist.checkpoint.format import SavedRank
from d2dist.checkpoint.plain_types import from_plain, to_plain
from d2dist.checkpoint.snapshot import on_the_cpu
from d2dist.distributed import world
from d2dist.model_state import checksum


class RankState:
    """A rank's random generators, its hooks, and the buffers and numbers of its models."""

    def __init__(self, models: Mapping[str, nn.Module], trainer: Any) -> None:
        self._trainer = trainer
        self._models = nn.ModuleDict(models)
        self._initial_numbers = self._numbers()
        self._random: dict[str, Any] | None = None  # as `restore` was given it

    def gather(self) -> list[SavedRank]:
        """Every rank's state, on the main rank. Every rank must call this."""
        state = self.alone(_as_on_main(hook_state.large_tensors(self._trainer)))
        # Buffers such as BatchNorm's running statistics are stored where they differ.
        buffers = {k: v for k, v in self._models.named_buffers() if v.layout == torch.strided}
        same = _as_on_main({name: [each] for name, each in buffers.items()})
        state["buffers"] = {k: buffers[k].data.cpu().clone() for k in buffers if k not in same}
        # Unpickling a CUDA tensor would open a context on its card, in the main rank.
        state["hooks"] = on_the_cpu(state["hooks"])
        return comm.gather(state, group=world.own_group())

    def alone(self, hooks_as_on_main: Container[str] = ()) -> SavedRank:
        """This rank's state except its buffers. The main rank's are saved with the model."""
        # Only the numbers that training changed, so that the config still decides the rest.
        initial = self._initial_numbers
        changed = {k: v for k, v in self._numbers().items() if k not in initial or initial[k] != v}
        hooks, types = to_plain(hook_state.capture(self._trainer, hooks_as_on_main))
        return SavedRank(
            random=rng.capture(), buffers={}, numbers=changed, hooks=hooks, hook_types=types
        )

    def restore(self, ranks: list[SavedRank]) -> None:
        """A rank that is new takes the main rank's state, but keeps its own generators."""
        is_new = comm.get_rank() >= len(ranks)
        state = ranks[0 if is_new else comm.get_rank()]
        for name, buffer in self._models.named_buffers():
            if name in state["buffers"] and state["buffers"][name].shape == buffer.shape:
                buffer.detach().copy_(state["buffers"][name])
        modules = dict(self._models.named_modules())
        for name, value in state["numbers"].items():
            owner, _, attribute = name.rpartition(".")
            if owner in modules:
                setattr(modules[owner], attribute, value)
        hooks = d2compat.hooks_of(self._trainer)
        main, own = (
            from_plain(each["hooks"], each["hook_types"], hooks) for each in (ranks[0], state)
        )
        hook_state.restore(self._trainer, main | own)
        self._random = None if is_new else state["random"]
        self.restore_generators()

    def restore_generators(self) -> None:
        if self._random is not None:
            rng.restore(self._random)

    def _numbers(self) -> dict[str, Any]:
        """The modules' numeric attributes, such as RetinaNet's moving-average loss normalizer."""
        return {
            f"{owner}.{name}": value
            for owner, module in self._models.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, numbers.Real) and not isinstance(value, bool)
        }


def _as_on_main(tensors: Mapping[str, list[torch.Tensor]]) -> set[str]:
    """The names whose tensors equal the main rank's. Every rank must call this."""
    if comm.get_world_size() == 1:
        return set(tensors)
    sums = {name: [checksum(t) for t in own if t.numel()] for name, own in tensors.items()}
    main = comm.all_gather(sums if comm.is_main_process() else None, world.own_group())[0]
    return {name for name in sums if sums[name] == main.get(name)}
