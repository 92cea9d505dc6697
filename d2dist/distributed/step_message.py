"""The one message that d2dist's ranks exchange in each step.

It travels through gloo, on d2dist's own group, so it never waits for a GPU.
"""

from collections import deque

import numpy as np
import torch
import torch.distributed as dist

from d2dist import signals
from d2dist.distributed import identity, world

_NAMES = (
    *("stop_signal", "data_failed", "save_failed", "stream_ended"),
    *("plan", "bad_samples", "real_pixels", "padded_pixels"),
)
FIELDS = np.dtype([(name, np.int64) for name in _NAMES])


class StepMessages:
    """Lets the loader and the hooks use one message a step. All ranks must make the same calls.

    Attributes:
        outgoing: this rank's next message, to be filled in by whoever has something to say.
        latest: every rank's last message, in rank order.
        unread: the messages since `read`. Bounded, since nobody may be reading.
    """

    def __init__(self) -> None:
        self.outgoing = np.zeros(1, FIELDS)
        self.latest = np.zeros(1, FIELDS)
        self.unread: deque[np.ndarray] = deque(maxlen=16)
        self._sent_in_this_step = False
        self._last_step: int | None = None

    def exchange(self) -> np.ndarray:
        """Send `outgoing` now, and return every rank's message."""
        self.outgoing["stop_signal"] = signals.received() or 0
        everyone = np.repeat(self.outgoing, identity.get_world_size())
        if identity.is_distributed():
            rows = torch.from_numpy(everyone.view(np.int64)).split(len(_NAMES))
            own = torch.from_numpy(self.outgoing.view(np.int64))
            dist.all_gather(list(rows), own, group=world.own_group())
        self.outgoing.fill(0)
        self.latest, self._sent_in_this_step = everyone, True
        self.unread.append(everyone)
        return everyone

    def end_step(self, iteration: int) -> np.ndarray:
        """This step's messages. They are exchanged now, unless a hook or a stream has done so."""
        if iteration != self._last_step:
            if not self._sent_in_this_step:
                self.exchange()
            self._last_step, self._sent_in_this_step = iteration, False
        return self.latest

    def read(self) -> list[np.ndarray]:
        return [self.unread.popleft() for _ in range(len(self.unread))]

    def reset(self) -> None:
        """Forget an earlier training in this process."""
        vars(self).update(vars(StepMessages()))


messages = StepMessages()
