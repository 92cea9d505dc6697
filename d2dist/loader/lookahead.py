"""Iterators whose next batch can be loaded before it is taken."""

from collections.abc import Callable, Generator, Iterator
from typing import Any


class Lookahead(Iterator):
    """An iterator over `batches` that can load the next one ahead, with `peek`."""

    def __init__(self, batches: Iterator) -> None:
        self._batches = batches
        self._held: list[Any] = []
        self.was_used = False  # whether a batch has been taken
        # Raised in place of the next batch, so that a step can first end in good order.
        self.error: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        """Whether the next batch will raise. Data that has only ended may yet be replaced."""
        return not isinstance(self.error, StopIteration | None)

    def peek(self) -> None:
        """Load the next batch now."""
        if not self._held:
            self._held.append(self._load())

    def __next__(self) -> Any:
        if self.error is not None:
            error, self.error = self.error, None
            raise error
        self.peek()
        self.was_used = True
        return self._held.pop()

    def _load(self) -> Any:
        return next(self._batches)


class PlannedBatches(Lookahead):
    """A planned loader's iterator, which counts the batches that are taken from it.

    Args:
        load_from: gives the batches from a step on, each with a digest of its step's plan.
        first_step: gives the step to start from. It is called when the first batch is asked for.
        on_taken: called with the step of the next batch, whenever one is taken.
    """

    def __init__(
        self,
        load_from: Callable[[int], Generator],
        first_step: Callable[[], int],
        on_taken: Callable[[int], None],
    ) -> None:
        super().__init__(iter(()))
        self._load_from, self._first_step, self._on_taken = load_from, first_step, on_taken
        self._open: Generator | None = None
        # A hash of the plans of all the batches taken, which is the same on all ranks.
        self._taken = self.digest = 0

    @property
    def next_step(self) -> int | None:
        """The step of the next batch, or None until a batch has been taken."""
        return self._first_step() + self._taken if self._taken else None

    def __next__(self) -> Any:
        batch, digest = super().__next__()
        self.digest = hash((self.digest, digest))
        self._taken += 1
        self._on_taken(self._first_step() + self._taken)
        return batch

    def close(self) -> None:
        """End the workers. A further batch would be the loader's first."""
        if self._open is not None:
            self._open.close()
        self._open, self._held, self._taken, self.error = None, [], 0, None

    def _load(self) -> Any:
        # Put back only on success: a generator that has raised is finished.
        batches, self._open = self._open or self._load_from(self._first_step() + self._taken), None
        batch = next(batches)
        self._open = batches
        return batch
