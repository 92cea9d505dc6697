"""Stops a run in which a thawed layer would not train, or would differ between the ranks."""

from torch.nn.parallel import DistributedDataParallel

from d2dist.checkpoint.trained_layers import layers_in
from d2dist.errors import ConfigError, first_few
from d2dist.run.build import Run
from d2dist.run.checks.findings import how_to_overrule
from d2dist.training.ddp import bare
from d2dist.training.trainer import Trainer

_FIX = (
    "Build the model with it thawed, and have the hook freeze it until its time. On several ranks "
    "that needs train.ddp.find_unused_parameters=true."
)


def watch(run: Run) -> None:
    skipped = tuple(run.settings.checks.skip)
    if "layers" not in skipped and isinstance(run.trainer, Trainer):  # a script's may be another
        run.trainer.check_before_each_update(_FrozenLayers(run.trainer, skipped))


class _FrozenLayers:
    """The parameters that were frozen when DDP and the optimizer were built."""

    def __init__(self, trainer: Trainer, skipped: tuple[str, ...]) -> None:
        self._model, self._bare, self._skipped = trainer.model, bare(trainer.model), skipped
        named = self._bare.named_parameters()
        self._frozen = {name: weight for name, weight in named if not weight.requires_grad}

    def __call__(self, trainer: Trainer) -> None:
        frozen = self._frozen.items()
        thawed = [name for name, each in frozen if each.requires_grad and each.grad is not None]
        if not thawed:
            return
        held = layers_in(trainer.optimizer, self._bare)
        if idle := [name for name in thawed if name not in held]:
            raise self._stop(trainer, idle, "the optimizer does not hold it, so it would not train")
        # A hook that has wrapped the model anew has told DDP of them.
        if trainer.model is self._model and isinstance(self._model, DistributedDataParallel):
            raise self._stop(trainer, thawed, "DDP does not reduce it, so the ranks would differ")
        for name in thawed:
            del self._frozen[name]

    def _stop(self, trainer: Trainer, names: list[str], why: str) -> ConfigError:
        return ConfigError(
            f"A layer that was frozen at the start is thawed in iteration {trainer.iter}: "
            f"{first_few(names)}. But {why}. {_FIX} {how_to_overrule('layers', self._skipped)}"
        )
