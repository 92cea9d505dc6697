"""detectron2's `DefaultTrainer`, which gets what it would under `d2dist run`."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from detectron2 import data, engine

from d2dist import signals
from d2dist.compat import patched
from d2dist.errors import ConfigError
from d2dist.script import replacements
from d2dist.script.parts import Parts
from d2dist.script.program import Script
from d2dist.settings import PreemptionSettings
from d2dist.training.trainer import Trainer

_KEY_OF = {
    "allow_changes": "d2dist.resume.allow_changes",
    "apply_new_lr": "d2dist.resume.apply_new_lr",
    "ignore": "d2dist.resume.ignore",
    "match_classes": "d2dist.eval.match_classes",
    "max_bad_samples": "d2dist.data.max_bad_samples",
    "micro_batch_size": "d2dist.step.micro_batch_size",
    "save_every_s": "d2dist.preemption.save_every_s",
    "skip_checks": "d2dist.checks.skip",
    "speedups": "d2dist.step.speedups",
    "trial": "d2dist.step.trial",
}


class _Skippable(engine.DefaultTrainer):
    """Lets `super(DefaultTrainer, self).__init__()` pass over detectron2's, as it does in stock."""

    def __init__(self, *cfg: Any, **named: Any) -> None:
        (engine.DefaultTrainer if cfg or named else engine.TrainerBase).__init__(
            self, *cfg, **named
        )


class DefaultTrainer(_Skippable, contextlib.AbstractContextManager):
    """A drop-in with planned batches, DDP on any device, preemption and exact resume.

    From when it is made until it has trained, detectron2's names lead to d2dist's parts. Leaving
    its `with` block undoes that, and ends its signal handlers, threads and loader workers.

    Attributes:
        trainer_class: runs each step.
        skip_checks: as the key `d2dist.checks.skip`. The others act as the keys of their names.
    """

    allow_changes = False
    apply_new_lr = True
    ignore: Sequence[str] = ()
    match_classes = True
    max_bad_samples = 0
    micro_batch_size: int | str = "auto"
    save_every_s = PreemptionSettings().save_every_s
    skip_checks: Sequence[str] = ()
    speedups: Sequence[str] | str = "auto"
    trainer_class = Trainer
    trial: bool | str = "auto"

    _undo: contextlib.ExitStack

    @functools.wraps(engine.DefaultTrainer.__init__, assigned=())  # type: ignore[misc]
    def __new__(cls, *_: Any, **__: Any) -> "DefaultTrainer":
        """It shows the signature of `__init__`, which a subclass need not call."""
        if not (isinstance(cls.trainer_class, type) and issubclass(cls.trainer_class, Trainer)):
            raise ConfigError(f"{cls.__name__}.trainer_class must be a subclass of d2dist.Trainer.")
        self = super().__new__(cls)
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(_replacing_for(self, cls))
        self._undo.enter_context(signals.listen())
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @classmethod
    def build_train_loader(cls, cfg: Any, **parts: Any) -> Any:
        """The planned loader. An override can pass its own `mapper`, `dataset` or `sampler`."""
        with contextlib.nullcontext() if replacements.current else _replacing_for(cls, cls):
            return data.build_detection_train_loader(cfg, **parts)

    def train(self) -> Any:
        self._undo.enter_context(_replacing_for(self, type(self)))  # another may have ended since
        results = super().train()
        self._undo.close()
        return results


@contextlib.contextmanager
def _replacing_for(owner: Any, kind: type) -> Iterator[None]:
    """Install the replacements unless they are, with the settings in `owner`'s attributes."""

    def keys() -> dict[str, Any]:
        return {key: getattr(owner, name) for name, key in _KEY_OF.items()}

    with contextlib.ExitStack() as undo:
        if (parts := replacements.current) is None:
            path = getattr(sys.modules["__main__"], "__file__", "")
            parts = Parts(Script([path, *sys.argv[1:]]), is_unchanged=False)
            undo.enter_context(replacements.installed(parts))
            undo.enter_context(parts.undo)
        if not parts.is_unchanged:
            parts.spelling.attributes = {k: f"{kind.__name__}.{n}" for n, k in _KEY_OF.items()}
        undo.enter_context(patched(parts, attributes=keys))
        yield
