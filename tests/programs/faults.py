"""The faults that a test injects into a config's training, and the trace that the config leaves.

`Run.start(faults=...)` maps a place to an action, which every rank takes, or to `(rank, action)`.

Places, where a config calls `act`: "step 7", "sample 9" (a mapper's ninth call in its process),
"dataset", "evaluation", "evaluation 7" (after that iteration) and "image 000011.jpg".

Actions: a signal's name, seconds to sleep, "raise", "kill a worker" and "SIGUSR1 and hang". The
config's model takes those that need its tensors: "NaN loss" and "NaN gradient" in tiny_config.py,
and "take 600 MiB an image" in thin_config.py.
"""

import json
import multiprocessing
import os
import signal
import sys
import time

from detectron2.utils import comm

_TAKEN_BY_THE_MODEL = ("NaN loss", "NaN gradient", "take 600 MiB an image")


def planned():
    """The faults of this start, by place."""
    return json.loads(os.environ.get("FAULTS", "{}"))


def trace(event, **fields):
    """Append an event for `Run.trace` to read. Does nothing in a command that no `Run` started."""
    with open(os.environ.get("TRACE", os.devnull), "a") as file:
        file.write(json.dumps({"event": event, "rank": comm.get_rank(), **fields}) + "\n")


def act(place):
    """Trace `place` and take this rank's action there. Returns the action, or None."""
    fault = planned().get(place)
    rank, action = fault if isinstance(fault, list) else (comm.get_rank(), fault)
    if action is None or rank != comm.get_rank():
        return None
    trace(place)
    if not isinstance(action, str):
        time.sleep(action)
    elif action == "raise":
        raise RuntimeError("object store: Connection reset by peer")
    elif action == "kill a worker":
        (worker := multiprocessing.active_children()[0]).kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)  # the loader reaps it
    elif action == "SIGUSR1 and hang":
        _send(signal.SIGUSR1)
        time.sleep(60)
    elif action.startswith("SIG"):
        _send(signal.Signals[action])
    elif action not in _TAKEN_BY_THE_MODEL:
        raise ValueError(f"{action!r}, at {place!r}, is no action of tests/programs/faults.py.")
    return action


def _send(number):
    if number == signal.SIGKILL:  # steps this short would outrun a checkpoint's write
        for thread in list(sys.modules["d2dist.processes"].finish_before_exit):
            thread.join()
    os.kill(os.getpid(), number)
