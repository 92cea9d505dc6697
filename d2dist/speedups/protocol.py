"""What a speed-up is, and how it gives a module another `forward` for the length of a pass."""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from torch import nn


class Speedup(abc.ABC):
    """A faster way to run a training pass of `model`.

    It acts only while a pass runs. Between passes the model is stock's, so checkpoints, copies,
    evaluations and trainers' hooks never meet it.
    """

    is_bit_equal: ClassVar[bool] = False  # whether its gradients have stock's very bits

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @abc.abstractmethod
    def suits(self) -> bool:
        """Whether the model, on its device, has anything for this to speed up."""

    def needs_trial(self) -> bool:
        """False if it is known to be right and faster on the model's device."""
        return True

    @abc.abstractmethod
    def during_pass(self, inputs: Any) -> contextlib.AbstractContextManager[Any]:
        """Surrounds a forward and a backward pass. Gives the inputs that the model is to get."""


class Temporary:
    """A base for a subclass that a `ClassSwap` gives to modules. List it after their own class.

    A module that is copied or pickled during a pass comes out in its own class.
    """

    def __reduce_ex__(self, _: Any) -> tuple:
        return object.__new__, type(self).__bases__[:1], self.__dict__


class ClassSwap(Speedup):
    """During a pass, gives `subclass` to those of `modules` whose class is its first base."""

    def __init__(self, model: nn.Module, modules: Sequence[Any], subclass: type[Temporary]) -> None:
        super().__init__(model)
        self.modules, self._subclass = modules, subclass

    def suits(self) -> bool:
        return bool(self.modules)

    @contextlib.contextmanager
    def during_pass(self, inputs: Any) -> Iterator[Any]:
        base = self._subclass.__bases__[0]
        chosen = [module for module in self.modules if type(module) is base]
        for module in chosen:
            object.__setattr__(module, "__class__", self._subclass)
        try:
            yield inputs
        finally:
            for module in chosen:
                object.__setattr__(module, "__class__", base)
