"""Has DDP reduce a split step's gradients once, whichever parameters each pass has used."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from d2dist import compat
from d2dist.training.ddp import run_dummy_pass


class SplitReduction:
    """DDP reduces in a step's last pass, and waits there for every parameter's gradient.

    A pass that skips a branch would leave it waiting, although the whole batch has used that
    branch. So the parameters that the pass has missed are reported ready after it.
    """

    def __init__(self, ddp: nn.parallel.DistributedDataParallel) -> None:
        self.ddp = ddp
        self._parameters = [each for each in ddp.parameters() if each.requires_grad]
        self._ready: set[int] = set()
        self._expected = None if ddp.static_graph else set(range(len(self._parameters)))
        self._count: int | None = None  # of the collectives, when the last forward pass ended
        self._backward_communicates = False
        # These nodes are the ones that DDP listens to.
        self._nodes = [_accumulator(each) for each in self._parameters]
        for number, node in enumerate(self._nodes):
            node.register_hook(lambda *_, number=number: self._ready.add(number))

    @contextlib.contextmanager
    def during_pass(self, is_last: bool) -> Iterator[None]:
        ddp = self.ddp
        # A rank that reports parameters late would put DDP's collectives in another order among
        # those of the backward pass, such as SyncBN's. With those, all ranks reduce afterwards.
        waits = compat.can_skip_reduction(ddp) and (not is_last or self._backward_communicates)
        reducing = ddp.no_sync() if waits else contextlib.nullcontext()
        self._after_forward()  # in case the pass never calls the model
        with reducing, ddp.register_forward_hook(self._after_forward):
            yield
        if waits:
            self._backward_communicates |= (
                self._count is None or self._count != compat.collectives_started()
            )
        if is_last if waits else not self._ready:
            self._reduce_all()
        elif not (waits or ddp.find_unused_parameters):
            self._expected = self._expected or set(self._ready)  # a static graph's first pass
            if missed := self._expected - self._ready:
                _Touch.apply(*(self._parameters[number] for number in missed)).backward()

    def _after_forward(self, *_: object) -> None:
        self._ready.clear()
        self._count = compat.collectives_started()

    def _reduce_all(self) -> None:
        self.ddp.require_forward_param_sync = False  # or this rank alone would share its buffers
        run_dummy_pass(self.ddp, lambda: _Touch.apply(*self._parameters))


class _Touch(torch.autograd.Function):
    """Its backward pass reaches the parameters, and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple:
        return (None,) * len(ctx.needs_input_grad)


def _accumulator(parameter: nn.Parameter) -> Any:
    view: Any = parameter.view_as(parameter)
    return view.grad_fn.next_functions[0][0]
