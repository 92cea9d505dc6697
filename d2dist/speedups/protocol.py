"""What a speed-up is, and how it gives a module another `forward` for the length of a pass."""

import abc
import contextlib
from collections.abc import Iterable, Iterator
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
    """A base for a subclass that `swapped` gives to modules. List it after their own class.

    A module that is copied or pickled during a pass comes out in its own class.
    """

    def __reduce_ex__(self, _: Any) -> tuple:
        return object.__new__, type(self).__bases__[:1], self.__dict__


@contextlib.contextmanager
def swapped(modules: Iterable[nn.Module], subclass: type[Temporary]) -> Iterator[None]:
    """Give `subclass` to those of `modules` whose class is its first base."""
    own = subclass.__bases__[0]
    chosen = [each for each in modules if type(each) is own]
    for each in chosen:
        object.__setattr__(each, "__class__", subclass)
    try:
        yield
    finally:
        for each in chosen:
            object.__setattr__(each, "__class__", own)
